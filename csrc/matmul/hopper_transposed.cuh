// Lets the Hopper matmuls multiply by a 4-bit weight untransposed, which gives the gradient of their input.
//
// Outputs and inputs change places: a tile is now a chunk of 32 stored columns, and a stage is four stored tiles. A
// byte holds two adjacent stored outputs, so it becomes one register of a fragment. Each quarter of a buffer has one
// stored tile's chunks, and then their scale rows.
#pragma once

#include "matmul/hopper_weights.cuh"

namespace exq {

constexpr int kTransposedChunkBytes = kTile * kChunk / 2;

// The scales must have 16 bits.
template <class T, bool Centred>
class TransposedReader {
 public:
  static constexpr int kBits = 4;
  static constexpr float kUnit = Scaler<T, 4, Centred>::kUnit;

  // A buffer has room for `tiles` tiles, each of `stage_bytes`.
  __device__ TransposedReader(const ExqWeights& stored, int warp, int tiles, int stage_bytes)
      : stored_(stored), tiles_(tiles), quarter_(tiles * stage_bytes / 4) {
    const int column = lane_output(warp), pair = lane_index() % 4;
    word_ = warp / 2 * kTransposedChunkBytes + pair / 2 * 64 + column / 8 * 16 + pair % 2 * 8 + column / 4 % 2 * 4;
    bytes_ = 0x1111 * (column / 2 % 2);
    pin(word_), pin(bytes_);
  }

  __device__ void start(int first_tile, int tile) {
    const int row = (first_tile + tile) * kChunk / stored_.span - first_tile * kChunk / stored_.span;
    scale_row_ = lane_index() / 16 * quarter_ + tiles_ * kTransposedChunkBytes + row * stored_.scale_row_bytes;
  }
  template <int Count>
  __device__ void finish(float (&)[Count]) const {}

  // Fills the fragments of one stored tile. Each lane prepares one of the 32 pairs of scales in two such tiles.
  __device__ __forceinline__ void read(uint32_t (&fragments)[2][4], const char* buffer, int tile) {
    buffer += tile * quarter_;
    if (tile % 2 == 0) {
      const char* const row = buffer + scale_row_;
      const uint32_t pair = reinterpret_cast<const uint32_t*>(row)[lane_index() % 16];
      scaler_.set(stored_.scale_dtype == EXQ_F16 ? F16::widen(pair) : BF16::widen(pair),
                  !Centred && stored_.has_zeros ? reinterpret_cast<const uint16_t*>(row + 2 * kTile)[lane_index() % 16]
                                                : 0x0808);
    }
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      const uint32_t word = *reinterpret_cast<const uint32_t*>(buffer + word_ + 128 * eight);
      const auto scaler = scaler_.of_lane(tile % 2 * 16 + 4 * eight + lane_index() % 4);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd)
        fragments[eight / 2][eight % 2 * 2 + odd] = scaler.of_byte(permute_bytes(word, word, bytes_ + 0x2222 * odd));
    }
  }

 private:
  const ExqWeights& stored_;
  const int tiles_, quarter_;
  uint32_t word_, bytes_, scale_row_ = 0;
  Scaler<T, 4, Centred> scaler_;
};

template <class Reader>
constexpr bool kTransposes = false;
template <class T, bool Centred>
constexpr bool kTransposes<TransposedReader<T, Centred>> = true;

struct TransposedReaders {
  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights& stored, Body body) {
    if (stored.bits != 4 || stored.scale_dtype == EXQ_F32) return cudaErrorInvalidValue;
    if (dtype == EXQ_BF16 && !stored.has_zeros)
      return body(BF16(), static_cast<TransposedReader<BF16, true>*>(nullptr));
    return with_dtype(
        dtype, [&](auto type) { return body(type, static_cast<TransposedReader<decltype(type), false>*>(nullptr)); });
  }
};

}  // namespace exq
