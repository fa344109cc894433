// x @ weight.T for up to 16 rows, where speed depends only on keeping memory busy. record.cuh describes the layout.
//
// A block computes 32 outputs. Its warps interleave over the columns, reading 2 kB of codes at a time straight into
// registers, and synchronise once, to add up their sums. A warp loads its first codes before the previous kernel ends.
#pragma once

#include "lora/narrow.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/step.cuh"

namespace exq {
namespace {

// A warp has only a few steps of work, so the instructions around the loop count too, and a spilled register costs a
// trip to memory. Rarer features therefore have variants of their own: `Adapts` adds LoRA, and `General` adds fp32
// scales of integers, a mix of adapters, and inputs that end within a stage.
//
// With 16 rows there are registers for only half the warps, so each keeps two steps in flight where those fit.
template <class T, class Format, int RowTiles, bool Adapts, bool General>
__device__ __forceinline__ void multiply_narrow(const ExqMatmul& args, unsigned block) {
  using Weights = typename Format::Step;
  constexpr bool kTwoSteps = RowTiles == 2 && Weights::kFitsTwice;
  if (!args.settles) let_next_kernel_start();
  const int warp = uniform_warp_index(), rows = args.rows, tile_warps = args.warps >> args.gated;
  const int half = warp >= tile_warps, tile_warp = half ? warp - tile_warps : warp;
  const Tile tile(args.weights, (block << args.gated) + half, args.gated);
  const int busy_warps = tile_warps - (Adapts ? args.low_rank.spare_warps : 0);
  const bool is_busy = !Adapts || tile_warp < busy_warps;
  const int columns = args.weights.stages * kStage, stride = busy_warps * Weights::kColumns;
  int column = is_busy ? tile_warp * Weights::kColumns : columns;
  Weights step(args.weights, tile, column), second_step(args.weights, tile, column + stride);
  if (is_busy) step.fetch();
  if (kTwoSteps && column + stride < columns) second_step.fetch();
  typename Format::template Sums<T, RowTiles> sums(args.weights, tile.codes(args.weights));

  // The partial sums are [row][warp][output], after the shared memory that the format needs for each warp.
  float* const partials = reinterpret_cast<float*>(dynamic_shared() + Format::kWarpBytes * args.warps);
  const int row_floats = args.warps * kTile, lane_column = 8 * (lane_index() % 4);
  const bool adapted = Adapts && args.low_rank.values,
             in_pieces = RowTiles == 1 && Adapts && args.low_rank.shrinking_blocks;
  // The last warps have the fewest steps, so LoRA's work starts with them.
  const int idlest = tile_warps - 1 - tile_warp;
  const Expansion expansion{int(tile.part), 0, int(tile.index) * kTile, idlest, tile_warps};
  const Jobs jobs(args, (idlest << args.gated) + half);
  Piece<General> piece;
  if (in_pieces && jobs.first < jobs.end) piece.read(args, jobs.first);
  if (adapted) prefetch_bands<kTile, General>(args, expansion);

  T* const staged = reinterpret_cast<T*>(partials + row_floats);
  const bool normalises = RowTiles == 1 && args.norm;
  const T* const x = normalises ? staged : static_cast<const T*>(args.x);
  if (normalises) stage_normalised(args, staged);
  else wait_for_previous_kernel();
  if (args.settles) let_next_kernel_start();
  if (in_pieces) {
#pragma unroll 1
    for (int job = jobs.first; job < jobs.end; job += jobs.step) {
      if (job > jobs.first) piece.read(args, job);
      piece.publish(args, x, job);
    }
  }

  const uint4* next_x[RowTiles];
#pragma unroll
  for (int i = 0; i < RowTiles; ++i)
    next_x[i] = reinterpret_cast<const uint4*>(x + min(8 * i + lane_index() / 4, rows - 1) * args.x_stride +
                                               (column + lane_column));
  auto multiply = [&](const Weights& weights) {
    uint4 activations[RowTiles][Weights::kChunks];
#pragma unroll
    for (int n = 0; n < RowTiles * Weights::kChunks; ++n) {
      const int i = n / RowTiles;
      activations[n % RowTiles][i] =
          !General || column + i * kChunk + lane_column < args.inputs ? next_x[n % RowTiles][i * kChunk / 8] : uint4{};
    }
    if (RowTiles == 2) __syncwarp();  // This keeps the compiler from moving the loads down to their uses.
    weights.template add_to<General>(sums, activations);
  };
  auto move_on = [&](Weights& weights) {
    weights.move(column, kTwoSteps ? 2 * stride : stride);
    if (!kTwoSteps || column + 2 * stride < columns) weights.fetch();
    column += stride;
#pragma unroll
    for (const uint4*& pointer : next_x) pointer += stride / 8;
  };
  while (is_busy) {
    multiply(step);
    if (column + stride >= columns) break;
    move_on(step);
    if (!kTwoSteps) continue;
    multiply(second_step);
    if (column + stride >= columns) break;
    move_on(second_step);
  }

  float* const own_sums = partials + warp * kTile;
  sums.store(own_sums, row_floats, rows);
  if (adapted) {
    __syncwarp();
    if (in_pieces) add_pieced_values<General>(args, x, tile, idlest, tile_warps, own_sums, row_floats);
    else add_whole_values<General, RowTiles>(args, expansion, own_sums, row_floats);
  }

  // The first tile's warps share the rows of the output. They load the first residual during the barrier.
  constexpr int kWidth = RowTiles * RowTiles, kRowThreads = kTile / kWidth;
  using Output = Outputs<T, kWidth, Adapts>;
  Output outputs;
  Vector<T, kWidth> residual = {};
  const int first = threadIdx.x % kRowThreads * kWidth, at_once = tile_warps * kWidth;
  int row = RowTiles == 1 ? warp : threadIdx.x / kRowThreads;
  const bool writes = row < min(rows, at_once);
  if (writes) outputs = Output(args, tile, row, first), residual = outputs.read_residual(args);
  __syncthreads();
  if (!writes) return;
#pragma unroll 1
  for (;;) {
    outputs.write(args, residual, [&](int half) {
      return add_partials<kWidth>(partials + row * row_floats + half * tile_warps * kTile + first, tile_warps, kTile);
    });
    if ((row += at_once) >= rows) break;
    outputs.move_down(args, at_once);
    residual = outputs.read_residual(args);
  }
}

template <class T, class Format, int RowTiles, bool Adapts, bool General>
__global__ void __launch_bounds__(RowTiles == 1 ? 32 * kNarrowWarps : 512, 1)
    matmul_narrow(const __grid_constant__ ExqMatmul args) {
  multiply_narrow<T, Format, RowTiles, Adapts, General>(args, blockIdx.x);
}

template <class T, class Format, bool Adapts, bool General>
cudaError_t launch_variant(const ExqQueue& queue, const ExqMatmul& args) {
  const Grid grid{dim3(args.blocks), 32 * args.warps, args.shared_bytes};
  return with_constant<8, 16>(args.block_rows, [&](auto rows) {
    constexpr int kRowTiles = decltype(rows)::value / 8;
    constexpr bool kGeneral = General || (Adapts && (Format::kBits != 4 || kRowTiles > 1));
    return launch<matmul_narrow<T, Format, kRowTiles, Adapts, kGeneral>>(queue, grid, args);
  });
}

template <class Formats>
bool needs_general(const ExqMatmul& args) {
  return Formats::needs_general(args.weights) || args.inputs < args.weights.stages * kStage || args.low_rank.mix;
}

// Launches the plain variant, and refuses all that needs another.
template <class Formats>
cudaError_t run_narrow(const ExqQueue& queue, const ExqMatmul& args) {
  if (args.low_rank.values || needs_general<Formats>(args)) return cudaErrorInvalidValue;
  return Formats::dispatch(args.dtype, args.weights, [&](auto type, auto format) {
    using Format = typename Formats::template Narrow<decltype(format)>;
    if constexpr (Format::kIsRare) return cudaErrorInvalidValue;
    else return launch_variant<decltype(type), Format, false, false>(queue, args);
  });
}

// Launches one of the other variants. A rare format is built as the general variant alone.
template <class Formats>
cudaError_t run_general(const ExqQueue& queue, const ExqMatmul& args) {
  return Formats::dispatch(args.dtype, args.weights, [&](auto type, auto format) {
    using Format = typename Formats::template Narrow<decltype(format)>;
    if constexpr (!Format::kIsRare) {
      if (!needs_general<Formats>(args)) return launch_variant<decltype(type), Format, true, false>(queue, args);
    }
    return launch_variant<decltype(type), Format, true, true>(queue, args);
  });
}

}  // namespace
}  // namespace exq
