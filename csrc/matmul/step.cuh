// The integer formats, and how the narrow matmul reads them. A step is 2 kB of a tile's codes, which a warp loads
// straight into registers. record.cuh describes the layout.
#pragma once

#include "matmul/record.cuh"

namespace exq {

constexpr int kRuns = 4;

// One step, in a warp's registers. With several spans in a step, lane 4q + t holds the scale row of span t.
template <int Bits, int Span>
class Step {
 public:
  static constexpr int kChunks = kRuns * 4 / Bits;
  static constexpr int kColumns = kChunks * kChunk;
  static constexpr int kSpans = Span < kColumns ? kColumns / Span : 1;
  static constexpr bool kFitsTwice = kSpans == 1;  // into the registers that a warp has at 16 rows

  // `tile` is a Tile, or anything else that knows where its codes and scale rows are.
  template <class Place>
  __device__ Step(const ExqWeights& weights, Place tile, int column)
      : weights_(weights),
        codes_(tile.codes(weights) + column * kColumnBytes + 16 * lane_index()),
        scale_row_(tile.scale_rows(weights) + (column / Span + lane_index() % kSpans) * weights.scale_row_bytes) {}

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) read_once(runs_[run].at, codes_ + run * kRunBytes);
    read_once(scales_, scale_row_ + lane_index() / 4 * sizeof(scales_));
    zeros_ = read_zeros<Bits>(weights_, scale_row_);
  }

  __device__ void move(unsigned from_column, unsigned by) {
    codes_ += by * kColumnBytes;
    scale_row_ +=
        (Span > kColumns ? (from_column + by) / Span - from_column / Span : by / Span) * weights_.scale_row_bytes;
  }

  template <bool General, class T, int RowTiles>
  __device__ __forceinline__ void add_to(Sums<T, Bits, RowTiles>& sums, const uint4 (&x)[RowTiles][kChunks]) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      auto of_span = [&](uint32_t held) {
        return kSpans == 1 ? held : __shfl_sync(kAllLanes, held, lane_index() / 4 * 4 + span);
      };
      auto scales = [&] {
        if (!General || weights_.scale_dtype != EXQ_F32)
          return widen_scales(weights_, {of_span(scales_.x), of_span(scales_.y)});
        return read_scales(weights_,
                           // fp32 scales are too wide to hold.
                           scale_row_ + (span - lane_index() % kSpans) * weights_.scale_row_bytes);
      };
      sums.template add_span<kChunks / kSpans>(
          span * (kChunks / kSpans), of_span(zeros_), [&](int run) { return runs_[run]; },
          [&](int chunk, int row_tile) { return x[row_tile][chunk]; }, scales);
    }
  }

 private:
  static constexpr int kColumnBytes = kTile * Bits / 8;

  const ExqWeights& weights_;
  const char *codes_, *scale_row_;
  Run runs_[kRuns];
  uint2 scales_;
  uint32_t zeros_;
};

template <int Bits, int Span>
struct Integers {
  static constexpr int kBits = Bits, kSpan = Span, kWarpBytes = 0;
  static constexpr bool kIsRare = false;
  using Step = exq::Step<Bits, Span>;
  template <class T, int RowTiles>
  using Sums = exq::Sums<T, Bits, RowTiles>;
};

// The integer formats that are compiled. `dispatch` calls `body(T(), Format())` with the one that the weights have.
struct IntegerFormats {
  template <class Format>
  using Narrow = Format;  // the form in which the narrow matmul reads a format

  static bool needs_general(const ExqWeights& weights) { return weights.scale_dtype == EXQ_F32; }

  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights& weights, Body body) {
    return with_dtype(dtype, [&](auto type) {
      return with_constant<4, 8>(weights.bits, [&](auto bits) {
        return with_constant<32, 64, 128>(weights.span, [&](auto span) {
          return body(type, Integers<decltype(bits)::value, decltype(span)::value>());
        });
      });
    });
  }
};

}  // namespace exq
