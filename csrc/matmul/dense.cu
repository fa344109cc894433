// The matmul for a 16-bit weight in a graph, for the linears that a checkpoint left unquantized.
//
// A block takes 32 outputs of 32 rows, and its warps interleave over the columns. As in record.cuh, weights are the
// A operand and a lane holds 8 adjacent columns. The kernel that adds up splits applies the epilogue.
#include "matmul/epilogue.cuh"

namespace exq {
namespace {

constexpr int kWarps = 8;
constexpr int kRowTiles = 4;
constexpr int kRows = 8 * kRowTiles;

template <class T>
__global__ void __launch_bounds__(32 * kWarps) matmul_dense(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const Tile tile(args.weights, blockIdx.y, args.gated);
  const ExqWeight& part = args.weights.parts[tile.part];
  const int q = lane_index() / 4, t = lane_index() % 4, first_row = blockIdx.x * kRows;
  const int rows = min(kRows, int(args.rows) - first_row);
  const T *weights[4], *x[kRowTiles];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t output = min(int(tile.index) * kTile + 4 * q + i, part.outputs - 1);
    weights[i] = static_cast<const T*>(part.records) + output * args.inputs;
    x[i] = static_cast<const T*>(args.x) + (first_row + min(8 * i + q, rows - 1)) * args.x_stride;
  }
  wait_for_previous_kernel();

  float sums[kRowTiles][2][4] = {};
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = warp_index() * kAtOnce * kChunk; first < args.inputs; first += kWarps * kAtOnce * kChunk) {
    auto read = [&](const T* row, int chunk) {
      const int column = first + chunk * kChunk + 8 * t;
      return column < args.inputs ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    };
    uint4 held[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) held[i % kAtOnce][i / kAtOnce] = read(weights[i / kAtOnce], i % kAtOnce);
#pragma unroll
    for (int i = 0; i < kRowTiles * kAtOnce; ++i) {
      const int row_tile = i / kAtOnce, chunk = i % kAtOnce;
      if (8 * row_tile >= rows) break;
      const uint4 b = read(x[row_tile], chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 even = held[chunk][2 * half], odd = held[chunk][2 * half + 1];
        T::mma(sums[row_tile][half], {even.x, odd.x, even.y, odd.y}, b.x, b.y);
        T::mma(sums[row_tile][half], {even.z, odd.z, even.w, odd.w}, b.z, b.w);
      }
    }
  }

  __shared__ Vector<float, 4> of_warp[kWarps][kRows][kTile / 4];
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const auto& halves = sums[i / 2];
    const int odd = i % 2;
    of_warp[warp_index()][8 * (i / 2) + 2 * t + odd][q] = {halves[0][odd], halves[0][2 + odd], halves[1][odd],
                                                           halves[1][2 + odd]};
  }
  __syncthreads();
  const int row = threadIdx.x / 8, quad = threadIdx.x % 8;
  if (row >= rows) return;
  vector_at<4>(args.partials + (int64_t(first_row + row) * args.weights.tiles + blockIdx.y) * kTile + 4 * quad) =
      add_partials<4>(of_warp[0][row][quad].at, kWarps, kRows * kTile);
}

}  // namespace
}  // namespace exq

int exq_matmul_dense(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(args->rows, kRows), args->weights.tiles), 32 * kWarps};
  const cudaError_t error =
      with_dtype(args->dtype, [&](auto dtype) { return launch<matmul_dense<decltype(dtype)>>(*queue, grid, *args); });
  return error ? error : finish_partials(*queue, *args);
}
