// Mamba-2 for one new token of each sequence. A block takes 32 values of one row through the convolution and the
// recurrence, and loads its state while the projection still runs. The norm spans many blocks, so it is a second
// kernel. exq_mamba.h describes the layouts.
#include "mamba/rule.cuh"

namespace exq::mamba {
namespace {

// Warp 0 convolves the key, warp 1 the query and warp 2 the values, and warp 3 finds each warp's update.
template <class T, int SharedPercent>
__global__ void __launch_bounds__(32 * kWarps, 6) decode(const __grid_constant__ ExqMamba args) {
  let_next_kernel_start();
  const int first = blockIdx.x * kBlockColumns, row = blockIdx.y, warp = warp_index(), lane = lane_index();
  const ExqStateToken token = {args.tokens[row].earlier, args.tokens[row].later, 0, args.tokens[row].is_padding};
  if (args.tokens[row].index < 0) return;
  Recurrence<T> recurrence(args, token.earlier, first + warp * kWarpColumns);

  __shared__ StagedToken staged;
  if (warp < 2 || (warp == 2 && 4 * lane < kBlockColumns)) {
    Convolution<T> convolution(args, token, (warp < 2 ? shared_channel(args, first, warp) : first) + 4 * lane);
    wait_for_previous_kernel();
    float* const to = warp == 0 ? staged.key : warp == 1 ? staged.query : staged.values;
    vector_at<4>(to + 4 * lane) = convolution.apply(args, row, token);
    if (warp == 2 || first % group_size(args) == 0) convolution.store(token.later);
  } else if (warp == 3 && lane < kWarps) {
    const Rates<T> rates(args, (first + lane * kWarpColumns) / args.head_size);
    wait_for_previous_kernel();
    staged.updates[lane] = rates.of(args, row, token);
  }
  __syncthreads();
  recurrence.step(staged, mixed_row(args, row) + first);
  recurrence.store(token.later);
}

}  // namespace
}  // namespace exq::mamba

int exq_mamba_decode(const ExqQueue* queue, const ExqMamba* args) {
  using namespace exq;
  using namespace exq::mamba;
  const Grid grid{dim3(value_count(*args) / kBlockColumns, args->rows), 32 * kWarps};
  return with_dtype(args->dtype, [&](auto dtype) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(dtype);
      constexpr int kPercent = decltype(percent)::value;
      if (cudaError_t error = launch<decode<T, kPercent>, kPercent>(*queue, grid, *args)) return error;
      return launch_gated_norm<T, kPercent>(*queue, *args);
    });
  });
}
