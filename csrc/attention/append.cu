// Normalises and rotates a step's queries and keys in place, and stores its keys and values in the pages.
// A block takes one token, and a warp one head at a time.
#include "attention/pages.cuh"
#include "attention/rope.cuh"
#include "common/launch.cuh"

namespace exq {
namespace {

constexpr int kWarps = 8;
constexpr int kFewRows = 256;  // up to here, blocks share a token, so that a warp has one head

template <class T>
__global__ void __launch_bounds__(32 * kWarps) append(const __grid_constant__ ExqAttention args) {
  let_next_kernel_start();
  const ExqHeads& heads = args.heads;
  const float frequency = read_frequency(args);
  const ExqToken token = args.tokens[blockIdx.x];
  if (token.slot < 0) return;
  const int size = heads.head_size, bits = args.pages.bits;
  __shared__ T cos[kMaxHeadSize / 2], sin[kMaxHeadSize / 2];
  compute_angles(cos, sin, args, frequency, token.position);
  __syncthreads();
  wait_for_previous_kernel();

  for (int head = blockIdx.y * kWarps + warp_index(); head < heads.query_heads + 2 * heads.kv_heads;
       head += gridDim.y * kWarps) {
    T* const values = head_at<T>(heads, blockIdx.x, head);
    const int cached = head - heads.query_heads, is_value = cached >= heads.kv_heads;
    if (!is_value)
      rotate_head(values, values, size, cached < 0 ? heads.query_norm : heads.key_norm, heads.norm_eps, cos, sin);
    if (cached < 0) continue;
    __syncwarp();
    const PagedHead paged(args.pages, token.table, cached - is_value * heads.kv_heads, entry_bytes(bits, size));
    store_head(paged.key(token.slot) + is_value * paged.to_values(), values, bits, size);
  }
}

}  // namespace
}  // namespace exq

int exq_append(const ExqQueue* queue, const ExqAttention* args) {
  using namespace exq;
  const ExqHeads& heads = args->heads;
  const int shares = heads.rows <= kFewRows ? ceil_div(heads.query_heads + 2 * heads.kv_heads, kWarps) : 1;
  const Grid grid{dim3(heads.rows, shares), 32 * kWarps};
  return with_dtype(heads.dtype,
                    [&](auto dtype) { return launch<append<decltype(dtype)>, kAllShared>(*queue, grid, *args); });
}
