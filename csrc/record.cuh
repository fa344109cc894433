// Reading the weight layout of hf_exq/ops/layout.py.
//
// A record holds 32 outputs by 128 columns, as four chunks of 32 columns. Weights are the A operand of the mma
// and activations the B operand, so 8 rows cost the same as 1. In a chunk, lane 4q + t holds outputs 4q..4q+3
// at columns 8t..8t+7: at 4 bits that is 16 bytes, and each word one A fragment. Its activations are 16 bytes too.
#pragma once

#include "launch.cuh"
#include "numeric.cuh"

namespace exq {

constexpr int kTile = 32;
constexpr int kStage = 128;
constexpr int kChunk = 32;
constexpr int kChunks = kStage / kChunk;
constexpr int kFewestRecordBytes = kTile * kStage / 2;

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

// A lane's part of a chunk, as (code - zero) * kUnit exactly: [half tile][mma step][register].
// Register r holds output 2 * half + r % 2 at columns 4 * step + 2 * (r / 2) and the next.
struct Fragments {
  uint32_t at[2][2][4];
};

// Read as a 16-bit float, an integer below 256 is that many times the smallest subnormal. So a mask isolates two
// codes, and one packed fma scales them into the normal range and subtracts their zero point, without rounding.
template <class T>
struct Subnormal;

template <>
struct Subnormal<F16> {
  static constexpr uint32_t kLift = 0x78007800, kLiftSixteenths = 0x68006800;  // 2^15 and 2^11
  static constexpr float kUnit = 1.0f / 512;
};

template <>
struct Subnormal<BF16> {
  static constexpr uint32_t kLift = 0x7f007f00, kLiftSixteenths = 0x7d007d00;  // 2^127 and 2^123
  static constexpr float kUnit = 1.0f / 64;
};

template <class T, int Bits>
class RecordReader {
 public:
  static constexpr float kUnit = Subnormal<T>::kUnit;
  using Zeros = Vector<uint32_t, 4>;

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

  // -zero * kUnit, twice in a word, for each output.
  __device__ Zeros zeros(const char* record, int span) const {
    uint32_t four = 0x01010101u << (Bits - 1);
    if (weights_.has_zeros) four = reinterpret_cast<const uint32_t*>(record + zeros_offset_)[quad(span)];
    Zeros out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = T::fma(__byte_perm(four, 0, 0x4040 + 0x0101 * i), kLift | 0x80008000, 0);
    return out;
  }

  __device__ Fragments fragments(const char* record, int chunk, const Zeros& zeros) const {
    auto words_of = [&](int run) { return vector_at<4>(reinterpret_cast<const uint32_t*>(record) + 4 * (32 * run + lane_index())); };
    Fragments out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vector<uint32_t, 4> words = words_of(Bits == 4 ? chunk : 2 * chunk + half);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4, r = i % 4, odd = r % 2;
        uint32_t codes, lift = kLift;
        if constexpr (Bits == 4) {
          codes = words.at[2 * half + step] >> 8 * (r / 2) & 0x000f000f << 4 * odd;
          if (odd) lift = Subnormal<T>::kLiftSixteenths;
        } else {
          codes = __byte_perm(words.at[i / 2], 0, 0x4240 + 0x0101 * odd);
        }
        out.at[half][step][r] = T::fma(codes, lift, zeros.at[2 * half + odd]);
      }
    }
    return out;
  }

 private:
  static constexpr uint32_t kLift = Subnormal<T>::kLift;
  static constexpr int kScalesOffset = kTile * kStage * Bits / 8;

  static __device__ int quad(int span) { return span * (kTile / 4) + lane_index() / 4; }

  const ExqWeights& weights_;
  const int zeros_offset_, bytes_;
};

// A warp's sums for one tile and `RowTiles` times 8 rows, in the mma's C layout.
template <int RowTiles>
struct Sums {
  float at[RowTiles][2][4] = {};

  // Outputs 4q..4q+3 of row 8 * row_tile + 2t + odd.
  __device__ Vector<float, 4> of_row(int row_tile, int odd, float unit) const {
    const auto& halves = at[row_tile];
    return {halves[0][odd] / unit, halves[0][2 + odd] / unit, halves[1][odd] / unit, halves[1][2 + odd] / unit};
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
  for (int offset = 0; offset < kFewestRecordBytes; offset += 512) {
    copy_async(to + offset + 16 * lane_index(), from + offset + 16 * lane_index());
  }
#pragma unroll 1
  for (int offset = kFewestRecordBytes + 16 * lane_index(); offset < bytes; offset += 512) copy_async(to + offset, from + offset);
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
