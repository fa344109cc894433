// The two pieces of a recurrent mixer's state, as a kernel holds them in registers: the last inputs of a convolution,
// and columns of fp32 matrices. In a state, a column's 128 values are adjacent, as are a channel's inputs.
#pragma once

#include "common/numeric.cuh"

namespace exq::recurrence {

constexpr int kTaps = 4;
constexpr int kColumnSize = 128;
constexpr int kWarpColumns = 8;

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// This uses expf, because the error of __expf would add up over a slow head's long memory.
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// A causal convolution over four adjacent channels. The constructor reads nothing that this step writes.
template <class T>
class Window {
 public:
  // The inputs of channel 0 are at byte `start` of a state.
  __device__ __forceinline__ Window(const void* taps, const ExqStateToken& token, int64_t start, int channel)
      : place_(start + 8 * channel), taps_(vector_at<4>(static_cast<const uint64_t*>(taps) + channel)) {
    if (!token.earlier || token.index >= kTaps - 1) return;
    inputs_ = vector_at<4>(reinterpret_cast<const uint64_t*>(token.earlier + place_));
#pragma unroll
    for (uint64_t& word : inputs_.at) word >>= 16 * (token.index + 1);
  }

  // Convolves at a segment's token `index`. `input_at(n)` gives the channels of the token that lies n before it.
  template <class InputAt>
  __device__ __forceinline__ Vector<float, 4> convolve(int index, InputAt input_at) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back > index) break;
      const Vector<T, 4> input = input_at(back);
#pragma unroll
      for (int i = 0; i < 4; ++i) inputs_.at[i] |= uint64_t(input.at[i].bits) << 16 * (kTaps - 1 - back);
    }
    Vector<float, 4> sums;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums.at[i] = dot(inputs_.at[i], taps_.at[i]) + dot(inputs_.at[i] >> 32, taps_.at[i] >> 32);
    return sums;
  }

  // Stores the last inputs in a state. It must follow `convolve`.
  __device__ void store(char* state) const { vector_at<4>(reinterpret_cast<uint64_t*>(state + place_)) = inputs_; }

 private:
  static __device__ float dot(uint32_t pair, uint32_t other) {
    const float2 a = T::widen(pair), b = T::widen(other);
    return a.x * b.x + a.y * b.y;
  }

  const int64_t place_;
  const Vector<uint64_t, 4> taps_;  // A word holds one channel's four taps.
  Vector<uint64_t, 4> inputs_ = {};
};

// A warp's eight columns of a matrix S. A column belongs to one value, and is independent of the others. Eight lanes
// share two columns, and lane t of them has keys 4t..4t+3 of each 32.
class Columns {
 public:
  static __device__ int own_column() { return lane_index() / 8 * 2; }

  __device__ Columns() : place_(0) {}

  // Column 0 is at byte `start` of a state. A null state holds zeros.
  __device__ __forceinline__ Columns(const char* state, int64_t start, int first)
      : place_(start + 4 * (int64_t(first + own_column()) * kColumnSize + own_key())) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      if (state) sums_[i / kRuns][i % kRuns] = vector_at<4>(reinterpret_cast<const float*>(state + place_) + 32 * i);
    }
  }

  __device__ __forceinline__ void store(char* state) const {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      vector_at<4>(reinterpret_cast<float*>(state + place_) + 32 * i) = sums_[i / kRuns][i % kRuns];
  }

  // Applies S = decay S + key change', where `change` has this lane's two columns.
  __device__ __forceinline__ void add(float decay, const float* key, const float (&change)[2]) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Vector<float, 4> keys = vector_at<4>(key + 32 * run + own_key());
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums_[i / 4][run].at[i % 4];
        sum = fmaf(keys.at[i % 4], change[i / 4], decay * sum);
      }
    }
  }

  // Returns S'vector for this lane's two columns.
  __device__ __forceinline__ float2 times(const float* vector) const {
    float sums[2][2] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Vector<float, 4> own = vector_at<4>(vector + 32 * run + own_key());
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 2] += sums_[i / 4][run].at[i % 4] * own.at[i % 4];
    }
    return {warp_reduce<8>(sums[0][0] + sums[0][1], Add()), warp_reduce<8>(sums[1][0] + sums[1][1], Add())};
  }

 private:
  static constexpr int kRuns = kColumnSize / 32;

  static __device__ int own_key() { return 4 * (lane_index() % 8); }

  const int64_t place_;
  Vector<float, 4> sums_[2][kRuns] = {};
};

}  // namespace exq::recurrence
