// Multiplies each head's plain query by the expansion's key rows, so that it can score latents directly.
//
// A block takes one head, one stage of the columns, and some rows. Before it waits for the previous kernel, each warp
// decodes a tile into shared memory, and takes 16 columns of all tiles from there. The first blocks do rows.cuh's work
// instead, to save a launch.
#include "latent/expansion.cuh"
#include "latent/rows.cuh"

namespace exq::latent {
namespace {

constexpr int kFewBlocks = 128;  // With more, a few blocks would take too long to prefetch for all.
constexpr int kWarps = 8, kThreads = 32 * kWarps, kMostTiles = EXQ_MAX_PLAIN / kTile;

template <class T>
using WeightRow = Vector<T, kStage + 8>;  // It is padded against bank conflicts.

__host__ __device__ constexpr int row_warps(int shared_percent) { return shared_percent == kAllShared ? 2 : kWarps; }

// After a narrow matmul, few blocks start early. The first ones bring all heads' key rows into L2 for the others.
__device__ inline void prefetch_keys(const ExqFold& args, int block) {
  constexpr int kBlocks = 4;
  const ExqWeights& weights = args.expansion.weights;
  if (block >= kBlocks || args.expansion.is_scratch) return;
#pragma unroll 1
  for (int head = block; head < args.heads.count; head += kBlocks) {
    const char* const first = Tile(weights, head * (args.heads.plain + args.heads.value) / kTile, false).codes(weights);
#pragma unroll 1
    for (int at = 128 * threadIdx.x; at < args.heads.plain / kTile * weights.tile_bytes; at += 128 * kThreads)
      prefetch_to_l2(first + at);
  }
}

template <class T, class Values, int SharedPercent>
__global__ void __launch_bounds__(kThreads, 2) fold(const __grid_constant__ ExqFold args) {
  let_next_kernel_start();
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

  if (SharedPercent != kAllShared && args.heads.count * stages <= kFewBlocks) prefetch_keys(args, block);

  // The weights' rows are interleaved, so that a lane can load 8 adjacent values of a query.
  auto* const staged = reinterpret_cast<WeightRow<T>*>(dynamic_shared());
  if (expansion.is_scratch) wait_for_previous_kernel();
  if (warp < tiles) {
    const Stage<T, Values> decoded(expansion, head * (heads.plain + heads.value) / kTile + warp, stage);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      T* const to = staged[kTile * warp + interleaved(4 * q + i % 4)].at + i / 4 * kChunk + 8 * t;
      vector_at<4>(reinterpret_cast<uint32_t*>(to)) = decoded.at(i / 4, i % 4);
    }
  }
  __syncthreads();
  uint32_t weights[2 * kMostTiles][4];  // Those of tiles that do not exist meet queries of zero.
#pragma unroll
  for (int i = 0; i < 2 * kMostTiles; ++i)
    load_matrices<true>(weights[i], staged[16 * min(i, 2 * tiles - 1) + lane % 16].at + 16 * warp + lane / 16 * 8);
  int places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = stage * kStage + 16 * warp + 8 * (i / 2) + 2 * t + i % 2;
    const int input = expansion.order ? expansion.order[column] : column < heads.latent ? column : -1;
    places[i] = input < 0 ? -1 : interleaved(input);
  }
  wait_for_previous_kernel();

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
      const uint4 low = halves[i / 2][0], high = halves[i / 2][1];
      const uint32_t left[4] = {i % 2 ? low.z : low.x, i % 2 ? high.z : high.x, i % 2 ? low.w : low.y,
                                i % 2 ? high.w : high.y};
      T::mma(sums[0], left, weights[i][0], weights[i][1]);
      T::mma(sums[1], left, weights[i][2], weights[i][3]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + 8 * half;
      T* const to = static_cast<T*>(args.folded) + (int64_t(own) * heads.count + head) * (heads.latent + heads.rotary);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const uint32_t pair = T::narrow(sums[n][2 * half], sums[n][2 * half + 1]);
        const bool is_first = own < end_row && places[2 * n] >= 0, is_second = own < end_row && places[2 * n + 1] >= 0;
        if (is_first && !expansion.order) *reinterpret_cast<uint32_t*>(to + places[2 * n]) = pair;
        if (is_first && expansion.order) to[places[2 * n]].bits = pair;
        if (is_second && expansion.order) to[places[2 * n + 1]].bits = pair >> 16;
      }
    }
  }
}

}  // namespace
}  // namespace exq::latent

int exq_latent_fold(const ExqQueue* queue, const ExqFold* args) {
  using namespace exq;
  using namespace exq::latent;
  const ExqLatentHeads& heads = args->heads;
  const int row_blocks = args->folded ? ceil_div(args->rows, args->block_rows) : 0;
  const int blocks = args->expansion.weights.stages * heads.count * row_blocks;
  return with_values(heads.dtype, args->expansion, [&](auto type, auto decoding) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(type);
      constexpr int kPercent = decltype(percent)::value;
      const Grid grid{dim3(ceil_div(args->rows * row_warps(kPercent), kWarps) + blocks), kThreads,
                      blocks ? heads.plain * int(sizeof(WeightRow<T>)) : 0};
      return launch<fold<T, typename decltype(decoding)::Type, kPercent>, kPercent>(*queue, grid, *args);
    });
  });
}
