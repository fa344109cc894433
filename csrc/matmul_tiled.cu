// The matmul for more than 8 rows. Each warp owns a tile, and a block's warps share a stage of activations.
// Where that gives too few blocks, they also split the stages, and a second kernel adds up their sums.
#include "epilogue.cuh"

namespace exq {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kRowVectors = kStage / 8;

// Odd rows swap neighbouring chunks, so that the two rows read together lie in different banks.
__device__ int swizzled(int row, int vector) { return row * kRowVectors + (vector ^ (row % 2 * 4)); }

template <class T, int Rows>
__device__ void copy_activations(const ExqMatmul& args, uint4* to, int64_t first_row, int rows, int stage) {
  const T* x = static_cast<const T*>(args.x) + first_row * args.x_stride;
  const int vector = threadIdx.x % kRowVectors, column = stage * kStage + 8 * vector;
#pragma unroll 1
  for (int row = threadIdx.x / kRowVectors; row < Rows; row += blockDim.x / kRowVectors) {
    const bool present = row < rows && column < args.inputs;
    copy_async(to + swizzled(row, vector), present ? x + row * args.x_stride + column : x, present);
  }
}

// Not inlined, to build it once for all formats.
template <class T>
__device__ __noinline__ void write_block(const ExqMatmul& args, const float* sums, int stride, int64_t first_row, int rows) {
  const int per_unit = tiles_per_unit(args), block_units = args.warps / per_unit, quads = 8 * block_units;
  const int unit = threadIdx.x % quads / 8, quad = threadIdx.x % 8;
  if ((blockIdx.y * block_units + unit) * per_unit >= tile_count(args.weights)) return;
  for (int row = threadIdx.x / quads; row < rows; row += blockDim.x / quads) {
    write_outputs<T>(args, blockIdx.y * block_units + unit, first_row + row, quad, [&](int half) {
      return vector_at<4>(sums + row * stride + (unit * per_unit + half) * kTile + 4 * quad);
    });
  }
}

template <class T, int Bits, int Span, int Rows>
__global__ void __launch_bounds__(32 * kMaxWarps, Rows <= 32 ? 2 : 1) matmul_tiled(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const RecordReader<T, Bits> reader(args.weights, Span);
  const int64_t first_row = int64_t(blockIdx.x) * Rows;
  const int rows = args.rows - first_row < Rows ? args.rows - first_row : Rows;
  const int warp = uniform_warp_index();
  const int tiles = tile_count(args.weights), tile = blockIdx.y * args.warps + warp;
  const int first_stage = args.weights.stages * blockIdx.z / gridDim.z;
  const int stages = args.weights.stages * (blockIdx.z + 1) / gridDim.z - first_stage;
  const char* records = reader.find(Tile(args.weights, tile, args.gated), first_stage);

  // A slot holds a stage of activations, then each warp's record.
  constexpr int kActivationBytes = Rows * kStage * sizeof(T);
  char* const shared = dynamic_shared();
  const int slot_bytes = kActivationBytes + args.warps * reader.bytes();
  auto activations_in = [&](int slot) { return reinterpret_cast<uint4*>(shared + slot * slot_bytes); };
  auto record_in = [&](int slot) { return shared + slot * slot_bytes + kActivationBytes + warp * reader.bytes(); };
  auto fetch_record = [&](int stage, int slot) {
    if (stage < stages && tile < tiles) copy_record(record_in(slot), records + stage * reader.bytes(), reader.bytes());
  };
  auto fetch_activations = [&](int stage, int slot) {
    if (stage < stages) copy_activations<T, Rows>(args, activations_in(slot), first_row, rows, first_stage + stage);
    commit_copies();
  };

  const int ahead = args.depth - 1;
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_record(stage, stage);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_activations(stage, stage);

  const int quad = lane_index() / 4, lane_in_quad = lane_index() % 4;
  Sums<Rows / 8> sums;
#pragma unroll 1
  for (int stage = 0, slot = 0, free_slot = ahead; stage < stages; ++stage) {
    wait_for_copies(ahead - 1);
    __syncthreads();
    fetch_record(stage + ahead, free_slot);
    fetch_activations(stage + ahead, free_slot);
    if (tile < tiles) {
      const uint4* x = activations_in(slot);
      multiply_record<Span>(reader, record_in(slot), sums, [&](int chunk, int row_tile) {
        return x[8 * row_tile * kRowVectors + swizzled(quad, 4 * chunk + lane_in_quad)];
      });
    }
    free_slot = slot;
    slot = slot == ahead ? 0 : slot + 1;
  }

  // Sums go to the other splits, or through shared memory, where the halves of a gate meet.
  const bool split = gridDim.z > 1;
  const int stride = split ? tiles * kTile : args.warps * kTile + 4;
  float* to = split ? args.partials + (blockIdx.z * args.rows + first_row) * stride + tile * kTile
                    : reinterpret_cast<float*>(shared) + warp * kTile;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Rows / 4; ++i) {
    const int row = 8 * (i / 2) + 2 * lane_in_quad + i % 2;
    if (row < rows && tile < tiles) vector_at<4>(to + row * stride + 4 * quad) = sums.of_row(i / 2, i % 2, reader.kUnit);
  }
  if (split) return;
  __syncthreads();
  write_block<T>(args, reinterpret_cast<float*>(shared), stride, first_row, rows);
}

constexpr int kAddThreads = 128;

template <class T>
__global__ void __launch_bounds__(kAddThreads) add_splits(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int tiles = tile_count(args.weights), per_unit = tiles_per_unit(args);
  const int unit = (blockIdx.y * kAddThreads + threadIdx.x) / 8, quad = threadIdx.x % 8;
  if (unit * per_unit >= tiles) return;
  const int64_t row = blockIdx.x;
  write_outputs<T>(args, unit, row, quad, [&](int half) {
    const float* first = args.partials + (row * tiles + unit * per_unit + half) * kTile + 4 * quad;
    return add_partials(first, args.splits, args.rows * tiles * kTile);
  });
}

}  // namespace
}  // namespace exq

int exq_matmul_tiled(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(args->rows, args->block_rows), args->blocks, args->splits), 32 * args->warps, args->shared_bytes};
  const cudaError_t error = with_format(*args, [&](auto dtype, auto bits, auto span) {
    using T = decltype(dtype);
    constexpr int kBits = decltype(bits)::value, kSpan = decltype(span)::value;
    return with_constant<16, 32, 64>(args->block_rows, [&](auto rows) {
      return launch<matmul_tiled<T, kBits, kSpan, decltype(rows)::value>>(*queue, grid, *args);
    });
  });
  if (error || args->splits == 1) return error;

  const int units = tile_count(args->weights) / tiles_per_unit(*args);
  const Grid add_grid{dim3(args->rows, ceil_div(8 * units, kAddThreads)), kAddThreads};
  const ExqQueue overlapping{queue->stream, queue->graph, true};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<add_splits<decltype(dtype)>>(overlapping, add_grid, *args); });
}
