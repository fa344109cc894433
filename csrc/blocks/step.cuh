// How the narrow and the tiled matmul read GGUF's blocks. formats.cuh describes the layout.
//
// The four lanes of a quad have the same outputs. Lane t works out scale rows t and t + 4 of a stage for all four.
#pragma once

#include "blocks/formats.cuh"
#include "matmul/record.cuh"

namespace exq::blocks {

template <class T, class Type, int RowTiles>
class BlockSums : TileSums<T, RowTiles> {
  using Decode = Decoder<T, Type>;

 public:
  __device__ BlockSums(const ExqWeights& weights, const char* record) { decode_.start(weights, record); }

  // Adds a stage. `stored_at(i, half)` gives the lane's i-th scale row, for two of its outputs.
  template <class RunAt, class XAt, class StoredAt>
  __device__ __forceinline__ void add(RunAt run_at, XAt x_at, StoredAt stored_at) {
    Scaling held[2];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = chunk * kChunk / Type::kSpan, member = row % 4 + 8 * (lane_index() % 4) / Type::kSpan;
      const Run low = run_at(Type::low_run(chunk)), high = run_at(Type::high_run(chunk));
      Fragments fragments;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (row % 4 == 0) held[half] = Decode::scaling(stored_at(row / 4, half));
        const Scaling scaling = Decode::of_member(held[half], member);
#pragma unroll
        for (int step = 0; step < 2; ++step)
          decode_(fragments.at[half][step], low.at[2 * half + step], high.at[2 * half + step], chunk, scaling);
      }
      this->add_chunk(chunk, fragments, x_at);
    }
  }

  template <int Span, class ScaleRows, class RunAt, class XAt>
  __device__ __forceinline__ void add_stage(const ExqWeights&, ScaleRows scale_rows, RunAt run_at, XAt x_at) {
    add(run_at, x_at, [&](int i, int half) {
      return Type::read(scale_rows(), 4 * i + lane_index() % 4, lane_index() / 4 * 4 + 2 * half);
    });
  }

  __device__ __forceinline__ void store(float* to, int stride, int rows) const {
    this->store_times({1, 1, 1, 1}, to, stride, rows);
  }

 private:
  Decode decode_;
};

// One stage, in a warp's registers.
template <class Type>
class BlockStep {
 public:
  static constexpr int kChunks = exq::kChunks, kColumns = kStage;
  static constexpr bool kFitsTwice = true;

  template <class Place>
  __device__ BlockStep(const ExqWeights& weights, Place tile, int column)
      : codes_(tile.codes(weights) + column * kColumnBytes + 16 * lane_index()),
        scales_(tile.scale_rows(weights) + column / kStage * Type::kStageScaleBytes) {}

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int run = 0; run < Type::kBits; ++run) read_once(runs_[run].at, codes_ + run * kRunBytes);
    const int first_output = lane_index() / 4 * 4;
    const char* row = scales_ + (lane_index() % 4 * Type::kRowBytes + Type::kScaleBytes * first_output);
#pragma unroll
    for (int part = 0; part <= Type::kHasOffsets; ++part) {
      read_once(halves_[part], Type::kHasSupers ? scales_ + (Type::kSuperStart + 2 * first_output) + 2 * kTile * part
                                                : row + 2 * kTile * part);
      const int rows = Type::kHasSupers && part <= Type::kHasOffsetRows ? Type::kRows / 4 : 0;
#pragma unroll
      for (int i = 0; i < rows; ++i)
        bytes_[part][i] =
            __float_as_uint(read_early(reinterpret_cast<const float*>(row + 4 * i * Type::kRowBytes + kTile * part)));
    }
  }

  __device__ void move(unsigned, unsigned by) {
    codes_ += by * kColumnBytes, scales_ += by / kStage * Type::kStageScaleBytes;
  }

  template <bool General, class T, int RowTiles>
  __device__ __forceinline__ void add_to(BlockSums<T, Type, RowTiles>& sums,
                                         const uint4 (&x)[RowTiles][kChunks]) const {
    auto stored_at = [&](int i, int half) -> Stored {
      auto halves = [&](int part) { return half ? halves_[part].y : halves_[part].x; };
      if constexpr (!Type::kHasSupers) return {halves(0), halves(1)};
      return {bytes_[0][i] >> 16 * half, bytes_[1][i] >> 16 * half, halves(0), halves(1)};
    };
    sums.add([&](int run) { return runs_[run]; }, [&](int chunk, int row_tile) { return x[row_tile][chunk]; },
             stored_at);
  }

 private:
  static constexpr int kColumnBytes = kTile * Type::kBits / 8;

  const char *codes_, *scales_;
  Run runs_[Type::kBits];
  // The lane's four scales, and then its offsets. With bytes, the halves are the super ones.
  uint2 halves_[2] = {};
  uint32_t bytes_[2][Type::kRows / 4] = {};
};

// Each type has libraries of its own, so this is both a format and the list of a library's formats.
template <class Type>
struct Formats {
  static constexpr int kBits = Type::kBits, kSpan = Type::kSpan, kWarpBytes = 0;
  static constexpr bool kIsRare = false;
  using Step = BlockStep<Type>;
  template <class T, int RowTiles>
  using Sums = BlockSums<T, Type, RowTiles>;
  template <class Format>
  using Narrow = Format;

  static bool needs_general(const ExqWeights&) { return false; }

  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights&, Body body) {
    return with_dtype(dtype, [&](auto type) { return body(type, Formats()); });
  }
};

}  // namespace exq::blocks
