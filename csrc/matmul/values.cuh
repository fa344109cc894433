// Decodes a stage of integer weights to (code - zero) * scale. record.cuh has the layout.
#pragma once

#include "matmul/record.cuh"

namespace exq {
namespace {

template <int Bits>
class IntegerValues {
 public:
  __device__ __forceinline__ IntegerValues(const ExqWeights& weights, const char* record, int stage) {
#pragma unroll
    for (int run = 0; run < Bits; ++run) runs_[run] = read_run(record, stage * Bits + run);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const char* row = record + unsigned(weights.code_bytes) +
                        (stage * kStage + chunk * kChunk) / weights.span * weights.scale_row_bytes;
      zeros_[chunk] = read_zeros<Bits>(weights, row), scales_[chunk] = read_scales(weights, row);
    }
  }

  __device__ __forceinline__ Vector<float2, 4> at(int chunk, int output) const {
    using Unpack = Unpacker<F16, Bits>;
    const Fragments codes = Unpack(zeros_[chunk])(chunk, [&](int run) { return runs_[run]; });
    const float scale = scales_[chunk].at[output] / Unpack::kUnit;
    Vector<float2, 4> values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 code = F16::widen(codes.at[output / 2][j / 2][2 * (j % 2) + output % 2]);
      values.at[j] = {code.x * scale, code.y * scale};
    }
    return values;
  }

 private:
  Run runs_[Bits];
  uint32_t zeros_[kChunks];
  Vector<float, 4> scales_[kChunks];
};

}  // namespace
}  // namespace exq
