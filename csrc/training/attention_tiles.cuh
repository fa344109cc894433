// What the three kernels of training's attention share. They need sm_90a.
//
// A block holds one tile of tokens in shared memory, and streams the tokens that it meets through a ring. One lane
// fetches, and each of two warpgroups owns 64 of the held tokens. In lane 4q + t of a warp, sum 4i + r belongs to the
// warp's row q + 8 (r / 2), and to column 8i + 2t + r % 2. Blocks are persistent, and take the longest work first.
#pragma once

#include "attention/softmax.cuh"
#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "training/exq_training.h"

namespace exq::packed {

using attention::kLog2e;

constexpr int kTokens = EXQ_TILE_TOKENS;
constexpr int kOwners = 2 * kWarpgroupThreads;

struct Arguments {
  TmaMatrix queries, keys, values, grad;
  ExqPackedAttention attention;
};

// Where a head's tokens start in a matrix.
struct Source {
  const TmaMatrix& matrix;
  int token, column;
};

// `Held` tiles of kTokens tokens, and a ring of tiles of `Rows` tokens. A streamed tile may bring a float for each.
// Both the fetching lane and the owners count the streamed tiles, and name one by that number.
template <int Size, int Rows, int Held>
class Tiles {
  static constexpr int kHeldBytes = 2 * kTokens * Size, kTileBytes = 2 * Rows * Size;
  static constexpr int kFit = ((224 << 10) - Held * kHeldBytes) / kTileBytes, kDepth = kFit < 8 ? kFit : 8;

  struct Shared {
    char held[Held][kHeldBytes], streamed[kDepth][kTileBytes];
    float floats[kDepth][Rows < kTokens ? Rows : 4];
    Barrier filled[kDepth], emptied[kDepth], held_filled, held_emptied;
  };

 public:
  static constexpr int kBytes = sizeof(Shared);

  __device__ Tiles() : shared_(*reinterpret_cast<Shared*>(swizzle_aligned_shared())) {
    if (threadIdx.x < kDepth) shared_.filled[threadIdx.x].reset(1), shared_.emptied[threadIdx.x].reset(kOwners);
    if (threadIdx.x == 0) shared_.held_filled.reset(1), shared_.held_emptied.reset(kOwners);
    __syncthreads();
  }

  __device__ void fetch(unsigned tile, Source source, const float* floats = nullptr) const {
    Barrier& filled = shared_.filled[tile % kDepth];
    shared_.emptied[tile % kDepth].wait(tile / kDepth % 2 ^ 1);
    filled.arrive_and_announce(kTileBytes + (floats ? 4 * Rows : 0));
    copy<Rows>(shared_.streamed[tile % kDepth], source, filled);
    if (floats) copy_bytes(shared_.floats[tile % kDepth], floats, 4 * Rows, filled);
  }

  __device__ void fetch_held(unsigned round, const Source (&sources)[Held]) const {
    shared_.held_emptied.wait(round % 2 ^ 1);
    shared_.held_filled.arrive_and_announce(Held * kHeldBytes);
#pragma unroll
    for (int i = 0; i < Held; ++i) copy<kTokens>(shared_.held[i], sources[i], shared_.held_filled);
  }

  __device__ void enter(unsigned tile) const { shared_.filled[tile % kDepth].wait(tile / kDepth % 2); }
  __device__ void leave(unsigned tile) const { shared_.emptied[tile % kDepth].arrive(); }
  __device__ void enter_held(unsigned round) const { shared_.held_filled.wait(round % 2); }
  __device__ void leave_held() const { shared_.held_emptied.arrive(); }
  __device__ const float* floats(unsigned tile) const { return shared_.floats[tile % kDepth]; }

  // Enters a tile once these values are computed. ptxas moves a wait for products ahead of arithmetic that should
  // overlap them, but not across a barrier's loop.
  template <int Count>
  __device__ __forceinline__ void enter_after(unsigned tile, float (&values)[Count]) const {
#pragma unroll
    for (float& value : values) pin(value);
    enter(tile);
  }

  // Starts the products of the warpgroup's held tokens with each streamed token, as one batch.
  template <class T>
  __device__ __forceinline__ void score(float (&sums)[Rows / 2], int held, int warpgroup, unsigned tile) const {
    const TmaColumns own(shared_.held[held] + warpgroup * 64 * 2 * kTmaColumns), other(shared_.streamed[tile % kDepth]);
    begin_products();
#pragma unroll
    for (int column = 0; column < Size; column += 16) {
      const int within = 2 * (column % kTmaColumns), before = 2 * (column - column % kTmaColumns);
      add_product<T>(sums, own + (before * kTokens + within), other + (before * Rows + within), column == 0);
    }
    commit_products();
  }

  // Starts to add the streamed tokens, each times its weight, as one batch.
  template <class T>
  __device__ __forceinline__ void gather(float (&sums)[Size / 2], uint32_t (&weights)[Rows / 16][4],
                                         unsigned tile) const {
    const TmaRows rows(shared_.streamed[tile % kDepth], 2 * Rows * kTmaColumns);
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i) pin(weights[i / 4][i % 4]);
#pragma unroll
    for (float& sum : sums) pin(sum);
    begin_products();
#pragma unroll
    for (int step = 0; step < Rows / 16; ++step) add_product<T>(sums, weights[step], rows + step * 32 * kTmaColumns);
    commit_products();
  }

 private:
  template <int Count>
  static __device__ void copy(char* to, Source source, Barrier& filled) {
#pragma unroll
    for (int column = 0; column < Size; column += kTmaColumns)
      copy_tma_tile(to + 2 * Count * column, source.matrix, source.token, source.column + column, filled);
  }

  Shared& shared_;
};

// Waits for all batches but the last `Pending`, one of which must have written these sums.
template <int Pending, int Count>
__device__ __forceinline__ void finish(float (&sums)[Count]) {
  wait_for_products<Pending>();
#pragma unroll
  for (float& sum : sums) pin(sum);
}

// Rounds sums into the fragments of the next product.
template <class T, int Count>
__device__ __forceinline__ void narrow(uint32_t (&weights)[Count / 8][4], const float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) weights[i / 4][i % 4] = T::narrow(sums[2 * i], sums[2 * i + 1]);
}

// Returns the first of the lane's two rows among the held tokens.
__device__ inline int lane_row() { return 16 * warp_index() + lane_index() / 4; }

// Hides the scores whose column minus row is not in [least, most].
template <int Count>
__device__ __forceinline__ void mask(float (&scores)[Count], int least, int most) {
  const int first = 2 * (lane_index() % 4) - lane_row() - least;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (unsigned(first + i / 4 * 8 + i % 2 - i / 2 % 2 * 8) > unsigned(most - least)) scores[i] = -INFINITY;
  }
}

// Writes one of the lane's two rows, times a factor. A quad exchanges pairs, so that each lane has 16 adjacent bytes.
template <class T, int Count>
__device__ __forceinline__ void write_row(T* to, const float (&sums)[Count], int half, float factor, bool exists) {
#pragma unroll
  for (int first = 0; first < Count; first += 16) {
    Vector<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.at[i] = T::narrow(factor * sums[first + 4 * i + 2 * half], factor * sums[first + 4 * i + 2 * half + 1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int bit = 1 + i / 2, low = i % 2 * (3 - bit), is_high = lane_index() & bit;
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_high ? pairs.at[low] : pairs.at[low + bit], bit);
      pairs.at[low] = is_high ? other : pairs.at[low], pairs.at[low + bit] = is_high ? pairs.at[low + bit] : other;
    }
    if (exists) vector_at<4>(reinterpret_cast<uint32_t*>(to) + first + 4 * (lane_index() % 4)) = pairs;
  }
}

// A tile of queries of one head. It meets tiles of keys from its own backwards, so that each row sees a key at once.
struct QueryTile {
  ExqTokenTile tile;
  int head, steps;

  static __host__ __device__ unsigned count(const ExqPackedAttention& args) {
    return args.tile_count * args.query_heads;
  }

  __device__ QueryTile(const ExqPackedAttention& args, unsigned number)
      : tile(args.tiles[number / args.query_heads]), head(number % args.query_heads) {
    steps = 1 + min(tile.first - tile.sequence_first, args.window + kTokens - 2) / kTokens;
  }

  // Fetches the keys and values. The held tiles come after the first of them, whose buffers are free sooner.
  template <class Ring, class FetchHeld>
  __device__ void fetch(const Arguments& arguments, const Ring& ring, unsigned& streamed, FetchHeld fetch_held) const {
    const ExqPackedAttention& args = arguments.attention;
    const int kv_head = head / (args.query_heads / args.kv_heads);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.fetch(streamed++, {arguments.keys, tile.first - step * kTokens, kv_head * args.keys.head_stride});
      ring.fetch(streamed++, {arguments.values, tile.first - step * kTokens, kv_head * args.values.head_stride});
      if (step == 0) fetch_held();
    }
  }

  __device__ __forceinline__ void hide(const ExqPackedAttention& args, float (&scores)[kTokens / 2], int step) const {
    if (step == 0 || (step + 1) * kTokens > args.window) mask(scores, step * kTokens - args.window + 1, step * kTokens);
  }

  // Returns where a row's head starts in a tensor like the output.
  __device__ int64_t offset(const ExqPackedAttention& args, int row) const {
    return (int64_t(tile.first + row) * args.query_heads + head) * args.size;
  }
};

// Calls `body(work, round)` for the block's share of the work. Every other round runs backwards over the blocks.
template <class Work, class Body>
__device__ __forceinline__ void for_each(const ExqPackedAttention& args, Body body) {
#pragma unroll 1
  for (unsigned round = 0;; ++round) {
    const unsigned number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= Work::count(args)) return;
    body(Work(args, number), round);
  }
}

template <class Pass>
__global__ void __launch_bounds__(kOwners + kWarpgroupThreads, 1) attend(const __grid_constant__ Arguments arguments) {
  using Work = typename Pass::Work;
  let_next_kernel_start();
  const typename Pass::Ring ring;
  const int warpgroup = uniform_warp_index() / 4;
  unsigned streamed = 0;
  wait_for_previous_kernel();
  if (warpgroup == 2) {
    keep_registers<24>();
    if (threadIdx.x > kOwners) return;
    for_each<Work>(arguments.attention,
                   [&](const Work& work, unsigned round) { Pass::fetch(arguments, ring, work, round, streamed); });
  } else {
    take_registers<240>();
    for_each<Work>(arguments.attention, [&](Work work, unsigned round) {
      work.steps = __shfl_sync(kAllLanes, work.steps, 0);  // wgmma is serialized after a branch that may diverge.
      Pass::compute(arguments.attention, ring, work, round, streamed, warpgroup);
      streamed += 2 * work.steps;
    });
  }
}

// `query_rows` is how many queries are copied at once.
template <class Pass>
cudaError_t launch_pass(const ExqQueue& queue, const ExqPackedAttention& args, int query_rows = kTokens) {
  Arguments arguments{{}, {}, {}, {}, args};
  auto describe = [&](TmaMatrix& matrix, ExqStridedHeads heads, int count, int rows) {
    const int columns = (count - 1) * heads.head_stride + args.size;
    return describe_tma_tiles(matrix, heads.first, args.tokens, columns, heads.token_stride, rows);
  };
  if (cudaError_t error = describe(arguments.queries, args.queries, args.query_heads, query_rows)) return error;
  if (cudaError_t error = describe(arguments.keys, args.keys, args.kv_heads, kTokens)) return error;
  if (cudaError_t error = describe(arguments.values, args.values, args.kv_heads, kTokens)) return error;
  if (args.grad) {
    const ExqStridedHeads grad{args.grad, args.query_heads * args.size, args.size};
    if (cudaError_t error = describe(arguments.grad, grad, args.query_heads, query_rows)) return error;
  }
  const dim3 blocks(min(int(Pass::Work::count(args)), args.multiprocessors));
  return launch<attend<Pass>, kAllShared>(queue, {blocks, kOwners + kWarpgroupThreads, Pass::Ring::kBytes}, arguments);
}

}  // namespace exq::packed
