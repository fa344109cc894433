// Multiplies each choice's row by its own expert's weight. Each expert's records are as in matmul/record.cuh.
//
// A choice is one token's use of one expert, and a batch is some choices of the same expert. A block takes some weight
// tiles for one batch, so only chosen experts are read. As for a linear layer, the warps of a narrow block interleave
// over the columns, and those of a tiled block each own a tile. No weight can be loaded before the choices are known.
// So a narrow matmul lets the next kernel start only then, and a matmul that `follows` it can read them at once.
#pragma once

#include "experts/terms.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/stages.cuh"

namespace exq::experts {
namespace {

constexpr int kNarrowThreads = 512;
constexpr int kNarrowBlocks = kArchitecture >= 120 ? 1 : 2;  // With two, the code for sm_120 would spill.

// Adds a warp's share of the adapters to the sums that it has just stored for one tile.
template <class T, int RowTiles>
__device__ __forceinline__ void adapt(const ExqExpertMatmul& args, ExqExpertBatch batch, int part, int index,
                                      Share bands, float* sums, int stride) {
  __syncwarp();
  add_terms<T, RowTiles>(
      args.terms, batch, bands, {}, [&](int output) { return among_all(args, part, index * kTile + output); },
      [&](int row, int output, float more) { sums[row * stride + output] += more; });
}

// Applies the bias and the gate, and writes. A row of `sums` has `addends` times 32 sums for each of the block's tiles.
// A thread takes `Width` outputs.
template <class T, int Width>
__device__ __forceinline__ void write_batch(const ExqExpertMatmul& args, ExqExpertBatch batch, int units,
                                            const float* sums, int stride, int addends) {
  const int first = threadIdx.x * Width % kTile, width = args.weights.tiles * kTile;
#pragma unroll 1
  for (int job = threadIdx.x * Width / kTile; job < batch.rows * units; job += blockDim.x * Width / kTile) {
    const int row = units == 1 ? job : job / units, unit = job - row * units;
    const int output = (blockIdx.x * units + unit) * kTile + first;
    if (output >= width) continue;
    const int64_t at = int64_t(choice_at(args.choices, batch.first + row)) * width + output;
    Vector<T, Width> result = {};
    if (args.gates) result = vector_at<Width>(static_cast<const T*>(args.gates) + at);
#pragma unroll 1
    for (int part = 0; part <= args.gated; ++part) {
      const float* own = sums + row * stride + ((unit << args.gated) + part) * addends * kTile + first;
      const Vector<float, Width> values = Width > 1 ? vector_at<Width>(own) : add_partials<Width>(own, addends, kTile);
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        float value = values.at[i] + bias_of<T>(args, batch.expert, part, output + i);
        if (args.gates_itself) result.at[i] = from_float<T>(value);
        if (part || args.gates || args.gates_itself)
          value = gate_of<T>(args.gating, to_float(result.at[i]), rounded<T>(value));
        result.at[i] = from_float<T>(output + i < args.outputs ? value : 0);
      }
    }
    vector_at<Width>(static_cast<T*>(args.out) + at) = result;
  }
}

template <class T, class Format, bool Adapts>
__global__ void __launch_bounds__(kNarrowThreads, kNarrowBlocks) narrow(const __grid_constant__ ExqExpertMatmul args) {
  using Weights = typename Format::Step;
  const int units = (args.weights.tiles + gridDim.x - 1) / gridDim.x, tile_warps = args.warps / units >> args.gated;
  const int warp = uniform_warp_index(), own = warp / tile_warps;
  const int index = min(int(blockIdx.x * units + (own >> args.gated)), args.weights.tiles - 1);
  const int columns = args.weights.stages * kStage, stride = tile_warps * Weights::kColumns;
  const Share share{warp - own * tile_warps, tile_warps};
  auto output = [&] { return among_all(args, own & args.gated, index * kTile + lane_index()); };
  int column = share.first * Weights::kColumns;
  if (!args.follows) wait_for_previous_kernel();
  let_next_kernel_start();
  const ExqExpertBatch batch = batch_at(args.choices, blockIdx.y);
  if (!batch.rows) return wait_for_previous_kernel();

  const int part = own & args.gated;
  const ExpertTile tile = ExpertTile(args, batch.expert, part, index).or_cached(args, batch.expert, part, index);
  Weights step(args.weights, tile, column);
  step.fetch();
  // This runs without adapters too: with no such loop here, ptxas moves the fetch above to after the wait.
  prefetch_terms(args.terms, batch.expert, output(), share);
  if (args.bias) prefetch_to_l2(static_cast<const T*>(args.bias) + batch.expert * args.bias_stride + output());
  typename Format::template Sums<T, 1> sums(args.weights, tile.record);
  const T* x = row_of<T>(args.input, choice_at(args.choices, batch.first + min(lane_index() / 4, batch.rows - 1)));
  if (!Adapts || !args.is_input_ready) wait_for_previous_kernel();  // Otherwise only `adapt` has to wait.
  for (;;) {
    uint4 activations[1][Weights::kChunks];
#pragma unroll
    for (int i = 0; i < Weights::kChunks; ++i) {
      const int at = column + i * kChunk + 8 * (lane_index() % 4);
      const uint4* from = reinterpret_cast<const uint4*>(x + at);
      activations[0][i] = at >= args.input.inputs ? uint4{} : Adapts ? __ldcg(from) : *from;
    }
    step.template add_to<true>(sums, activations);
    if (column + stride >= columns) break;
    step.move(column, stride);
    step.fetch();
    column += stride;
  }

  float* const shared = reinterpret_cast<float*>(dynamic_shared());
  sums.store(shared + warp * kTile, args.warps * kTile, batch.rows);
  if (Adapts) adapt<T, 1>(args, batch, own & args.gated, index, share, shared + warp * kTile, args.warps * kTile);
  __syncthreads();
  write_batch<T, 1>(args, batch, units, shared, args.warps * kTile, tile_warps);
}

template <class T, class Format, int Rows, bool Adapts>
__global__ void __launch_bounds__(32 * kTiledWarps, resident_tiled_blocks(Rows))
    tiled(const __grid_constant__ ExqExpertMatmul args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ExqExpertBatch batch = batch_at(args.choices, blockIdx.y);
  if (!batch.rows) return;
  __shared__ const T* rows[Rows];
  if (threadIdx.x < batch.rows)
    rows[threadIdx.x] = row_of<T>(args.input, args.choices.sorted[batch.first + threadIdx.x]);
  __syncthreads();

  const int warp = uniform_warp_index(), units = args.warps >> args.gated;
  const int index = blockIdx.x * units + (warp >> args.gated), last = args.weights.tiles - 1;
  const ExpertTile tile(args, batch.expert, warp & args.gated, min(index, last));
  const Stages stages{0, args.weights.stages, args.warps, args.depth, batch.rows, args.input.inputs};
  const auto sums = multiply_stages<T, Format, Rows>(args.weights, tile.record, index <= last, stages,
                                                     [&](int row) { return rows[row]; });

  float* const shared = reinterpret_cast<float*>(dynamic_shared());
  const int stride = args.warps * kTile + 4;
  sums.store(shared + warp * kTile, stride, batch.rows);
  if (Adapts) adapt<T, 4>(args, batch, warp & args.gated, index, {}, shared + warp * kTile, stride);
  __syncthreads();
  write_batch<T, 4>(args, batch, units, shared, stride, 1);
}

inline Grid grid_for(const ExqExpertMatmul& args) {
  return {dim3(args.blocks, args.choices.batch_count), 32 * args.warps, args.shared_bytes};
}

template <class Formats, bool Adapts = false>
cudaError_t run_narrow(const ExqQueue& queue, const ExqExpertMatmul& args) {
  if (Adapts != has_terms(args)) return cudaErrorInvalidValue;
  return Formats::dispatch(args.input.dtype, args.weights, [&](auto type, auto format) {
    return launch<narrow<decltype(type), decltype(format), Adapts>>(queue, grid_for(args), args);
  });
}

template <class T, class Format, bool Adapts>
cudaError_t launch_tiled(const ExqQueue& queue, const ExqExpertMatmul& args) {
  return with_constant<32, 64>(args.choices.batch_rows, [&](auto rows) {
    return launch<tiled<T, Format, decltype(rows)::value, Adapts>, kAllShared>(queue, grid_for(args), args);
  });
}

template <class Formats, bool Adapts = false>
cudaError_t run_tiled(const ExqQueue& queue, const ExqExpertMatmul& args) {
  if (Adapts != has_terms(args)) return cudaErrorInvalidValue;
  return Formats::dispatch(args.input.dtype, args.weights, [&](auto type, auto format) {
    return launch_tiled<decltype(type), decltype(format), Adapts>(queue, args);
  });
}

}  // namespace
}  // namespace exq::experts
