// LoRA's term on PEFT's own tensors, in fp32. `shrink` multiplies by A. The narrow matmul multiplies by B itself,
// and `expand` does so for the tiled one.
#include "lora.cuh"

namespace exq {
namespace {

constexpr int kShrinkWarps = 16;
constexpr int kExpandWarps = 4;

__device__ Vector<float, 8> read_eight(const char* row, int column, int dtype) {
  if (dtype == EXQ_F32) return vector_at<8>(reinterpret_cast<const float*>(row) + column);
  const Run pairs = vector_at<4>(reinterpret_cast<const uint32_t*>(row) + column / 2);
  Vector<float, 8> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = dtype == EXQ_F16 ? F16::widen(pairs.at[i]) : BF16::widen(pairs.at[i]);
    out.at[2 * i] = pair.x, out.at[2 * i + 1] = pair.y;
  }
  return out;
}

// A block takes `Size` ranks of a slice and `Size` rows. An RMSNorm's factor is applied to the finished sums.
template <class T, int Size>
__global__ void __launch_bounds__(32 * kShrinkWarps) shrink(const __grid_constant__ ExqShrink args) {
  let_next_kernel_start();
  const int at = blockIdx.y * Size / kSliceRanks, first_rank = blockIdx.y * Size % kSliceRanks;
  const int64_t first_row = int64_t(blockIdx.x) * Size;
  const ExqSlice slice = args.slices[at];
  const int row_bytes = args.inputs * element_bytes(slice.dtype);
  const int ranks = min(Size, slice.ranks - first_rank);
  const bool used = ranks > 0 && (slice.rows >> first_row % 64 & (1 << Size) - 1);
  const bool multiplies = used && slice.a;
  const char* a = static_cast<const char*>(slice.a) + first_rank * row_bytes;
  const T* norm = static_cast<const T*>(args.norm);
  if (multiplies) {
    for (int offset = 128 * threadIdx.x; offset < ranks * row_bytes; offset += 128 * blockDim.x) prefetch_to_l2(a + offset);
    if (norm && 64 * threadIdx.x < args.inputs) prefetch_to_l2(norm + 64 * threadIdx.x);
  }
  wait_for_previous_kernel();
  if (!used) return;

  float sums[Size][Size + 1] = {};  // a row's last is its sum of squares
  constexpr int kInFlight = Size == 1 ? 4 : 1;
#pragma unroll kInFlight
  for (int column = 8 * threadIdx.x; multiplies && column < args.inputs; column += 8 * blockDim.x) {
    Vector<float, 8> weights[Size];
#pragma unroll
    for (int j = 0; j < Size; ++j) weights[j] = read_eight(a + min(j, ranks - 1) * row_bytes, column, slice.dtype);
    const Vector<T, 8> gains = norm ? vector_at<8>(norm + column) : Vector<T, 8>{};
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const int64_t row = first_row + i < args.rows ? first_row + i : first_row;
      const Vector<T, 8> x = vector_at<8>(static_cast<const T*>(args.x) + row * args.x_stride + column);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float value = to_float(x.at[k]), gained = norm ? value * to_float(gains.at[k]) : value;
        sums[i][Size] += value * value;
#pragma unroll
        for (int j = 0; j < Size; ++j) sums[i][j] += gained * weights[j].at[k];
      }
    }
  }

  __shared__ float of_warp[Size][Size + 1][kShrinkWarps];
#pragma unroll
  for (int i = 0; i < Size * (Size + 1); ++i) {
    const float sum = warp_reduce(sums[i / (Size + 1)][i % (Size + 1)], Add());
    if (lane_index() == 0) of_warp[i / (Size + 1)][i % (Size + 1)][warp_index()] = sum;
  }
  __syncthreads();
  const int i = threadIdx.x / Size, j = threadIdx.x % Size;
  if (i >= Size || first_row + i >= args.rows) return;
  float sum = 0, squares = 0;
#pragma unroll
  for (int warp = 0; warp < kShrinkWarps; ++warp) sum += of_warp[i][j][warp], squares += of_warp[i][Size][warp];
  if (norm) sum *= rsqrtf(squares / args.inputs + args.norm_eps);
  args.low_rank[((first_row + i) * args.slice_count + at) * kSliceRanks + first_rank + j] = slice.scale * (slice.a ? sum : 1);
}

__global__ void __launch_bounds__(32 * kExpandWarps) expand(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const int64_t first_row = int64_t(blockIdx.x) * kExpandedRows;
  const int rows = args.rows - first_row < kExpandedRows ? args.rows - first_row : kExpandedRows;
  const Expansion expansion(args, Tile(args.weights, blockIdx.y, args.gated), warp_index(), kExpandWarps);
  expansion.prefetch();
  __shared__ float of_warp[kExpandWarps][kExpandedRows][kTile];
  for (int row = 0; row < rows; ++row) of_warp[warp_index()][row][lane_index()] = 0;
  wait_for_previous_kernel();
  expansion.add_to(of_warp[warp_index()][0], first_row, rows);
  __syncthreads();
  for (int row = warp_index(); row < rows; row += kExpandWarps) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kExpandWarps; ++warp) sum += of_warp[warp][row][lane_index()];
    args.partials[(((args.splits * args.rows + first_row + row) * gridDim.y) + blockIdx.y) * kTile + lane_index()] = sum;
  }
}

}  // namespace
}  // namespace exq

int exq_lora_shrink(const ExqQueue* queue, const ExqShrink* args) {
  using namespace exq;
  const int size = args->rows == 1 ? 1 : kSliceRanks;
  const Grid grid{dim3(ceil_div(args->rows, size), args->slice_count * kSliceRanks / size), 32 * kShrinkWarps};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_constant<1, kSliceRanks>(size, [&](auto constant) {
      return launch<shrink<T, decltype(constant)::value>>(*queue, grid, *args);
    });
  });
}

int exq_lora_expand(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return launch<expand>(*queue, {dim3(ceil_div(args->rows, kExpandedRows), tile_count(args->weights)), 32 * kExpandWarps}, *args);
}
