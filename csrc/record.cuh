// Reading the weight layout of hf_exq/ops/layout.py.
//
// A record holds 32 outputs by 128 columns, as four chunks of 32 columns. Weights are the A operand of the mma
// and activations the B operand, so 8 rows cost the same as 1. In a chunk, lane 4q + t holds outputs 4q..4q+3
// at columns 8t..8t+7: 16 bytes, of which each word is one A fragment. Its activations are 16 adjacent bytes too.
#pragma once

#include "launch.cuh"
#include "numeric.cuh"

namespace exq {

constexpr int kTile = 32;
constexpr int kStage = 128;
constexpr int kChunk = 32;
constexpr int kChunks = kStage / kChunk;
constexpr int kPlaneBytes = kTile * kStage / 2;

__host__ __device__ inline int tile_count(const ExqWeight& weight) { return (weight.outputs + kTile - 1) / kTile; }

__host__ __device__ inline int tile_count(const ExqWeights& weights) {
  return tile_count(weights.parts[0]) + tile_count(weights.parts[1]) + tile_count(weights.parts[2]);
}

// Where a tile lies among weights that run together.
struct Tile {
  int part, index;
  int part_offset;  // outputs in the parts before

  // Gated weights alternate, so that a block holds both halves of an output.
  __device__ Tile(const ExqWeights& weights, int tile, bool gated) : part(0), index(tile), part_offset(0) {
    if (gated) {
      part = tile % 2, index = tile / 2;
      return;
    }
    for (; part < 2 && index >= tile_count(weights.parts[part]); ++part) {
      index -= tile_count(weights.parts[part]);
      part_offset += weights.parts[part].outputs;
    }
  }
};

// A lane's part of a chunk, as exact integers code - zero: [half tile][mma step][register].
// Register r holds output 2 * half + r % 2 at columns 4 * step + 2 * (r / 2) and the next.
struct Fragments {
  uint32_t at[2][2][4];
};

template <class T, int Bits>
class RecordReader {
 public:
  static constexpr int kPlanes = Bits / 4;
  struct Zeros {
    uint32_t at[kPlanes][4];
  };

  __device__ RecordReader(const ExqWeights& weights, int span)
      : weights_(weights),
        zeros_offset_(kScalesOffset + kTile * kStage / span * (weights.scale_dtype == EXQ_F32 ? 4 : 2)),
        bytes_(zeros_offset_ + (weights.has_zeros ? kTile * kStage / span : 0)) {}

  __device__ int bytes() const { return bytes_; }

  __device__ const char* find(Tile tile, int stage) const {
    return static_cast<const char*>(weights_.parts[tile.part].records) +
           (int64_t(tile.index) * weights_.stages + stage) * bytes_;
  }

  __device__ Vector<float, 4> scales(const char* record, int span) const {
    const char* section = record + kScalesOffset;
    if (weights_.scale_dtype == EXQ_F32) return vector_at<4>(reinterpret_cast<const float*>(section) + 4 * quad(span));
    const uint2 pairs = reinterpret_cast<const uint2*>(section)[quad(span)];
    const bool half = weights_.scale_dtype == EXQ_F16;
    const float2 low = half ? F16::widen(pairs.x) : BF16::widen(pairs.x);
    const float2 high = half ? F16::widen(pairs.y) : BF16::widen(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }

  // -(kCarrier + zero), twice in a word, for each plane and output.
  __device__ Zeros zeros(const char* record, int span) const {
    uint32_t four = 0x01010101u << (Bits - 1);
    if (weights_.has_zeros) four = reinterpret_cast<const uint32_t*>(record + zeros_offset_)[quad(span)];
    Zeros out;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const uint32_t nibbles = Bits == 4 ? four : four >> 4 * plane & 0x0f0f0f0f;
#pragma unroll
      for (int i = 0; i < 4; ++i) out.at[plane][i] = __byte_perm(nibbles, kCarrier | 0x8000, 0x5050 + 0x0101 * i);
    }
    return out;
  }

  __device__ Fragments fragments(const char* record, int chunk, const Zeros& zeros) const {
    Fragments out;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const auto words =
          vector_at<4>(reinterpret_cast<const uint32_t*>(record + plane * kPlaneBytes) + 4 * (32 * chunk + lane_index()));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int word = i / 4, r = i % 4, half = word / 2;
        const uint32_t carried = mask_and_set(words.at[word] >> 4 * r, 0x000f000f, kCarrier);
        const uint32_t digit = T::fma(carried, kOne, zeros.at[plane][2 * half + r % 2]);
        uint32_t& value = out.at[half][word % 2][r];
        value = plane == 0 ? digit : T::fma(digit, kSixteen, value);
      }
    }
    return out;
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, F16>;
  // 1024 in fp16 and 128 in bf16: the last mantissa bit is worth 1, so setting a nibble there adds it.
  static constexpr uint32_t kCarrier = kHalf ? 0x64006400 : 0x43004300;
  static constexpr uint32_t kOne = kHalf ? 0x3c003c00 : 0x3f803f80;
  static constexpr uint32_t kSixteen = kHalf ? 0x4c004c00 : 0x41804180;
  static constexpr int kScalesOffset = kPlanes * kPlaneBytes;

  static __device__ int quad(int span) { return span * (kTile / 4) + lane_index() / 4; }

  const ExqWeights& weights_;
  const int zeros_offset_, bytes_;
};

// A warp's sums for one tile and `RowTiles` times 8 rows, in the mma's C layout.
template <int RowTiles>
struct Sums {
  float at[RowTiles][2][4] = {};

  // Outputs 4q..4q+3 of row 8 * row_tile + 2t + odd.
  __device__ Vector<float, 4> of_row(int row_tile, int odd) const {
    const auto& halves = at[row_tile];
    return {halves[0][odd], halves[0][2 + odd], halves[1][odd], halves[1][2 + odd]};
  }
};

// `activations(chunk, row_tile)` gives the lane's 8 columns of row 8 * row_tile + q.
// Scales multiply each span's fp32 sum, so neither they nor the weights are ever rounded.
template <int Span, class T, int Bits, int RowTiles, class Activations>
__device__ __forceinline__ void multiply_record(const RecordReader<T, Bits>& reader, const char* record,
                                                Sums<RowTiles>& sums, Activations activations) {
#pragma unroll
  for (int span = 0; span < kStage / Span; ++span) {
    const auto zeros = reader.zeros(record, span);
    Sums<RowTiles> unscaled;
#pragma unroll
    for (int i = 0; i < Span / kChunk; ++i) {
      const int chunk = span * (Span / kChunk) + i;
      const Fragments weights = reader.fragments(record, chunk, zeros);
#pragma unroll
      for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
        const uint4 x = activations(chunk, row_tile);
        T::mma(unscaled.at[row_tile][0], weights.at[0][0], x.x, x.y);
        T::mma(unscaled.at[row_tile][1], weights.at[1][0], x.x, x.y);
        T::mma(unscaled.at[row_tile][0], weights.at[0][1], x.z, x.w);
        T::mma(unscaled.at[row_tile][1], weights.at[1][1], x.z, x.w);
      }
    }
    const Vector<float, 4> scales = reader.scales(record, span);
#pragma unroll
    for (int i = 0; i < 8 * RowTiles; ++i) {
      const int row_tile = i / 8, half = i / 4 % 2, r = i % 4;
      sums.at[row_tile][half][r] += scales.at[2 * half + r / 2] * unscaled.at[row_tile][half][r];
    }
  }
}

// By a whole warp, as part of its current commit.
__device__ inline void copy_record(char* to, const char* from, int bytes) {
#pragma unroll
  for (int offset = 0; offset < kPlaneBytes; offset += 512) {
    copy_async(to + offset + 16 * lane_index(), from + offset + 16 * lane_index());
  }
#pragma unroll 1
  for (int offset = kPlaneBytes + 16 * lane_index(); offset < bytes; offset += 512) copy_async(to + offset, from + offset);
}

template <class Body>
cudaError_t with_format(const ExqMatmul& args, Body body) {
  return with_dtype(args.dtype, [&](auto dtype) {
    return with_constant<4, 8>(args.weights.bits, [&](auto bits) {
      return with_constant<32, 64, 128>(args.weights.span, [&](auto span) { return body(dtype, bits, span); });
    });
  });
}

}  // namespace exq
