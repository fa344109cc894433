// low = scale * x @ factor.T, for each slice. A block takes all of a slice's columns, so it needs no other block.
// Its warps divide the columns, and with many rows also the rows, so that they share the factor in L1.
#include "training/slices.cuh"

namespace exq::slices {
namespace {

struct Arguments {
  ExqThinProducts products;
  int row_warps;
};

// A unit is `8 * Tiles` ranks of a slice.
template <int Tiles>
struct Units {
  __host__ __device__ unsigned operator()(const ExqRankSlice& slice) const { return ceil_div(slice.ranks, 8 * Tiles); }
};

// Lane 4q + t reads 8 adjacent columns of rows q and q + 8, and of rank q. Both operands have them in the same order.
template <class T, int Tiles>
__global__ void __launch_bounds__(32 * kWarps, 2) shrink(const __grid_constant__ Arguments arguments) {
  constexpr int kLoads = Tiles > 2 ? 2 : 4;
  __shared__ float of_warp[kWarps][16][8 * Tiles];
  const ExqThinProducts& args = arguments.products;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int height = 16 * arguments.row_warps, column_warps = kWarps / arguments.row_warps;
  unsigned unit = blockIdx.x % args.units, place = blockIdx.x / args.units;
  const ExqRankSlice& slice = slice_of(args, unit, Units<Tiles>());
  ExqExpertBatch batch{0, 0, args.rows};
  if (args.ends) {
    const unsigned each = ceil_div(args.choices.batch_rows, height);
    batch = experts::batch_at(args.choices, place / each), place %= each;
  }
  const int first = batch.first + place * height, rows = min(height, batch.rows - int(place) * height);
  if (rows <= 0) return;

  const int quad = lane_index() / 4, row = warp_index() / column_warps * 16 + quad;
  const int first_rank = 8 * Tiles * unit, ranks = min(8 * Tiles, slice.ranks - first_rank);
  const int64_t stride = args.sides[slice.side].stride;
  const T* const x = static_cast<const T*>(args.sides[slice.side].x) + (first + row) * stride + slice.first_column;
  const T* const factor = static_cast<const T*>(args.factors) + slice.factor_offset +
                          int64_t(batch.expert) * slice.expert_stride + (first_rank + quad) * slice.rank_stride;
  float sums[Tiles][4] = {};
#pragma unroll 1
  for (int start = warp_index() % column_warps * 32 * kLoads; start < slice.columns;
       start += column_warps * 32 * kLoads) {
    Eight inputs[kLoads][2], weights[kLoads][Tiles];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = start + 32 * i + 8 * (lane_index() % 4);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        inputs[i][half] = read_eight(x + 8 * half * stride + column, column < slice.columns && row + 8 * half < rows);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile)
        weights[i][tile] = read_eight(factor + 8 * tile * slice.rank_stride + column,
                                      column < slice.columns && 8 * tile + quad < ranks);
    }
    if (slice.rate) {
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i)
        drop(inputs[i / 2][i % 2], args, slice, first + row + i % 2 * 8, start + i / 2 * 32 + 8 * (lane_index() % 4));
    }
#pragma unroll
    for (int step = 0; step < 2 * kLoads; ++step) {
      const int i = step / 2, at = step % 2 * 2;
      const uint32_t a[4] = {inputs[i][0].at[at], inputs[i][1].at[at], inputs[i][0].at[at + 1],
                             inputs[i][1].at[at + 1]};
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile)
        T::mma(sums[tile], a, weights[i][tile].at[at], weights[i][tile].at[at + 1]);
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i)
    of_warp[warp_index()][quad + i / 2 % 2 * 8][i / 4 * 8 + 2 * (lane_index() % 4) + i % 2] = sums[i / 4][i % 4];
  __syncthreads();
  T* const low =
      static_cast<T*>(args.sides[slice.side].low) + int64_t(first) * args.ranks + slice.first_rank + first_rank;
  for (int i = threadIdx.x; i < rows * ranks; i += blockDim.x) {
    const int own = i / ranks, rank = i % ranks;
    float sum = 0;
    for (int warp = 0; warp < column_warps; ++warp) sum += of_warp[own / 16 * column_warps + warp][own % 16][rank];
    low[own * args.ranks + rank] = from_float<T>(slice.scale * sum);
  }
}

template <class T, int Tiles>
cudaError_t launch_shrink(const ExqQueue& queue, const ExqThinProducts& args) {
  Arguments arguments{args, 1};
  const unsigned units = arguments.products.units = count_units(args, Units<Tiles>());
  const int batches = args.ends ? args.choices.batch_count : 1, rows = args.ends ? args.choices.batch_rows : args.rows;
  auto blocks = [&](int row_warps) { return units * batches * ceil_div(rows, 16 * row_warps); };
  int& row_warps = arguments.row_warps;
  while (row_warps < 4 && 16 * row_warps < rows && 10 * blocks(2 * row_warps) >= 19 * args.multiprocessors)
    row_warps *= 2;
  return launch<shrink<T, Tiles>>(queue, {dim3(blocks(row_warps)), 32 * kWarps}, arguments);
}

}  // namespace
}  // namespace exq::slices

int exq_shrink(const ExqQueue* queue, const ExqThinProducts* args) {
  using namespace exq;
  const int ranks = slices::most_ranks(*args);
  return with_dtype(args->dtype, [&](auto dtype) {
    return with_constant<2, 4, 6>(
        ranks <= 16                  ? 2
        : ranks <= 32 || ranks == 64 ? 4
                                     : 6,
        [&](auto tiles) { return slices::launch_shrink<decltype(dtype), decltype(tiles)::value>(*queue, *args); });
  });
}
