// The delta net's kernels before and after its recurrence, which take all tokens at once. A warp takes one head of one
// token. exq_delta.h describes the layouts.
#pragma once

#include "delta/rule.cuh"

namespace exq::delta {
namespace {

constexpr int kHeadWarps = 8;

__device__ float* mixed_head(const ExqDelta& args, int64_t row, int head) {
  return args.mixed + row * (channel_heads(args) * kSize + 4 * args.value_heads) + head * kSize;
}

__device__ Update* update_of(const ExqDelta& args, int64_t row, int head) {
  return reinterpret_cast<Update*>(mixed_head(args, row, channel_heads(args))) + head;
}

template <class T>
__global__ void __launch_bounds__(32 * kHeadWarps) convolve(const __grid_constant__ ExqDelta args) {
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * kHeadWarps + warp_index(), value_head = head - 2 * args.key_heads;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0 || head >= channel_heads(args)) return;
  Convolution<T> convolution(args, token, head);
  const Rates<T> rates(args, max(value_head, 0));
  wait_for_previous_kernel();
  vector_at<4>(mixed_head(args, row, head) + 4 * lane_index()) = convolution.apply(args, row, token.index);
  if (token.later) convolution.store(token.later);
  if (value_head >= 0 && lane_index() == 0) *update_of(args, row, value_head) = rates.of(args, row, token);
}

template <class T>
__global__ void __launch_bounds__(32 * kHeadWarps) gate(const __grid_constant__ ExqDelta args) {
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y * kHeadWarps + warp_index();
  if (args.tokens[row].index < 0 || head >= args.value_heads) return;
  const Vector<T, 4> norm = read_norm<T>(args);
  wait_for_previous_kernel();
  const Vector<T, 4> stored = vector_at<4>(output_of<T>(args, row, head) + 4 * lane_index());
  Vector<float, 4> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) values.at[i] = to_float(stored.at[i]);
  write_gated(args, row, head, values, read_projected<T>(args, row, channel_heads(args) + head), norm);
}

Grid by_head(const ExqDelta& args, int heads) {
  return {dim3(args.rows, ceil_div(heads, kHeadWarps)), 32 * kHeadWarps};
}

template <class T>
cudaError_t launch_convolve(const ExqQueue& queue, const ExqDelta& args) {
  return launch<convolve<T>, kAllShared>(queue, by_head(args, channel_heads(args)), args);
}

template <class T>
cudaError_t launch_gate(const ExqQueue& queue, const ExqDelta& args) {
  return launch<gate<T>, kAllShared>(queue, by_head(args, args.value_heads), args);
}

}  // namespace
}  // namespace exq::delta
