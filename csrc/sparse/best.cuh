// An exact top-k for one block, which keeps the order of what it selects. Of equal scores, it takes the earlier ones.
//
// A score is the bits of a float that is not negative, so it compares as an integer. Histograms of 11 bits at a time
// narrow down the lowest score that is taken. Each warp then counts what it takes from its range, and writes that out.
#pragma once

#include "common/numeric.cuh"

namespace exq::sparse {

// Scores, and the groups that have them. `scores` is 16-byte aligned, and readable up to a multiple of four.
struct Candidates {
  uint32_t *scores, *groups;

  __device__ Candidates operator+(int count) const { return {scores + count, groups + count}; }
};

// Returns the sum of `value` over the earlier lanes.
__device__ inline int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_sync(kAllLanes, sum, lane_index() - distance & 31);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

// The best scores are those whose bits from `shift` up exceed `prefix`, and the first `ties` that equal it.
struct Threshold {
  uint32_t prefix;
  int shift, ties;
  bool takes_all_ties;
};

template <int Warps>
__device__ Threshold find_threshold(const uint32_t* scores, int count, int wanted) {
  constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kEach = kBins / (32 * Warps);
  __shared__ __align__(16) int bins[kBins];
  __shared__ int of_warp[Warps];
  __shared__ Threshold found;
  // The first threads have the highest bins.
  Vector<int, kEach>& own_bins = vector_at<kEach>(bins + kBins - kEach * (threadIdx.x + 1));
  Threshold threshold{0, 31, wanted, false};
  own_bins = {};
  __syncthreads();
#pragma unroll 1
  while (threshold.shift > 0 && !threshold.takes_all_ties) {
    const int shift = max(0, threshold.shift - kDigitBits);
    const uint32_t lowest = threshold.prefix << (threshold.shift - shift);
    int bin = 0, run = 0;  // Atomics on one bin take turns, so a thread adds a run of alike scores at once.
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < count; first += 128 * Warps) {
      const Vector<uint32_t, 4> four = vector_at<4>(scores + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i >= count || four.at[i] >> threshold.shift != threshold.prefix) continue;
        const int own = (four.at[i] >> shift) - lowest;
        if (run && own != bin) atomicAdd(&bins[bin], run), run = 0;
        bin = own, ++run;
      }
    }
    if (run) atomicAdd(&bins[bin], run);
    __syncthreads();

    const Vector<int, kEach> own = own_bins;
    own_bins = {};
    int total = 0;
#pragma unroll
    for (int each : own.at) total += each;
    int above = sum_before(total);
    if (lane_index() == 31) of_warp[warp_index()] = above + total;
    __syncthreads();
    above += warp_reduce(lane_index() < warp_index() ? of_warp[lane_index()] : 0, Add());
#pragma unroll
    for (int i = kEach - 1; i >= 0; above += own.at[i--]) {
      const int ties = threshold.ties - above, bin = kBins - kEach * (threadIdx.x + 1) + i;
      if (ties > 0 && ties <= own.at[i]) found = {lowest + bin, shift, ties, ties == own.at[i]};
    }
    __syncthreads();
    threshold = found;
  }
  return threshold;
}

// Calls `take(place, index)` for each of the `wanted` best of `count` scores, where wanted <= count. It starts with a
// barrier.
template <int Warps, class Take>
__device__ void take_best(const uint32_t* scores, int count, int wanted, Take take) {
  const Threshold threshold = find_threshold<Warps>(scores, count, wanted);
  // Each thread has an adjacent run of scores. An odd number of quads spreads the runs over the banks.
  const int run = 4 * (int(ceil_div(count, 128 * Warps)) | 1);
  const int first = min(count, int(threadIdx.x) * run), end = min(count, first + run);
  auto for_own = [&](auto body) {
#pragma unroll 2
    for (int at = first; at < end; at += 4) {
      const Vector<uint32_t, 4> four = vector_at<4>(scores + at);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t prefix = four.at[i] >> threshold.shift;
        if (at + i < end && prefix >= threshold.prefix) body(at + i, prefix == threshold.prefix);
      }
    }
  };
  int own[2] = {};  // the scores above the threshold, and those at it
  for_own([&](int, bool is_tie) { own[0] += !is_tie, own[1] += is_tie; });

  __shared__ int of_warp[2][Warps];
  int before[2];
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    before[kind] = sum_before(own[kind]);
    if (lane_index() == 31) of_warp[kind][warp_index()] = before[kind] + own[kind];
  }
  __syncthreads();
#pragma unroll
  for (int kind = 0; kind < 2; ++kind)
    before[kind] += warp_reduce(lane_index() < warp_index() ? of_warp[kind][lane_index()] : 0, Add());
  int place = before[0] + min(before[1], threshold.ties), ties = before[1];
  if (own[0] + own[1] == 0) return;
  for_own([&](int index, bool is_tie) {
    if (!is_tie || ties++ < threshold.ties) take(place++, index);
  });
}

}  // namespace exq::sparse
