// The delta net for one new token of each sequence, from the convolution to the gated norm. A block takes one value
// head of one row, and loads its state while the projections still run. exq_delta.h describes the state's layout.
#include "delta/rule.cuh"

namespace exq::delta {
namespace {

constexpr int kWarps = kSize / kWarpColumns;

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 2) decode(const __grid_constant__ ExqDelta args) {
  let_next_kernel_start();
  const int head = blockIdx.x, row = blockIdx.y, warp = warp_index();
  const ExqStateToken token = {args.tokens[row].earlier, args.tokens[row].later, 0, args.tokens[row].is_padding};
  if (args.tokens[row].index < 0) return;
  Columns columns(args, token.earlier, head, warp * kWarpColumns);

  __shared__ Vector<float, kSize> mixed[3], outputs;  // the query, the key and the value
  __shared__ Vector<T, 4> gates[32], norm[32];
  __shared__ Update update;
  if (warp < 3) {
    Convolution<T> convolution(args, token, warp * args.key_heads + (warp < 2 ? key_head_of(args, head) : head));
    wait_for_previous_kernel();
    vector_at<4>(mixed[warp].at + 4 * lane_index()) = convolution.apply(args, row, 0);
    if (warp == 2 || head % (args.value_heads / args.key_heads) == 0) convolution.store(token.later);
  } else if (warp == 3) {
    const Rates<T> rates(args, head);
    wait_for_previous_kernel();
    if (lane_index() == 0) update = rates.of(args, row, token);
  } else {
    if (warp == 4) norm[lane_index()] = read_norm<T>(args);
    wait_for_previous_kernel();
    if (warp == 4) gates[lane_index()] = read_projected<T>(args, row, channel_heads(args) + head);
  }
  __syncthreads();

  const float2 output = columns.step(mixed[0].at, mixed[1].at, mixed[2].at + warp * kWarpColumns, update);
  if (lane_index() % 8 == 0)
    vector_at<2>(outputs.at + warp * kWarpColumns + Columns::own_column()) = {output.x, output.y};
  __syncthreads();
  if (warp == 0)
    write_gated(args, row, head, vector_at<4>(outputs.at + 4 * lane_index()), gates[lane_index()], norm[lane_index()]);
}

}  // namespace
}  // namespace exq::delta

int exq_delta_decode(const ExqQueue* queue, const ExqDelta* args) {
  using namespace exq;
  const Grid grid{dim3(args->value_heads, args->rows), 32 * delta::kWarps};
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<delta::decode<decltype(dtype)>>(*queue, grid, *args); });
}
