// LoRA's term as kernels of its own: `shrink` multiplies by A before a matmul, and `expand` by B after one of more than
// 16 rows.
#include "matmul/epilogue.cuh"
#include "lora/lora.cuh"

namespace exq {
namespace {

constexpr int kShrinkWarps = 16;
constexpr int kShrinkRows = 4;
constexpr int kManyBlocks = 65;  // with fewer, a block takes a single rank

// Takes the lowest row out of `rows`, and returns it; or a row past any last one.
__device__ int take_row(uint32_t& rows) {
  const int row = rows ? __ffs(rows) - 1 : kMixRows;
  return rows &= rows - 1, row;
}

// `Ranks` ranks of a slice, for the first four of `left`. An RMSNorm's factor is applied to the finished sums.
template <class T, int Ranks>
__device__ __forceinline__ void shrink_rows(const ExqShrink& args, const Slice& slice, int at, int first_rank,
                                            int64_t first_row, uint32_t left) {
  const int ranks = min(Ranks, slice.ranks - first_rank);
  const T* norm = static_cast<const T*>(args.norm);
  int rows[kShrinkRows];
#pragma unroll
  for (int& row : rows) row = take_row(left);

  // The first columns of A go straight to registers, and any others to L2.
  constexpr int kRounds = Ranks == 1 ? 2 : 1;
#pragma unroll 1
  for (int column = 8 * (threadIdx.x + kRounds * blockDim.x); slice.a && column < args.inputs;
       column += 8 * blockDim.x) {
    for (int j = 0; j < ranks; ++j)
      prefetch_to_l2(row_of_a(slice, first_rank + j, args.inputs) + column * element_bytes(slice.dtype));
  }

  float sums[kShrinkRows][Ranks + 1] = {};  // a row's last is its sum of squares
#pragma unroll 1
  for (int first = 8 * threadIdx.x; slice.a && first < args.inputs; first += kRounds * 8 * blockDim.x) {
    Loaded<8> a[kRounds][Ranks];
    Vector<T, 8> gains[kRounds] = {}, x[kRounds][kShrinkRows] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int column = first + round * 8 * blockDim.x;
      if (column >= args.inputs) continue;
#pragma unroll
      for (int j = 0; j < Ranks; ++j) a[round][j] = read_a(slice, first_rank + min(j, ranks - 1), args.inputs, column);
      if (norm) gains[round] = vector_at<8>(norm + column);
    }
    wait_for_previous_kernel();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int column = first + round * 8 * blockDim.x;
#pragma unroll
      for (int i = 0; i < kShrinkRows; ++i) {
        if (rows[i] < kMixRows && column < args.inputs)
          x[round][i] = vector_at<8>(static_cast<const T*>(args.x) + (first_row + rows[i]) * args.x_stride + column);
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Vector<float, 8> weights[Ranks];
#pragma unroll
      for (int j = 0; j < Ranks; ++j) {
        weights[j] = a[round][j].widen(slice.dtype);
#pragma unroll
        for (int k = 0; k < 8; ++k) weights[j].at[k] *= norm ? to_float(gains[round].at[k]) + args.norm_offset : 1;
      }
#pragma unroll
      for (int i = 0; i < kShrinkRows; ++i) {
        if (rows[i] >= kMixRows) continue;
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const float value = to_float(x[round][i].at[k]);
          sums[i][Ranks] += value * value;
#pragma unroll
          for (int j = 0; j < Ranks; ++j) sums[i][j] += weights[j].at[k] * value;
        }
      }
    }
  }

  wait_for_previous_kernel();
  __shared__ float of_warp[kShrinkRows][Ranks + 1][kShrinkWarps];
#pragma unroll
  for (int n = 0; n < kShrinkRows * (Ranks + 1); ++n) {
    if (rows[n / (Ranks + 1)] >= kMixRows) break;
    const float sum = warp_reduce(sums[n / (Ranks + 1)][n % (Ranks + 1)], Add());
    if (lane_index() == 0) of_warp[n / (Ranks + 1)][n % (Ranks + 1)][warp_index()] = sum;
  }
  __syncthreads();
  const int i = threadIdx.x / Ranks, j = threadIdx.x % Ranks;
  const int row = i == 0 ? rows[0] : i == 1 ? rows[1] : i == 2 ? rows[2] : rows[3];
  if (i >= kShrinkRows || row >= kMixRows) return;
  float sum = 0, squares = 0;
#pragma unroll 8
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += of_warp[i][j][warp], squares += of_warp[i][Ranks][warp];
  if (norm) sum *= rsqrtf(squares / args.inputs + args.norm_eps);
  *pieces_of(args.low_rank, first_row + row, at, first_rank + j) =
      tagged(args.low_rank, slice.scale * (slice.a ? sum : 1));
}

// A block takes `Ranks` ranks of a slice, and its share of a row block's rows, four at a time.
template <class T, int Ranks, int SharedPercent>
__global__ void __launch_bounds__(32 * kShrinkWarps) shrink(const __grid_constant__ ExqShrink args) {
  let_next_kernel_start();
  const int row_block = blockIdx.x / args.row_splits, split = blockIdx.x % args.row_splits;
  const int at = blockIdx.y * Ranks / kSliceRanks, first_rank = blockIdx.y * Ranks % kSliceRanks;
  const int64_t first_row = int64_t(row_block) * kMixRows;
  const Slice slice = slice_at(args.low_rank, args.inputs, at, row_block);
  uint32_t left = first_rank < slice.ranks ? slice.rows : 0;
  if (args.rows - first_row < kMixRows) left &= (1 << args.rows - first_row) - 1;
#pragma unroll 1
  for (int turn = 0; left; ++turn) {
    if (turn % args.row_splits == split) {
      if (turn > split) __syncthreads();
      shrink_rows<T, Ranks>(args, slice, at, first_rank, first_row, left);
    }
    for (int i = 0; i < kShrinkRows; ++i) take_row(left);
  }
  // Idle blocks make room at once, but the kernel must not end before the previous one.
  if (blockIdx.x + blockIdx.y == 0) wait_for_previous_kernel();
}

constexpr int kExpandRows = kMixRows;
constexpr int kExpandThreads = 8 * kExpandRows;
constexpr int kStagedSlices = 32;

// Takes the place of `add_splits`. A block has one unit, and a thread four outputs of a row.
template <class T>
__global__ void __launch_bounds__(kExpandThreads) expand(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const ExqLowRank& low_rank = args.low_rank;
  const int unit = blockIdx.y, per_unit = tiles_per_unit(args), quad = threadIdx.x % 8;
  const int64_t row = int64_t(blockIdx.x) * kExpandRows + threadIdx.x / 8;
  const Tile tile(args.weights, unit * per_unit, args.gated);
  const int output = min(int(tile.index) * kTile + lane_index(), args.weights.parts[tile.part].outputs - 1);

  // The slices of the unit's parts follow one another. [output % 4][quad] keeps reads free of bank conflicts.
  const int own_slices = slices_in_use(low_rank, tile.part, blockIdx.x);
  const int slices = own_slices + (args.gated ? slices_in_use(low_rank, 1, blockIdx.x) : 0);
  auto place_of = [&](int i) {
    return i < own_slices ? low_rank.parts[tile.part].first_slice + i : low_rank.parts[1].first_slice + i - own_slices;
  };
  __shared__ Slice staged[kStagedSlices];
  __shared__ Vector<float, kSliceRanks> b[kStagedSlices][4][8], values[kStagedSlices][kExpandRows];
  Vector<float, 4> sums[2] = {};
  const Outputs<T, 4, true> outputs(args, tile, row, 4 * quad);
  Vector<T, 4> residual = {};
  for (int first = 0; first == 0 || first < slices; first += kStagedSlices) {
    const int count = min(kStagedSlices, slices - first);
    __syncthreads();
    if (threadIdx.x < count)
      staged[threadIdx.x] = slice_at(low_rank, args.inputs, place_of(first + threadIdx.x), blockIdx.x);
    __syncthreads();
    constexpr int kWarps = kExpandThreads / 32, kEach = kStagedSlices / kWarps;
    Loaded<kSliceRanks> loaded[kEach];
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      if (warp_index() * kEach + n < count) loaded[n] = read_b(staged[warp_index() * kEach + n], output);
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = warp_index() * kEach + n;
      if (i < count) b[i][lane_index() % 4][lane_index() / 4] = loaded[n].widen(staged[i].dtype);
    }

    wait_for_previous_kernel();
    auto applies = [&](int i) { return i < count && row < args.rows && applies_to(staged[i].rows, row); };
    Vector<uint64_t, kSliceRanks> words[kStagedSlices / 8] = {};
#pragma unroll
    for (int n = 0; n < kStagedSlices / 8; ++n) {
      const int i = quad + 8 * n;
      if (applies(i))
        words[n] =
            vector_at<kSliceRanks>(const_cast<const uint64_t*>(pieces_of(low_rank, row, place_of(first + i), 0)));
    }
    if (first == 0 && row < args.rows) {
      residual = outputs.read_residual(args);
      sums[0] = add_splits_at(args, unit * per_unit, row, 4 * quad);
      if (args.gated) sums[1] = add_splits_at(args, unit * per_unit + 1, row, 4 * quad);
    }
#pragma unroll
    for (int n = 0; n < kStagedSlices / 8; ++n) {
      const int i = quad + 8 * n;
      if (!applies(i)) continue;
#pragma unroll
      for (int j = 0; j < kSliceRanks; ++j)
        values[i][threadIdx.x / 8].at[j] = j < staged[i].ranks ? __uint_as_float(words[n].at[j]) : 0;
    }
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      if (!applies(i)) continue;
      const Vector<float, kSliceRanks> low = values[i][threadIdx.x / 8];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const Vector<float, kSliceRanks> high = b[i][k][quad];
        const float sum =
            low.at[0] * high.at[0] + low.at[1] * high.at[1] + low.at[2] * high.at[2] + low.at[3] * high.at[3];
        if (first + i < own_slices) sums[0].at[k] += sum;
        else sums[1].at[k] += sum;
      }
    }
  }

  outputs.write(args, residual, [&](int half) { return sums[half]; });
}

}  // namespace
}  // namespace exq

int exq_lora_shrink(const ExqQueue* queue, const ExqShrink* args) {
  using namespace exq;
  const int row_blocks = ceil_div(args->rows, kMixRows) * args->row_splits;
  const int ranks = row_blocks * args->low_rank.slice_count < kManyBlocks ? 1 : kSliceRanks;
  const Grid grid{dim3(row_blocks, args->low_rank.slice_count * kSliceRanks / ranks),
                  ranks == 1 && args->inputs <= 4096 ? 256 : 32 * kShrinkWarps};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_constant<1, kSliceRanks>(ranks, [&](auto constant) {
      return with_shared_percent(args->rows, [&](auto percent) {
        constexpr int kRanks = decltype(constant)::value, kPercent = decltype(percent)::value;
        return launch<shrink<T, kRanks, kPercent>, kPercent>(*queue, grid, *args);
      });
    });
  });
}

int exq_lora_expand(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(args->rows, kExpandRows), args->weights.tiles / tiles_per_unit(*args)), kExpandThreads};
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<expand<decltype(dtype)>, kAllShared>(*queue, grid, *args); });
}
