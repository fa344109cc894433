// Multiplies each head's plain query by the expansion's key rows, so that it can score latents directly.
//
// A block takes one head, one stage of the columns, and some rows. It decodes those weights into shared memory while
// the previous kernel runs, and each warp then takes 16 columns. The first blocks do rows.cuh's work instead, to
// save a launch.
#include "latent/expansion.cuh"
#include "latent/rows.cuh"

namespace exq::latent {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

template <class T>
using WeightRow = Vector<T, kStage + 8>;  // It is padded against bank conflicts.

__host__ __device__ constexpr int row_warps(int shared_percent) { return shared_percent == kAllShared ? 2 : kWarps; }

template <class T, class Values, int SharedPercent>
__global__ void __launch_bounds__(kThreads, 2) fold(const __grid_constant__ ExqFold args) {
  let_next_kernel_start();
  MARK(0)
  constexpr int kRowWarps = row_warps(SharedPercent), kBlockRows = kWarps / kRowWarps;
  const int block = blockIdx.x - (args.rows + kBlockRows - 1) / kBlockRows;
  if (block < 0) {
    const int row = blockIdx.x * kBlockRows + warp_index() / kRowWarps;
    if (row < args.rows) store_and_rotate<T, kRowWarps>(args, row);
    return;
  }
  const ExqLatentHeads& heads = args.heads;
  const ExqExpansion& expansion = args.expansion;
  const int stages = expansion.weights.stages;
  const int stage = block % stages, head = block / stages % heads.count;
  const int first_row = block / stages / heads.count * args.block_rows;
  const int end_row = min(args.rows, first_row + args.block_rows);
  const int warp = uniform_warp_index(), lane = lane_index(), q = lane / 4, t = lane % 4, tiles = heads.plain / kTile;

  // The weights' rows are interleaved, so that a lane can load 8 adjacent values of a query.
  auto* const weights = reinterpret_cast<WeightRow<T>*>(dynamic_shared());
  if (expansion.is_scratch) wait_for_previous_kernel();
  if (warp < tiles) {
    decode<T, Values>(expansion, head * (heads.plain + heads.value) / kTile + warp, stage,
                      [&](int chunk, int i, Run pairs) {
                        T* const to = weights[kTile * warp + interleaved(4 * q + i)].at + kChunk * chunk + 8 * t;
                        vector_at<4>(reinterpret_cast<uint32_t*>(to)) = pairs;
                      });
  }
  int inputs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = stage * kStage + 16 * warp + 8 * (i / 2) + 2 * t + i % 2;
    inputs[i] = expansion.order ? expansion.order[column] : column < heads.latent ? column : -1;
  }
  __syncthreads();
  MARK(1)
  wait_for_previous_kernel();
  MARK(2)

  constexpr int kMostTiles = EXQ_MAX_PLAIN / kTile;
  const T* const queries = static_cast<const T*>(args.queries) + head * (heads.plain + heads.rotary) + 8 * t;
#pragma unroll 1
  for (int row = first_row + q; row - q < end_row; row += 16) {
    uint4 halves[kMostTiles][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostTiles; ++i) {
      if (const int own = row + i % 2 * 8; i / 2 < tiles && own < end_row)
        halves[i / 2][i % 2] = *reinterpret_cast<const uint4*>(queries + own * args.queries_stride + i / 2 * kTile);
    }
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostTiles; ++i) {
      if (i / 2 >= tiles) break;
      const uint4 low = halves[i / 2][0], high = halves[i / 2][1];
      const uint32_t left[4] = {i % 2 ? low.z : low.x, i % 2 ? high.z : high.x, i % 2 ? low.w : low.y,
                                i % 2 ? high.w : high.y};
      uint32_t right[4];
      load_matrices<true>(right, weights[16 * i + lane % 16].at + 16 * warp + lane / 16 * 8);
      T::mma(sums[0], left, right[0], right[1]);
      T::mma(sums[1], left, right[2], right[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = row + i / 2 * 8, first = inputs[i % 2 * 2], second = inputs[i % 2 * 2 + 1];
      if (own >= end_row) break;
      T* const to = static_cast<T*>(args.folded) + (int64_t(own) * heads.count + head) * (heads.latent + heads.rotary);
      const uint32_t pair = T::narrow(sums[i % 2][i / 2 * 2], sums[i % 2][i / 2 * 2 + 1]);
      if (!expansion.order) {
        if (first >= 0) *reinterpret_cast<uint32_t*>(to + interleaved(first)) = pair;
        continue;
      }
      if (first >= 0) to[interleaved(first)].bits = pair;
      if (second >= 0) to[interleaved(second)].bits = pair >> 16;
    }
  }
  MARK(5)
}

}  // namespace
}  // namespace exq::latent

int exq_latent_fold(const ExqQueue* queue, const ExqFold* args) {
  using namespace exq;
  using namespace exq::latent;
  const ExqLatentHeads& heads = args->heads;
  const bool folds = args->folded;
  const int blocks = folds ? args->expansion.weights.stages * heads.count * ceil_div(args->rows, args->block_rows) : 0;
  return with_values(heads.dtype, args->expansion, [&](auto type, auto decoding) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(type);
      constexpr int kPercent = decltype(percent)::value;
      const Grid grid{dim3(ceil_div(args->rows * row_warps(kPercent), kWarps) + blocks), kThreads,
                      int(folds * heads.plain * sizeof(WeightRow<T>))};
      return launch<fold<T, typename decltype(decoding)::Type, kPercent>, kPercent>(*queue, grid, *args);
    });
  });
}
