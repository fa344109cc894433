// Decodes a stage of float weights. All arithmetic is in fp32, so a weight is rounded once. formats.cuh has the layout.
#pragma once

#include "floats/formats.cuh"

namespace exq {
namespace {

// Decodes bytes 1 and 3 of the word.
__device__ float2 widen_e4m3(uint32_t word) {
  const float2 small = F16::widen(E4m3<F16>::pair(word));
  return {small.x / E4m3<F16>::kUnit, small.y / E4m3<F16>::kUnit};
}

template <class Format>
class FloatValues {
  static constexpr int kBits = Format::kBits;

 public:
  __device__ __forceinline__ FloatValues(const ExqWeights& weights, const char* record, int stage) {
#pragma unroll
    for (int run = 0; run < kBits; ++run) runs_[run] = read_run(record, stage * kBits + run);
    const float* trailer = reinterpret_cast<const float*>(trailer_of(weights, record));
    const int quad = lane_index() / 4, code = lane_index() % 16;
    if (kBits == 4)
      level_ = Format::kScaleType == EXQ_F32 ? trailer[code] : 0x1p14f * F16::widen(E2m1<F16>::tiny(code, 0)).x;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = (stage * kStage + chunk * kChunk + 8 * (lane_index() % 4)) / weights.span;
      const auto stored =
          reinterpret_cast<const typename Format::Scales*>(record + unsigned(weights.code_bytes))[8 * row + quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& scale = scales_[chunk][i];
        if constexpr (Format::kScaleType == EXQ_F32) scale = stored.at[i];
        else if constexpr (Format::kScaleType == EXQ_E4M3) scale = widen_e4m3(stored >> 8 * i << 8).x;
        else scale = max(e8m0_at(stored, i), 0x1p-127f);
        if (Format::kHasRowScales) scale *= trailer[4 * quad + i];
      }
    }
  }

  __device__ __forceinline__ Vector<float2, 4> at(int chunk, int output) const {
    const int half = output / 2, odd = output % 2;
    Vector<float2, 4> values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float2 levels;
      if constexpr (kBits == 4) {
        const uint32_t word = runs_[chunk].at[2 * half + j / 2] >> (8 * (j % 2) + 4 * odd);
        levels = {__shfl_sync(kAllLanes, level_, word & 15), __shfl_sync(kAllLanes, level_, word >> 16 & 15)};
      } else {
        levels = widen_e4m3(runs_[2 * chunk + half].at[j] << (odd ? 0 : 8));
      }
      values.at[j] = {levels.x * scales_[chunk][output], levels.y * scales_[chunk][output]};
    }
    return values;
  }

 private:
  Run runs_[kBits];
  float scales_[kChunks][4];
  float level_ = 0;  // the value of code `lane_index() % 16`, which other lanes get by a shuffle
};

}  // namespace
}  // namespace exq
