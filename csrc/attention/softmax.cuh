// Merging softmax-weighted sums over parts of a context, which warps or blocks computed apart.
#pragma once

#include "common/numeric.cuh"

namespace exq::attention {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kNoScore = -3e38f;  // finite, so that differences of it are 0

// A softmax-weighted sum over some of the tokens is stored as its values, then its largest score and total weight.
__host__ __device__ constexpr int partial_floats(int size) { return size + 4; }

// Four dimensions of such a sum.
struct Merged {
  Vector<float, 4> values = {};
  float top = kNoScore, weight = 0;

  __device__ __forceinline__ void add(float4 other_values, float other_top, float other_weight) {
    const float new_top = fmaxf(top, other_top), kept = exp2f(top - new_top), added = exp2f(other_top - new_top);
    const float parts[] = {other_values.x, other_values.y, other_values.z, other_values.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) values.at[j] = values.at[j] * kept + parts[j] * added;
    weight = weight * kept + other_weight * added;
    top = new_top;
  }

  __device__ __forceinline__ void store(float* to, int size, int dimension) const {
    vector_at<4>(to + dimension) = values;
    if (dimension == 0) vector_at<4>(to + size) = {top, weight, 0, 0};
  }
};

template <class Load>
__device__ __forceinline__ Merged merge(const float* first, int count, int stride, int size, int dimension, Load load) {
  Merged out;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float4 values = load(first + i * stride + dimension), totals = load(first + i * stride + size);
    out.add(values, totals.x, totals.y);
  }
  return out;
}

// Of other blocks' sums, so past L1.
__device__ __forceinline__ Merged merge_splits(const float* first, int count, int stride, int size, int dimension) {
  return merge(first, count, stride, size, dimension,
               [](const float* at) { return __ldcg(reinterpret_cast<const float4*>(at)); });
}

// By the whole block, once it has written its sums.
__device__ __forceinline__ bool arrives_last(int32_t* arrivals, int splits) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    // Wraps to zero with the last arrival.
    last = atomicInc(reinterpret_cast<unsigned*>(arrivals), splits - 1) == splits - 1;
    __threadfence();
  }
  return __syncthreads_count(last);
}

}  // namespace exq::attention
