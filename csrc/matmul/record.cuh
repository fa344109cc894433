// Reads the weight layout that hf_exq/ops/layout.py writes, and multiplies it on the tensor cores.
//
// The weights of 32 outputs are a tile, and a tile's bytes are its record:
//   [chunk 0][chunk 1]...[scale row 0][scale row 1]...
// A chunk holds the codes of 32 columns, and four chunks are a stage. A scale row serves a span of columns.
//
// Weights are the A operand of the mma and activations the B operand, so 8 rows cost the same as 1.
// In a chunk, lane 4q + t holds outputs 4q..4q+3 at columns 8t..8t+7. At 4 bits those are 16 adjacent bytes, and each
// word is one A fragment. The lane's 8 activations are 16 adjacent bytes too. From output 4q and column 8t on:
//   word              0        1        2        3
//   bytes' columns    0 2 1 3  4 6 5 7  0 2 1 3  4 6 5 7
//   nibbles' outputs  0, 1     0, 1     2, 3     2, 3
// For example, output 7 at column 13 belongs to lane 4 * 1 + 1, as its output 3 and column 5. That is the high nibble
// of byte 2 of word 3, and so of byte 5 * 16 + 3 * 4 + 2 = 94 of the chunk.
//
// The kernels are templates over a format: `Integers` in step.cuh, `Floats` in floats/formats.cuh, or `Formats` in
// blocks/step.cuh.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace exq {

constexpr int kTile = 32;
constexpr int kStage = 128;
constexpr int kChunk = 32;
constexpr int kChunks = kStage / kChunk;
constexpr int kRunBytes = 512;                   // A run is 16 bytes a lane: a chunk at 4 bits, half of one at 8.
constexpr uint32_t kNegativeZeros = 0x80008000;  // Adding these to a product changes no bit.

constexpr int kNarrowWarps = kArchitecture >= 120 ? EXQ_NARROW_WARPS_120 : EXQ_NARROW_WARPS;
// For sm_120, ptxas reads all of a stage's spans ahead and spills, unless the loop over them stays rolled.
constexpr bool kRollsSpans = kArchitecture >= 120;

// Locates a tile among the weights that run together: which weight, and which of its tiles.
struct Tile {
  unsigned part, index;

  // Gated weights alternate, so that a block holds both halves of an output.
  __device__ Tile(const ExqWeights& weights, unsigned tile, bool gated)
      : part(gated ? tile % 2 : (tile >= weights.parts[1].first_tile) + (tile >= weights.parts[2].first_tile)),
        index(gated ? tile / 2 : tile - weights.parts[part].first_tile) {}

  __device__ const char* codes(const ExqWeights& weights) const {
    return static_cast<const char*>(weights.parts[part].records) + uint64_t(index) * unsigned(weights.tile_bytes);
  }
  __device__ const char* scale_rows(const ExqWeights& weights) const {
    return codes(weights) + unsigned(weights.code_bytes);
  }
};

// A scale row is 32 scales, and then 32 zero points if the weight has them. `read_zeros` and `read_scales` return those
// of the lane's four outputs.
template <int Bits>
__device__ uint32_t read_zeros(const ExqWeights& weights, const char* row) {
  if (!weights.has_zeros) return 0x01010101u << (Bits - 1);
  return reinterpret_cast<const uint32_t*>(row + weights.scale_row_bytes - kTile)[lane_index() / 4];
}

__device__ inline Vector<float, 4> widen_scales(const ExqWeights& weights, uint2 pairs) {
  const bool half = weights.scale_dtype == EXQ_F16;
  const float2 low = half ? F16::widen(pairs.x) : BF16::widen(pairs.x);
  const float2 high = half ? F16::widen(pairs.y) : BF16::widen(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline Vector<float, 4> read_scales(const ExqWeights& weights, const char* row) {
  if (weights.scale_dtype == EXQ_F32) return vector_at<4>(reinterpret_cast<const float*>(row) + lane_index() / 4 * 4);
  return widen_scales(weights, reinterpret_cast<const uint2*>(row)[lane_index() / 4]);
}

using Run = Vector<uint32_t, 4>;

__device__ inline Run read_run(const char* codes, int run) {
  return vector_at<4>(reinterpret_cast<const uint32_t*>(codes + run * kRunBytes) + 4 * lane_index());
}

// A lane's part of a chunk: [half tile][mma step][register].
// Register r holds output 2 * half + r % 2 at columns 4 * step + 2 * (r / 2) and the next.
struct Fragments {
  uint32_t at[2][2][4];
};

// Turns codes into (code - zero) * kUnit, exactly. Read as a 16-bit float, an integer below 256 is that many times
// the smallest subnormal. So a mask isolates two codes, and one packed fma lifts them and subtracts their zero point.
template <class T, int Bits>
class Unpacker {
  static constexpr bool kHalf = std::is_same_v<T, F16>;
  static constexpr uint32_t kLift = kHalf ? 0x78007800 : 0x7f007f00;            // 2^15 or 2^127
  static constexpr uint32_t kLiftHighNibble = kHalf ? 0x68006800 : 0x7d007d00;  // a sixteenth of that

 public:
  static constexpr float kUnit = kHalf ? 1.0f / 512 : 1.0f / 64;

  __device__ explicit Unpacker(uint32_t zeros) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      less_zeros_[half] = T::fma(__byte_perm(zeros, 0, 0x4140 + 0x0202 * half), kLift | 0x80008000, 0);
  }

  // Returns two columns of output 2 * half + odd. At 4 bits they are in bytes 0 and 2 of the word.
  __device__ __forceinline__ uint32_t pair(uint32_t word, int half, int odd) const {
    const uint32_t codes = Bits == 4 ? word & 0x000f000f << 4 * odd : __byte_perm(word, 0, 0x4240 + 0x0101 * odd);
    return T::fma(codes, Bits == 4 && odd ? kLiftHighNibble : kLift, twice(less_zeros_[half], odd));
  }

  // Returns one column of outputs 0 and 1, whose 4-bit codes are in each byte of the word.
  __device__ __forceinline__ uint32_t of_byte(uint32_t word) const {
    return T::fma(word & 0x00f0000f, kLift & 0xffff | kLiftHighNibble & 0xffff0000, less_zeros_[0]);
  }
  __device__ Unpacker of_lane(int lane) const {
    Unpacker other = *this;
    other.less_zeros_[0] = __shfl_sync(kAllLanes, less_zeros_[0], lane);
    return other;
  }

  template <class RunAt>
  __device__ __forceinline__ Fragments operator()(int chunk, RunAt run_at) const {
    Fragments out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run words = run_at(Bits == 4 ? chunk : 2 * chunk + half);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4, r = i % 4;
        out.at[half][step][r] =
            pair(Bits == 4 ? words.at[2 * half + step] >> 8 * (r / 2) : words.at[i / 2], half, r % 2);
      }
    }
    return out;
  }

 private:
  uint32_t less_zeros_[2];
};

// A warp's sums for one tile and `RowTiles` times 8 rows. `x_at(chunk, row_tile)` gives the lane's 8 activations.
template <class T, int RowTiles>
class TileSums {
 protected:
  template <class XAt>
  __device__ __forceinline__ void add_chunk(int chunk, const Fragments& weights, XAt x_at) {
    multiply(sums_, chunk, weights, x_at);
  }

  // Adds `Chunks` chunks from `first` on, which share their scales. The scales multiply the fp32 sum, so neither they
  // nor the weights are ever rounded.
  template <int Chunks, class WeightsAt, class XAt, class Scales>
  __device__ __forceinline__ void add_scaled(int first, WeightsAt weights_at, XAt x_at, Scales scales_of_span) {
    float unscaled[RowTiles][2][4] = {};
#pragma unroll
    for (int i = 0; i < Chunks; ++i) multiply(unscaled, first + i, weights_at(first + i), x_at);
    const Vector<float, 4> scales = scales_of_span();
#pragma unroll
    for (int i = 0; i < 8 * RowTiles; ++i) {
      const int row_tile = i / 8, half = i / 4 % 2, r = i % 4;
      sums_[row_tile][half][r] += scales.at[2 * half + r / 2] * unscaled[row_tile][half][r];
    }
  }

  // Writes the first `rows` rows of 32 sums, times a factor for each of the lane's outputs.
  __device__ __forceinline__ void store_times(Vector<float, 4> by, float* to, int stride, int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * RowTiles; ++i) {
      const int odd = i % 2, row = 8 * (i / 2) + 2 * (lane_index() % 4) + odd;
      const auto& halves = sums_[i / 2];
      if (row >= rows) continue;
      vector_at<4>(to + row * stride + lane_index() / 4 * 4) = {
          by.at[0] * halves[0][odd], by.at[1] * halves[0][2 + odd], by.at[2] * halves[1][odd],
          by.at[3] * halves[1][2 + odd]};
    }
  }

 private:
  template <class XAt>
  static __device__ __forceinline__ void multiply(float (&sums)[RowTiles][2][4], int chunk, const Fragments& weights,
                                                  XAt x_at) {
#pragma unroll
    for (int row_tile = 0; row_tile < RowTiles; ++row_tile) {
      const uint4 x = x_at(chunk, row_tile);
      T::mma(sums[row_tile][0], weights.at[0][0], x.x, x.y);
      T::mma(sums[row_tile][1], weights.at[1][0], x.x, x.y);
      T::mma(sums[row_tile][0], weights.at[0][1], x.z, x.w);
      T::mma(sums[row_tile][1], weights.at[1][1], x.z, x.w);
    }
  }

  float sums_[RowTiles][2][4] = {};
};

template <class T, int Bits, int RowTiles>
class Sums : TileSums<T, RowTiles> {
 public:
  Sums() = default;
  __device__ Sums(const ExqWeights&, const char* /* record */) {}

  template <int Chunks, class RunAt, class XAt, class Scales>
  __device__ __forceinline__ void add_span(int first, uint32_t zeros, RunAt run_at, XAt x_at, Scales scales_of_span) {
    const Unpacker<T, Bits> unpack(zeros);
    this->template add_scaled<Chunks>(first, [&](int chunk) { return unpack(chunk, run_at); }, x_at, scales_of_span);
  }

  // Adds a stage whose scale rows are cheap to read, as in shared memory. `scale_rows()` returns the first of them.
  template <int Span, class ScaleRows, class RunAt, class XAt>
  __device__ __forceinline__ void add_stage(const ExqWeights& weights, ScaleRows scale_rows, RunAt run_at, XAt x_at) {
#pragma unroll(kRollsSpans ? 1 : kChunks)
    for (int span = 0; span < kStage / Span; ++span) {
      const char* row = scale_rows() + span * weights.scale_row_bytes;
      add_span<Span / kChunk>(span * Span / kChunk, read_zeros<Bits>(weights, row), run_at, x_at,
                              [&] { return read_scales(weights, row); });
    }
  }

  __device__ __forceinline__ void store(float* to, int stride, int rows) const {
    constexpr float kUnits = 1 / Unpacker<T, Bits>::kUnit;
    this->store_times({kUnits, kUnits, kUnits, kUnits}, to, stride, rows);
  }
};

}  // namespace exq
