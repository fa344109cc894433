// A factor's gradient, scale * low.T @ x, for each slice. A block takes all the rows, or all of one expert's, so it
// needs no other block. With many rows its warps divide them, and otherwise each has columns of its own.
#include "training/slices.cuh"

namespace exq::slices {
namespace {

constexpr int kAtOnce = 2;  // steps of 16 rows whose loads are in flight
constexpr int kFewRows = 256;

struct Arguments {
  ExqThinProducts products;
  int row_warps;
};

// A unit is `16 * Tiles` ranks at a block's columns. Units that read the same columns are neighbours.
template <int Tiles>
struct Units {
  int row_warps;

  __host__ __device__ int width() const { return kWarps / row_warps * kColumns; }
  __host__ __device__ static unsigned passes(const ExqRankSlice& slice) { return ceil_div(slice.ranks, 16 * Tiles); }
  __host__ __device__ unsigned operator()(const ExqRankSlice& slice) const {
    return passes(slice) * ((slice.columns + width() - 1) / width());
  }
};

// Rows q and q + 8 of an mma are ranks 2q and 2q + 1.
template <class T, int Tiles>
__global__ void __launch_bounds__(32 * kWarps, 4 - Tiles) outer(const __grid_constant__ Arguments arguments) {
  __shared__ float of_warp[kWarps][16][kColumns + 1];
  const ExqThinProducts& args = arguments.products;
  wait_for_previous_kernel();
  const Units<Tiles> units{arguments.row_warps};
  const int experts = args.ends ? args.choices.expert_count : 1, expert = blockIdx.x % experts;
  unsigned unit = blockIdx.x / experts;
  const ExqRankSlice& slice = slice_of(args, unit, units);
  const int first_rank = unit % units.passes(slice) * 16 * Tiles, ranks = slice.ranks - first_rank;
  const int first_column = unit / units.passes(slice) * units.width(), quad = lane_index() / 4;
  const int column = first_column + warp_index() / units.row_warps * kColumns + 8 * quad;
  const int first = expert ? args.ends[expert - 1] : 0, end = args.ends ? args.ends[expert] : args.rows;
  const int64_t stride = args.sides[slice.side].stride;
  const T* const x = static_cast<const T*>(args.sides[slice.side].x) + slice.first_column + column;
  const T* const low = static_cast<const T*>(args.sides[slice.side].low) + slice.first_rank + first_rank + 2 * quad;

  float sums[Tiles][8][4] = {};
#pragma unroll 1
  for (int start = first + warp_index() % units.row_warps * 16 * kAtOnce; start < end;
       start += units.row_warps * 16 * kAtOnce) {
    Eight inputs[kAtOnce][4];
    uint32_t pairs[kAtOnce][Tiles][4];
    auto row_of = [&](int i) { return start + i / 4 * 16 + 4 * (lane_index() % 4) + i % 4; };
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int row = row_of(i);
      inputs[i / 4][i % 4] = read_eight(x + row * stride, row < end && column < slice.columns);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile)
        pairs[i / 4][tile][i % 4] =
            read_pair(low + int64_t(row) * args.ranks + 16 * tile, row < end && 16 * tile + 2 * quad < ranks);
    }
    if (slice.rate) {
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) drop(inputs[i / 4][i % 4], args, slice, row_of(i), column);
    }
#pragma unroll
    for (int i = 0; i < Tiles * kAtOnce; ++i) {
      const uint32_t (&own)[4] = pairs[i / Tiles][i % Tiles];
      const uint32_t a[4] = {__byte_perm(own[0], own[1], 0x5410), __byte_perm(own[0], own[1], 0x7632),
                             __byte_perm(own[2], own[3], 0x5410), __byte_perm(own[2], own[3], 0x7632)};
      add_times_rows<T>(sums[i % Tiles], a, inputs[i / Tiles]);
    }
  }

  float* const out = static_cast<float*>(args.factors) + slice.factor_offset + int64_t(expert) * slice.expert_stride;
  const int width_bits = __ffs(units.width()) - 1;
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (16 * tile >= ranks) break;
    if (tile) __syncthreads();
#pragma unroll
    for (int i = 0; i < 32; ++i)
      of_warp[warp_index()][2 * quad + i / 2 % 2][16 * (lane_index() % 4) + i % 2 * 8 + i / 4] =
          sums[tile][i / 4][i % 4];
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < 16 << width_bits; i += 32 * kWarps) {
      const bool by_column = slice.column_stride == 1;  // Neighbouring threads then write neighbouring values.
      const int rank = by_column ? i >> width_bits : i % 16, own = by_column ? i & (units.width() - 1) : i / 16;
      if (16 * tile + rank >= ranks || first_column + own < slice.skipped || first_column + own >= slice.columns)
        continue;
      float& to = out[(first_rank + 16 * tile + rank) * slice.rank_stride + (first_column + own) * slice.column_stride];
      float sum = 0;
      for (int warp = 0; warp < units.row_warps; ++warp)
        sum += of_warp[own / kColumns * units.row_warps + warp][rank][own % kColumns];
      to = slice.scale * sum + (args.accumulates ? to : 0);
    }
  }
}

template <class T, int Tiles>
cudaError_t launch_outer(const ExqQueue& queue, const ExqThinProducts& args) {
  const int experts = args.ends ? args.choices.expert_count : 1;
  const Arguments arguments{args, args.units                                       ? int(args.units)
                                  : experts > 1 && args.rows <= kFewRows * experts ? 1
                                                                                   : kWarps};
  const dim3 blocks(experts * count_units(args, Units<Tiles>{arguments.row_warps}));
  return launch<outer<T, Tiles>, 50>(queue, {blocks, 32 * kWarps}, arguments);
}

}  // namespace
}  // namespace exq::slices

int exq_outer(const ExqQueue* queue, const ExqThinProducts* args) {
  using namespace exq;
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return slices::most_ranks(*args) <= 16 ? slices::launch_outer<T, 1>(*queue, *args)
                                           : slices::launch_outer<T, 2>(*queue, *args);
  });
}
