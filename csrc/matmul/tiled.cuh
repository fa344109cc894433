// The matmul for more than 16 rows. Each warp owns a tile, and a block's warps share a stage of activations.
// Where that gives too few blocks, they also split the stages, and a second kernel adds up their sums.
#pragma once

#include "matmul/epilogue.cuh"

namespace exq {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kRowVectors = kStage / 8;

// Odd rows swap neighbouring chunks, so that the two rows read together lie in different banks.
__device__ int swizzled(int row, int vector) { return row * kRowVectors + (vector ^ (row % 2 * 4)); }

// Rows past the last keep whatever is there: they only reach sums that are never stored.
template <class T>
__device__ void copy_activations(const ExqMatmul& args, uint4* to, int64_t first_row, int rows, int stage) {
  const int vector = threadIdx.x % kRowVectors, column = stage * kStage + 8 * vector, step = blockDim.x / kRowVectors;
  const bool present = column < args.inputs;
  int row = threadIdx.x / kRowVectors;
  const T* from = static_cast<const T*>(args.x) + (first_row + row) * args.x_stride + (present ? column : 0);
  to += swizzled(row, vector);
#pragma unroll 1
  for (; row < rows; row += step, to += blockDim.x, from += step * args.x_stride) copy_async(to, from, present);
}

// Not inlined, to build it once for all formats.
template <class T>
__device__ __noinline__ void write_block(const ExqMatmul& args, const float* sums, int stride, int64_t first_row,
                                         int rows) {
  const int per_unit = tiles_per_unit(args), block_units = args.warps / per_unit, quads = 8 * block_units;
  const int unit = threadIdx.x % quads / 8, first = threadIdx.x % 8 * 4;
  const int tile = (blockIdx.y * block_units + unit) * per_unit;
  if (tile >= args.weights.tiles) return;
  for (int row = threadIdx.x / quads; row < rows; row += blockDim.x / quads) {
    const Outputs<T, 4> outputs(args, Tile(args.weights, tile, args.gated), first_row + row, first);
    outputs.write(args, outputs.read_residual(args), [&](int half) {
      return vector_at<4>(sums + row * stride + (unit * per_unit + half) * kTile + first);
    });
  }
}

template <class T, class Format, int Rows>
__global__ void __launch_bounds__(32 * kMaxWarps, Rows <= 32 ? 4 : 2)
    matmul_tiled(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const ExqWeights& weights = args.weights;
  const int64_t first_row = int64_t(blockIdx.x) * Rows;
  const int rows = args.rows - first_row < Rows ? args.rows - first_row : Rows;
  const int warp = uniform_warp_index();
  const int tiles = weights.tiles, tile = blockIdx.y * args.warps + warp;
  const int first_stage = weights.stages * blockIdx.z / gridDim.z;
  const int stages = weights.stages * (blockIdx.z + 1) / gridDim.z - first_stage;

  // A slot holds a stage of activations, then each warp's codes and scale rows.
  constexpr int kActivationBytes = Rows * kStage * sizeof(T), kCodeBytes = kTile * kStage * Format::kBits / 8;
  const int scale_bytes = kStage / Format::kSpan * weights.scale_row_bytes;
  const int slot_bytes = kActivationBytes + args.warps * (kCodeBytes + scale_bytes);
  char* const shared = dynamic_shared();
  auto activations_in = [&](int slot) { return reinterpret_cast<uint4*>(shared + slot * slot_bytes); };
  auto codes_in = [&](int slot) { return shared + slot * slot_bytes + kActivationBytes + warp * kCodeBytes; };
  auto scales_in = [&](int slot) {
    return shared + slot * slot_bytes + kActivationBytes + args.warps * kCodeBytes + warp * scale_bytes;
  };

  const Tile place(weights, tile, args.gated);
  const int lane_bytes = 16 * lane_index();
  const char* next_codes = place.codes(weights) + first_stage * kCodeBytes + lane_bytes;
  const char* next_scales = place.scale_rows(weights) + first_stage * scale_bytes + lane_bytes;
  auto fetch_weights = [&](int stage, int slot) {
    if (stage >= stages || tile >= tiles) return;
#pragma unroll
    for (int at = 0; at < kCodeBytes; at += kRunBytes) copy_async(codes_in(slot) + at + lane_bytes, next_codes + at);
#pragma unroll
    for (int at = 0; at < (Format::kSpan == kChunk ? 2 : 1) * kRunBytes; at += kRunBytes) {
      if (at + lane_bytes < scale_bytes) copy_async(scales_in(slot) + at + lane_bytes, next_scales + at);
    }
    next_codes += kCodeBytes, next_scales += scale_bytes;
  };
  auto fetch_activations = [&](int stage, int slot) {
    if (stage < stages) copy_activations<T>(args, activations_in(slot), first_row, rows, first_stage + stage);
    commit_copies();
  };

  const int ahead = args.depth - 1;
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_weights(stage, stage);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_activations(stage, stage);

  typename Format::template Sums<T, Rows / 8> sums(weights,
                                                   Tile(weights, min(tile, tiles - 1), args.gated).codes(weights));
#pragma unroll 1
  for (int stage = 0, slot = 0, free_slot = ahead; stage < stages; ++stage) {
    wait_for_copies(ahead - 1);
    __syncthreads();
    fetch_weights(stage + ahead, free_slot);
    fetch_activations(stage + ahead, free_slot);
    if (tile < tiles) {
      auto run_at = [&](int run) { return read_run(codes_in(slot), run); };
      auto x_at = [&](int chunk, int row_tile) {
        return activations_in(
            slot)[8 * row_tile * kRowVectors + swizzled(lane_index() / 4, 4 * chunk + lane_index() % 4)];
      };
      sums.template add_stage<Format::kSpan>(weights, [&] { return scales_in(slot); }, run_at, x_at);
    }
    free_slot = slot;
    slot = slot == ahead ? 0 : slot + 1;
  }

  // Sums go to `add_splits`, or through shared memory, where the halves of a gate meet.
  const int stride = args.partials ? tiles * kTile : args.warps * kTile + 4;
  float* to = args.partials ? args.partials + (blockIdx.z * args.rows + first_row) * stride + tile * kTile
                            : reinterpret_cast<float*>(shared) + warp * kTile;
  __syncthreads();
  sums.store(to, stride, tile < tiles ? rows : 0);
  if (args.partials) return;
  __syncthreads();
  write_block<T>(args, reinterpret_cast<float*>(shared), stride, first_row, rows);
}

template <class T, class Format>
cudaError_t launch_tiled(const ExqQueue& queue, const ExqMatmul& args) {
  const Grid grid{dim3(ceil_div(args.rows, args.block_rows), args.blocks, args.splits), 32 * args.warps,
                  args.shared_bytes};
  const cudaError_t error = with_constant<32, 64>(args.block_rows, [&](auto rows) {
    return launch<matmul_tiled<T, Format, decltype(rows)::value>, kAllShared>(queue, grid, args);
  });
  return error ? error : finish_partials(queue, args);
}

}  // namespace
}  // namespace exq
