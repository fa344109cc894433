// Dequantizes GGUF's blocks. In fp32 the result has llama.cpp's bits. matmul/dequantize.cuh divides the work.
#pragma once

#include "blocks/formats.cuh"
#include "matmul/dequantize.cuh"

namespace exq::blocks {

template <class Type>
class Values {
 public:
  __device__ __forceinline__ Values(const ExqWeights& weights, const char* record, int stage) {
#pragma unroll
    for (int run = 0; run < Type::kBits; ++run) runs_[run] = read_run(record, stage * Type::kBits + run);
    if (Type::kHasTable) level_ = reinterpret_cast<const float*>(trailer_of(weights, record))[lane_index() % 16];
    const char* scales = record + unsigned(weights.code_bytes) + stage * Type::kStageScaleBytes;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int row = (i / 2 * kChunk + 8 * (lane_index() % 4)) / Type::kSpan;
      stored_[i / 2][i % 2] = Type::read(scales, row, lane_index() / 4 * 4 + 2 * (i % 2));
    }
  }

  __device__ __forceinline__ Vector<float2, 4> at(int chunk, int output) const {
    const int half = output / 2, odd = output % 2;
    const Affine both = Type::affine(stored_[chunk][half]);
    const float scale = odd ? both.scales.y : both.scales.x, offset = odd ? both.offsets.y : both.offsets.x;
    auto weight = [&](uint32_t shifted) {
      const uint32_t code = shifted & (1 << Type::kBits) - 1;
      // A code in the mantissa of 2^23 converts quicker than an integer does.
      const float level = Type::kHasTable ? __shfl_sync(kAllLanes, level_, code)
                                          : __uint_as_float(0x4b000000 | code) - (0x1p23f + Type::kZero);
      return Type::kHasOffsets ? level * scale + offset : level * scale;
    };
    Vector<float2, 4> values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int word = 2 * half + j / 2;
      const uint32_t codes =
          Type::joined(runs_[Type::low_run(chunk)].at[word], runs_[Type::high_run(chunk)].at[word], chunk, odd) >>
          (8 * (j % 2) + Type::position(chunk, odd));
      values.at[j] = {weight(codes), weight(codes >> 16)};
    }
    return values;
  }

 private:
  Run runs_[Type::kBits];
  Stored stored_[kChunks][2];
  float level_ = 0;  // the value of code `lane_index() % 16`, which other lanes get by a shuffle
};

}  // namespace exq::blocks
