// Copies a layer's LoRA factors into packed matrices in the step's dtype. A block takes a square of one factor through
// shared memory, so that it both reads and writes adjacent values. Its rows run through the experts of each rank.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "training/exq_training.h"

namespace exq {
namespace {

constexpr int kThreads = 256, kRows = 16, kColumns = 256;

__host__ __device__ unsigned squares(const ExqFactor& factor) {
  return ceil_div(factor.experts * factor.ranks, kRows) * ceil_div(factor.columns, kColumns);
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack(const __grid_constant__ ExqFactors args) {
  __shared__ float square[kRows][kColumns + 2];
  let_next_kernel_start();
  wait_for_previous_kernel();
  unsigned number = blockIdx.x, index = 0;
  while (number >= squares(args.factors[index])) number -= squares(args.factors[index++]);
  const ExqFactor& factor = args.factors[index];
  const unsigned experts = factor.experts, rows = experts * factor.ranks, high = ceil_div(rows, kRows);
  const unsigned first_row = number % high * kRows, first_column = number / high * kColumns;
  const bool by_column = factor.column_stride == 1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const unsigned down = by_column ? i : threadIdx.x % kRows,
                   across = by_column ? threadIdx.x : threadIdx.x / kRows + kRows * i;
    const unsigned row = min(first_row + down, rows - 1), column = min(first_column + across, factor.columns - 1u);
    const unsigned at =
        row % experts * factor.expert_stride + row / experts * factor.rank_stride + column * factor.column_stride;
    square[down][across] = read_float<T>(factor.weight, factor.dtype, at);
  }
  __syncthreads();
  if (first_column + threadIdx.x >= factor.columns) return;
  T* const to = static_cast<T*>(args.packed) + factor.packed_offset + first_column + threadIdx.x;
  unsigned expert = first_row % experts, rank = first_row / experts;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (rank < factor.ranks)
      to[(expert * factor.packed_ranks + rank) * factor.packed_stride] =
          from_float<T>(factor.scale * square[i][threadIdx.x]);
    if (++expert == experts) expert = 0, ++rank;
  }
}

}  // namespace
}  // namespace exq

int exq_pack_factors(const ExqQueue* queue, const ExqFactors* args) {
  using namespace exq;
  unsigned blocks = 0;
  for (int i = 0; i < args->count; ++i) blocks += squares(args->factors[i]);
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<pack<decltype(dtype)>>(*queue, {dim3(blocks), kThreads}, *args); });
}
