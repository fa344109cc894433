// The formulas that the streams' kernels share. A thread holds 8 adjacent values of one stream.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "streams/exq_streams.h"

namespace exq::streams {

template <class T>
using Eight = Vector<T, 8>;

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ inline float activate(float low, int count) {
  low *= 1.0f / count;
  return low * sigmoid(low);
}

template <class T>
__device__ Eight<T> read_eight(const void* values, int64_t at) {
  return vector_at<8>(static_cast<const T*>(values) + at);
}

template <class T>
__device__ void write_eight(void* values, int64_t at, Eight<T> eight) {
  vector_at<8>(static_cast<T*>(values) + at) = eight;
}

__device__ inline uint4 read_words(const void* values, int64_t at) {
  return *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(values) + at);
}

template <class T>
__device__ uint4 fma(uint4 a, uint4 b, uint4 c) {
  return {T::fma(a.x, b.x, c.x), T::fma(a.y, b.y, c.y), T::fma(a.z, b.z, c.z), T::fma(a.w, b.w, c.w)};
}

template <class T>
__device__ uint4 repeated(float value) {
  const uint32_t pair = T::narrow(value, value);
  return {pair, pair, pair, pair};
}

template <class T>
__device__ uint4 with_branch(uint4 values, uint4 branch, T logit, int count) {
  return fma<T>(repeated<T>(2 * sigmoid(to_float(logit) * (1.0f / count))), branch, values);
}

// Returns a stream's values, with the branch added.
template <class T>
__device__ Eight<T> summed(const ExqStreams& args, int64_t row, int stream, int column) {
  uint4 words = read_words(args.values, row * args.values_stride + stream * args.width + column);
  if (args.branch) {
    const T logit = static_cast<const T*>(args.logits)[row * args.count + stream];
    words = with_branch(words, read_words(args.branch, row * args.width + column), logit, args.count);
  }
  Eight<T> values;
  memcpy(&values, &words, sizeof words);
  return values;
}

template <class T>
__device__ float sum_of_squares(Eight<T> values) {
  float sum = 0;
#pragma unroll
  for (T value : values.at) sum += to_float(value) * to_float(value);
  return sum;
}

template <class T>
__device__ Eight<T> normed(Eight<T> values, float inverse_rms, Eight<T> weights) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values.at[i] = from_float<T>(to_float(values.at[i]) * inverse_rms * (1 + to_float(weights.at[i])));
  return values;
}

// The threads of a block that takes one stream of one row.
inline int stream_threads(int width) { return 32 * ceil_div(width, 8 * 32 * ceil_div(width, 8 * 256)); }

}  // namespace exq::streams
