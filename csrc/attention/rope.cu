// RoPE over a whole prompt. One warp a head.
#include "common/launch.cuh"
#include "attention/rope.cuh"

namespace exq {
namespace {

constexpr int kWarps = 8;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) rope(const __grid_constant__ ExqRope args) {
  wait_for_previous_kernel();
  const ExqHeads& heads = args.heads;
  const int head = blockIdx.y * kWarps + warp_index();
  if (head >= heads.query_heads + heads.kv_heads) return;
  const int64_t angles = int64_t(blockIdx.x % unsigned(args.angle_rows)) * heads.head_size;
  T* values = head_at<T>(heads, blockIdx.x, head);
  rotate_head(values, values, heads.head_size, head < heads.query_heads ? heads.query_norm : heads.key_norm,
              heads.norm_eps, static_cast<const T*>(args.cos) + angles, static_cast<const T*>(args.sin) + angles);
}

}  // namespace
}  // namespace exq

int exq_rope(const ExqQueue* queue, const ExqRope* args) {
  using namespace exq;
  const ExqHeads& heads = args->heads;
  const Grid grid{dim3(heads.rows, ceil_div(heads.query_heads + heads.kv_heads, kWarps)), 32 * kWarps};
  return with_dtype(heads.dtype, [&](auto dtype) { return launch<rope<decltype(dtype)>>(*queue, grid, *args); });
}
