// LFM2's gated short convolution. A thread takes two channels of one row, and reads its taps and its sequence's state
// while the projection still runs. No row waits for another: it multiplies out the earlier rows' inputs again.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "convolution/exq_convolution.h"

namespace exq {
namespace {

constexpr int kThreads = 256, kTaps = EXQ_MAX_SHORT_TAPS;

template <class T>
__global__ void __launch_bounds__(kThreads) short_convolution(const __grid_constant__ ExqShortConvolution args) {
  let_next_kernel_start();
  const int row = blockIdx.x, channel = 2 * (blockIdx.y * kThreads + threadIdx.x), count = args.count;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0 || channel >= args.channels) return wait_for_previous_kernel();

  // Both are indexed by how many tokens back an input lies.
  Vector<T, 2> taps[kTaps] = {}, inputs[kTaps] = {};
#pragma unroll
  for (int i = 0; i < 2 * kTaps; ++i) {
    const int back = i / 2, end = (channel + i % 2 + 1) * count;
    if (back >= count) continue;
    taps[back].at[i % 2] = static_cast<const T*>(args.taps)[end - 1 - back];
    if (back > token.index && token.earlier)
      inputs[back].at[i % 2] = reinterpret_cast<const T*>(token.earlier + args.offset)[end - back + token.index];
  }
  wait_for_previous_kernel();

  auto projected = [&](int back, int part) {
    const T* own = static_cast<const T*>(args.projected) + (3 * int64_t(row - back) + part) * args.channels + channel;
    return args.tokens[row - back].is_padding ? Vector<T, 2>{} : vector_at<2>(own);
  };
  float sums[2] = {};
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    if (back >= count) break;
    if (back <= token.index) {
      const Vector<T, 2> gates = projected(back, 0), values = projected(back, 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) inputs[back].at[i] = from_float<T>(to_float(gates.at[i]) * to_float(values.at[i]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sums[i] += to_float(taps[back].at[i]) * to_float(inputs[back].at[i]);
      if (token.later)
        reinterpret_cast<T*>(token.later + args.offset)[(channel + i + 1) * count - 1 - back] = inputs[back].at[i];
    }
  }
  Vector<T, 2> result = projected(0, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) result.at[i] = from_float<T>(to_float(result.at[i]) * rounded<T>(sums[i]));
  vector_at<2>(static_cast<T*>(args.out) + int64_t(row) * args.channels + channel) = result;
}

}  // namespace
}  // namespace exq

int exq_short_convolution(const ExqQueue* queue, const ExqShortConvolution* args) {
  using namespace exq;
  const Grid grid{dim3(args->rows, ceil_div(args->channels, 2 * kThreads)), kThreads};
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<short_convolution<decltype(dtype)>>(*queue, grid, *args); });
}
