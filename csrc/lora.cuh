// The second half of LoRA's term: B times the low-rank values that lora.cu computed.
#pragma once

#include "record.cuh"

namespace exq {

constexpr int kSliceRanks = 4;
constexpr int kExpandedRows = 8;

__device__ inline int element_bytes(int dtype) { return dtype == EXQ_F32 ? 4 : 2; }

__device__ inline bool applies_to(const ExqSlice& slice, int64_t row) { return slice.rows >> row % 64 & 1; }

// `count` warps share a tile's slices, and this is warp `index` of them. A lane takes one output.
class Expansion {
 public:
  __device__ Expansion(const ExqMatmul& args, Tile tile, int index, int count)
      : args_(args), part_(args.weights.parts[tile.part]), index_(index), count_(count),
        output_(min(tile.index * kTile + lane_index(), part_.outputs - 1)) {}

  __device__ void prefetch() const {
    for (int i = index_; i < part_.slices; i += count_) prefetch_to_l2(row_of_b(args_.slices[part_.first_slice + i]));
  }

  // Adds to the warp's own `sums`, which are [rows][32], for up to 8 rows from `first_row` on.
  __device__ __forceinline__ void add_to(float* sums, int64_t first_row, int rows) const {
    for (int i = index_; i < part_.slices; i += count_) {
      const int at = part_.first_slice + i;
      const ExqSlice slice = args_.slices[at];
      if (!(slice.rows >> first_row % 64 & 255)) continue;
      const char* from = row_of_b(slice);
      float b[kSliceRanks] = {};
#pragma unroll
      for (int j = 0; j < kSliceRanks; ++j) {
        if (j >= slice.ranks) continue;
        if (slice.dtype == EXQ_F32) b[j] = reinterpret_cast<const float*>(from)[j];
        else b[j] = __uint_as_float(reinterpret_cast<const uint16_t*>(from)[j]);
      }
#pragma unroll 2
      for (int row = 0; row < rows; ++row) {
        if (!applies_to(slice, first_row + row)) continue;
        const auto values = vector_at<kSliceRanks>(args_.low_rank + ((first_row + row) * args_.slice_count + at) * kSliceRanks);
        float sum = 0;
#pragma unroll
        for (int j = 0; j < kSliceRanks; ++j) sum += j < slice.ranks ? widened(b[j], slice.dtype) * values.at[j] : 0;
        sums[row * kTile + lane_index()] += sum;
      }
    }
  }

 private:
  // Widening only here lets the loads of B and of the low-rank values travel together.
  static __device__ float widened(float loaded, int dtype) {
    const uint32_t bits = __float_as_uint(loaded);
    return dtype == EXQ_F32 ? loaded : dtype == EXQ_F16 ? F16::widen(bits).x : BF16::widen(bits).x;
  }

  __device__ const char* row_of_b(const ExqSlice& slice) const {
    return static_cast<const char*>(slice.b) + int64_t(output_) * slice.b_stride * element_bytes(slice.dtype);
  }

  const ExqMatmul& args_;
  const ExqWeight& part_;
  const int index_, count_, output_;
};

}  // namespace exq
