// The float formats, and how the narrow and the tiled matmul read them. Their records are laid out as in
// matmul/record.cuh, but have no zero points, and may end in a trailer with a table or a second scale for each output.
#pragma once

#include "floats/codes.cuh"
#include "matmul/step.cuh"

namespace exq {

template <class T, class Format, int RowTiles>
class FloatSums : TileSums<T, RowTiles> {
  using Decoder = typename Format::template Decoder<T>;

 public:
  __device__ FloatSums(const ExqWeights& weights, const char* record) {
    decoder_.start(trailer_of(weights, record));
    if (Format::kHasRowScales)
      row_scale_ = read_early(reinterpret_cast<const float*>(trailer_of(weights, record)) + lane_index());
  }

  // `scales_at(row, more)` gives the lane's four scales in scale row `row + more`, as floats or as a word of bytes.
  // Only `more` differs between lanes.
  template <int Chunks, bool Rolled = false, class RunAt, class XAt, class ScalesAt>
  __device__ __forceinline__ void add(RunAt run_at, XAt x_at, ScalesAt scales_at) {
    if constexpr (Format::kSpan < kChunk) {  // An mma covers two spans, so the weights are scaled and not the sums.
#pragma unroll
      for (int chunk = 0; chunk < Chunks; ++chunk)
        this->add_chunk(chunk, fragments(chunk, run_at, scales_at(2 * chunk, lane_index() % 4 / 2)), x_at);
    } else {
      constexpr int kEach = Format::kSpan / kChunk < Chunks ? Format::kSpan / kChunk : Chunks;
#pragma unroll(Rolled ? 1 : Chunks)
      for (int span = 0; span < Chunks / kEach; ++span) {
        this->template add_scaled<kEach>(
            span * kEach, [&](int chunk) { return fragments(chunk, run_at); }, x_at,
            [&] { return widen(scales_at(span, 0)); });
      }
    }
  }

  template <int Span, class ScaleRows, class RunAt, class XAt>
  __device__ __forceinline__ void add_stage(const ExqWeights&, ScaleRows scale_rows, RunAt run_at, XAt x_at) {
    add<kChunks, kRollsSpans>(run_at, x_at, [&](int row, int more) {
      return reinterpret_cast<const typename Format::Scales*>(scale_rows())[8 * (row + more) + lane_index() / 4];
    });
  }

  __device__ __forceinline__ void store(float* to, int stride, int rows) const {
    Vector<float, 4> factors;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      factors.at[i] =
          (Format::kHasRowScales ? __shfl_sync(kAllLanes, row_scale_, lane_index() / 4 * 4 + i) : 1) / Decoder::kUnit;
    this->store_times(factors, to, stride, rows);
  }

 private:
  static __device__ Vector<float, 4> widen(Vector<float, 4> scales) { return scales; }
  static __device__ Vector<float, 4> widen(uint32_t bytes) {
    return {e8m0_at(bytes, 0), e8m0_at(bytes, 1), e8m0_at(bytes, 2), e8m0_at(bytes, 3)};
  }

  template <class RunAt>
  __device__ __forceinline__ Fragments fragments(int chunk, RunAt run_at, uint32_t scales = 0) const {
    Fragments out;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run words = run_at(Format::kBits == 4 ? chunk : 2 * chunk + half);
      uint32_t factors = 0;
      if constexpr (Format::kSpan < kChunk) factors = Decoder::factors(scales, half);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        if constexpr (Format::kWarpBytes > 0) {
          if (step == 1) {
            decoder_.look_up(out.at[half][step], words.at[2 * half + step]);
            continue;
          }
        }
        if (Format::kBits == 4) decoder_(out.at[half][step], words.at[2 * half + step], factors);
        else decoder_(out.at[half][step], words.at[2 * step], words.at[2 * step + 1]);
      }
    }
    return out;
  }

  Decoder decoder_;
  float row_scale_ = 1;  // the second scale of output `lane_index()`
};

// One step of the narrow matmul, in a warp's registers. Four lanes share their outputs' scales. With fp32 scales, lane
// 4q + t holds output 4q + t of every scale row. With byte scales, it holds all four outputs of rows t, t + 4 and so
// on.
template <class Format>
class FloatStep {
 public:
  static constexpr int kChunks = kRuns * 4 / Format::kBits;
  static constexpr int kColumns = kChunks * kChunk;
  static constexpr int kSpans = Format::kSpan < kColumns ? kColumns / Format::kSpan : 1;
  static constexpr bool kFitsTwice = kSpans == 1;  // into the registers that a warp has at 16 rows

  template <class Place>
  __device__ FloatStep(const ExqWeights& weights, Place tile, int column)
      : codes_(tile.codes(weights) + column * kColumnBytes + 16 * lane_index()),
        scale_row_(tile.scale_rows(weights) + column / Format::kSpan * kRowBytes +
                   (kHasBytes ? lane_index() % 4 * kRowBytes + lane_index() / 4 * 4 : 4 * lane_index())) {}

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) read_once(runs_[run].at, codes_ + run * kRunBytes);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = read_early(reinterpret_cast<const float*>(scale_row_) + 32 * i);
  }

  __device__ void move(unsigned from_column, unsigned by) {
    constexpr int kSpan = Format::kSpan;
    codes_ += by * kColumnBytes;
    scale_row_ += (kSpan > kColumns ? (from_column + by) / kSpan - from_column / kSpan : by / kSpan) * kRowBytes;
  }

  template <bool General, class T, int RowTiles>
  __device__ __forceinline__ void add_to(FloatSums<T, Format, RowTiles>& sums,
                                         const uint4 (&x)[RowTiles][kChunks]) const {
    auto of_quad = [](float held, int member) { return __shfl_sync(kAllLanes, held, lane_index() / 4 * 4 + member); };
    auto scales_at = [&](int row, int more) -> typename Format::Scales {
      if constexpr (kHasBytes) return __float_as_uint(of_quad(held_[row / 4], row % 4 + more));
      else return {of_quad(held_[row], 0), of_quad(held_[row], 1), of_quad(held_[row], 2), of_quad(held_[row], 3)};
    };
    sums.template add<kChunks>([&](int run) { return runs_[run]; },
                               [&](int chunk, int row_tile) { return x[row_tile][chunk]; }, scales_at);
  }

 private:
  static constexpr bool kHasBytes = Format::kScaleType != EXQ_F32;
  static constexpr int kColumnBytes = kTile * Format::kBits / 8;
  static constexpr int kRowBytes = 8 * sizeof(typename Format::Scales), kHeld = kSpans * kRowBytes / 128;

  const char *codes_, *scale_row_;
  Run runs_[kRuns];
  float held_[kHeld];
};

// A format is `Rare` if only odd sizes lead to it. It gets fewer variants of the kernels.
template <template <class> class Codes, int ScaleType, int Span, bool Rare = false>
struct Floats {
  template <class T>
  using Decoder = Codes<T>;
  using Scales = std::conditional_t<ScaleType == EXQ_F32, Vector<float, 4>, uint32_t>;
  static constexpr int kBits = Codes<F16>::kBits, kScaleType = ScaleType, kSpan = Span;
  static constexpr int kWarpBytes = std::is_same_v<Codes<F16>, TableWithPairs<F16>> ? EXQ_PAIR_TABLE_BYTES : 0;
  static constexpr bool kIsRare = Rare, kHasRowScales = kBits == 8 || ScaleType == EXQ_E4M3;

  using Step = FloatStep<Floats>;
  template <class T, int RowTiles>
  using Sums = FloatSums<T, Floats, RowTiles>;
};

using Nvfp4 = Floats<ScaledE2m1, EXQ_E4M3, 16>;
using Mxfp4 = Floats<E2m1, EXQ_E8M0, 32>;
using Indices = Floats<Table, EXQ_F32, 64>;
using Fp8 = Floats<E4m3, EXQ_F32, 128>;

// Calls `body(Format())`, for kernels that read the span from the weights.
template <class Body>
cudaError_t with_encoding(const ExqWeights& weights, Body body) {
  if (weights.scale_dtype == EXQ_E4M3) return body(Nvfp4());
  if (weights.scale_dtype == EXQ_E8M0) return body(Mxfp4());
  return weights.bits == 4 ? body(Indices()) : body(Fp8());
}

// The float formats that are compiled. `dispatch` calls `body(T(), Format())` with the one that the weights have.
struct FloatFormats {
  template <class Format>
  using Narrow = std::conditional_t<std::is_same_v<Format, Indices>, Floats<TableWithPairs, EXQ_F32, 64>, Format>;

  static bool needs_general(const ExqWeights&) { return false; }

  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights& weights, Body body) {
    return with_dtype(dtype, [&](auto type) {
      if (weights.scale_dtype != EXQ_F32 || weights.span != kChunk)
        return with_encoding(weights, [&](auto format) { return body(type, format); });
      return weights.bits == 4 ? body(type, Floats<Table, EXQ_F32, kChunk, true>())
                               : body(type, Floats<E4m3, EXQ_F32, kChunk, true>());
    });
  }
};

}  // namespace exq
