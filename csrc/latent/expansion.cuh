// Decodes the expansion's weights, in any format but GGUF's blocks, which the caller makes dense first.
#pragma once

#include "floats/values.cuh"
#include "latent/entries.cuh"
#include "matmul/values.cuh"

namespace exq::latent {

template <class T>
class DenseValues {
 public:
  __device__ __forceinline__ DenseValues(const ExqWeights& weights, const char* record, int stage) {
    const T* const rows = reinterpret_cast<const T*>(record) + lane_index() / 4 * 4 * weights.span;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int column = stage * kStage + i % kChunks * kChunk + 8 * (lane_index() % 4);
      const auto* const from = reinterpret_cast<const uint32_t*>(rows + i / kChunks * weights.span + column);
      runs_[i % kChunks][i / kChunks] = column < weights.span ? vector_at<4>(from) : Run{};
    }
  }

  __device__ __forceinline__ Vector<float2, 4> at(int chunk, int output) const {
    const Run& run = runs_[chunk][output];
    return {T::widen(run.at[0]), T::widen(run.at[1]), T::widen(run.at[2]), T::widen(run.at[3])};
  }

 private:
  Run runs_[kChunks][4];
};

// One warp's stage of a tile.
template <class T, class Values>
class Stage {
 public:
  __device__ __forceinline__ Stage(const ExqExpansion& expansion, int tile, int stage)
      : values_(expansion.weights, Tile(expansion.weights, tile, false).codes(expansion.weights), stage) {
    if (expansion.output_scale) scales_ = vector_at<4>(expansion.output_scale + kTile * tile + lane_index() / 4 * 4);
  }

  // Lane 4q + t gets its output 4q + i, at the chunk's columns 8t to 8t + 7.
  __device__ __forceinline__ Run at(int chunk, int i) const {
    const Vector<float2, 4> wide = values_.at(chunk, i);
    Run pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs.at[j] = T::narrow(wide.at[j].x * scales_.at[i], wide.at[j].y * scales_.at[i]);
    return pairs;
  }

 private:
  const Values values_;
  Vector<float, 4> scales_ = {1, 1, 1, 1};
};

template <class Values>
struct Decoding {
  using Type = Values;
};

// Calls `body(T(), Decoding<Values>())` for the expansion's format.
template <class Body>
cudaError_t with_values(int dtype, const ExqExpansion& expansion, Body body) {
  const ExqWeights& weights = expansion.weights;
  return with_dtype(dtype, [&](auto type) {
    if (expansion.is_float)
      return with_encoding(weights, [&](auto format) { return body(type, Decoding<FloatValues<decltype(format)>>()); });
    if (weights.bits == 4) return body(type, Decoding<IntegerValues<4>>());
    if (weights.bits == 8) return body(type, Decoding<IntegerValues<8>>());
    return body(type, Decoding<DenseValues<decltype(type)>>());
  });
}

}  // namespace exq::latent
