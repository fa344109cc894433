// A factor's gradient, scale * low.T @ x, for each slice. A block takes all the rows, or all of one expert's, so it
// needs no other block. With many rows its warps divide them, and otherwise each has columns of its own.
// Rows q and q + 8 of an mma are ranks 2q and 2q + 1. Loads past an edge repeat the last value, and so need no branch.
#include "training/gate.cuh"
#include "training/slices.cuh"

namespace exq::slices {
namespace {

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

// The lane's four of the 16 rows from `first` on.
struct Rows {
  int first, end;

  __device__ int at(int i) const { return first + 4 * (lane_index() % 4) + i; }
  __device__ unsigned read(int i) const { return min(at(i), end - 1); }

  template <class T>
  __device__ __forceinline__ void load(Eight (&values)[4], const T* x, unsigned stride) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = read_eight(x + uint64_t(read(i)) * stride, true);
  }

  template <class T>
  __device__ __forceinline__ void load(uint32_t (&pairs)[4], const T* low, unsigned ranks) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = read_pair(low + uint64_t(read(i)) * ranks, true);
  }

  template <class T>
  __device__ __forceinline__ void add(float (&sums)[8][4], const uint32_t (&pairs)[4], const Eight (&values)[4]) const {
    uint32_t own[4], a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = at(i) < end ? pairs[i] : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = __byte_perm(own[i / 2 * 2], own[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
    add_times_rows<T>(sums, a, values);
  }
};

// Returns where the lane's two of 16 ranks start in `low`.
template <class T>
__device__ const T* lane_ranks(const ExqThinProducts& args, const ExqRankSlice& slice, int first) {
  const int rank = min(first + lane_index() / 4 * 2, slice.ranks - 1 & -2);
  return static_cast<const T*>(args.sides[slice.side].low) + slice.first_rank + rank;
}

// Adds up the sums of the warps that have the same columns, and writes 16 ranks of the block's columns.
__device__ __forceinline__ void write_sums(const float (&sums)[8][4], const ExqThinProducts& args,
                                           const ExqRankSlice& slice, int expert, int first_rank, int first_column,
                                           int row_warps) {
  __shared__ float of_warp[kWarps][16][kColumns + 1];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 32; ++i)
    of_warp[warp_index()][lane_index() / 4 * 2 + i / 2 % 2][16 * (lane_index() % 4) + i % 2 * 8 + i / 4] =
        sums[i / 4][i % 4];
  __syncthreads();
  float* const out = static_cast<float*>(args.factors) + slice.factor_offset + int64_t(expert) * slice.expert_stride;
  const bool by_column = slice.column_stride == 1;  // Neighbouring threads then write neighbouring values.
#pragma unroll 1
  for (int warp = 0; warp < kWarps; warp += row_warps, first_column += kColumns) {
#pragma unroll
    for (int i = threadIdx.x; i < 16 * kColumns; i += 32 * kWarps) {
      const int rank = by_column ? i / kColumns : i % 16, own = by_column ? i % kColumns : i / 16,
                column = first_column + own;
      float sum = 0;
#pragma unroll 1
      for (int other = warp; other < warp + row_warps; ++other) sum += of_warp[other][rank][own];
      if (first_rank + rank >= slice.ranks || column < slice.skipped || column >= slice.columns) continue;
      float& to = out[(first_rank + rank) * slice.rank_stride + column * slice.column_stride];
      to = slice.scale * sum + (args.accumulates ? to : 0);
    }
  }
}

template <class T, int Tiles, bool Drops>
__global__ void __launch_bounds__(32 * kWarps, 2) outer(const __grid_constant__ Arguments arguments) {
  constexpr int kAtOnce = 4 - Tiles - (Drops && Tiles == 1);  // steps of 16 rows whose loads are in flight
  const ExqThinProducts& args = arguments.products;
  let_next_kernel_start();
  const Units<Tiles> units{arguments.row_warps};
  const int experts = args.ends ? args.choices.expert_count : 1, expert = blockIdx.x % experts;
  unsigned unit = blockIdx.x / experts;
  const ExqRankSlice& slice = slice_of(args, unit, units);
  const int first_rank = unit % units.passes(slice) * 16 * Tiles,
            first_column = unit / units.passes(slice) * units.width();
  const int column =
      min(first_column + warp_index() / units.row_warps * kColumns + lane_index() / 4 * 8, slice.columns - 1 & -8);
  const T* const x = static_cast<const T*>(args.sides[slice.side].x) + slice.first_column + column;
  const T* const lows[2] = {lane_ranks<T>(args, slice, first_rank), lane_ranks<T>(args, slice, first_rank + 16)};
  const bool has_second = first_rank + 16 < slice.ranks;
  const unsigned stride = args.sides[slice.side].stride, step = units.row_warps * 16;
  wait_for_previous_kernel();
  const int first = expert ? args.ends[expert - 1] : 0, end = args.ends ? args.ends[expert] : args.rows;

  float sums[Tiles][8][4] = {};
#pragma unroll 1
  for (int start = first + warp_index() % units.row_warps * 16; start < end; start += kAtOnce * step) {
    Eight values[kAtOnce][4];
    uint32_t pairs[kAtOnce][Tiles][4];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Rows rows{int(start + i * step), end};
      rows.load(values[i], x, stride);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) rows.load(pairs[i][tile], lows[tile], args.ranks);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Rows rows{int(start + i * step), end};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (Drops && slice.rate) drop(values[i][j], args, slice, rows.at(j), column);
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) rows.add<T>(sums[tile], pairs[i][tile], values[i]);
    }
  }
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (!tile || has_second)
      write_sums(sums[tile], args, slice, expert, first_rank + 16 * tile, first_column, units.row_warps);
  }
}

// The gate's backward, with the gradients of the three factors that are as wide as it. Their x never leaves registers.
template <class T, bool IsPlain>
__global__ void __launch_bounds__(32 * kWarps, 1) gated_outer(const __grid_constant__ ExqGatedOuter args) {
  let_next_kernel_start();
  const ExqGated& gated = args.gated;
  const int first_column = blockIdx.x * kColumns, own = first_column + lane_index() / 4 * 8,
            column = min(own, gated.width - 8);
  T* const x[3] = {static_cast<T*>(gated.gates) + column, static_cast<T*>(gated.ups) + column,
                   static_cast<T*>(gated.inner) + column};
  const ExqThinProducts* const products[3] = {&args.before, &args.before, &args.after};
  wait_for_previous_kernel();
  float sums[3][8][4] = {};
#pragma unroll 1
  for (Rows rows{16 * warp_index(), int(gated.rows)}; rows.first < rows.end; rows.first += 16 * kWarps) {
    Eight values[3][4];
    uint32_t pairs[3][4];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      rows.load(values[i], x[i], i < 2 ? gated.stride : gated.width);
      rows.load(pairs[i], lane_ranks<T>(*products[i], products[i]->slices[i % 2], 0), products[i]->ranks);
    }
    const unsigned ahead = min(rows.first + 2 * 16 * kWarps + lane_index() / 2, rows.end - 1);
#pragma unroll
    for (int i = 0; i < 3; ++i)  // There are too few warps to hide all of the memory's latency.
      prefetch_to_l2(x[i] - column + min(first_column + lane_index() % 2 * 32, gated.width - 8) +
                     uint64_t(ahead) * unsigned(i < 2 ? gated.stride : gated.width));
    __syncwarp();  // A lane past an edge reads what another is about to write.
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      pull_back_gate<T, IsPlain>(gated.gating, values[0][row], values[1][row], values[2][row]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (rows.at(row) < rows.end && own == column)
          vector_at<4>(reinterpret_cast<uint32_t*>(x[i] + rows.at(row) * gated.stride)) = values[i][row];
      }
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) rows.add<T>(sums[i], pairs[i], values[i]);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) write_sums(sums[i], *products[i], products[i]->slices[i % 2], 0, 0, first_column, kWarps);
}

template <class T, int Tiles>
cudaError_t launch_outer(const ExqQueue& queue, const ExqThinProducts& args) {
  const int experts = args.ends ? args.choices.expert_count : 1;
  const Arguments arguments{args, experts > 1 && args.rows <= kFewRows * experts ? 1 : kWarps};
  const Grid grid{dim3(experts * count_units(args, Units<Tiles>{arguments.row_warps})), 32 * kWarps};
  return drops(args) ? launch<outer<T, Tiles, true>>(queue, grid, arguments)
                     : launch<outer<T, Tiles, false>>(queue, grid, arguments);
}

}  // namespace
}  // namespace exq::slices

using namespace exq;
using namespace exq::slices;

int exq_outer(const ExqQueue* queue, const ExqThinProducts* args) {
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return most_ranks(*args) <= 16 ? launch_outer<T, 1>(*queue, *args) : launch_outer<T, 2>(*queue, *args);
  });
}

int exq_gated_outer(const ExqQueue* queue, const ExqGatedOuter* args) {
  const Grid grid{dim3(ceil_div(args->gated.width, kColumns)), 32 * kWarps};
  return with_dtype(args->gated.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return is_plain(args->gated.gating) ? launch<gated_outer<T, true>>(*queue, grid, *args)
                                        : launch<gated_outer<T, false>>(*queue, grid, *args);
  });
}
