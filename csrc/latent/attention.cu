// Attends on the entries in the pages, with folded queries. Every head scores the same entries, and sums their latents.
//
// A block takes 32 or 64 of a query tile's tokens times heads, which are the rows of both products, and one split of
// its keys. For each step of 32 keys, the warps first divide the queries and an entry's values, and keep their part of
// the queries in registers. They add up the scores through shared memory. Each warp then sums 64 values of the latents,
// for all queries. Splits are merged by unfold.cu.
#include "attention/decode.cuh"
#include "latent/entries.cuh"

namespace exq::latent {
namespace {

using attention::kLog2e;
using attention::kNoScore;

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kKeys = EXQ_LATENT_KEYS, kKeyThreads = kThreads / kKeys;
constexpr int kMostWidth = EXQ_MAX_LATENT + EXQ_MAX_ROTARY, kWarpValues = EXQ_MAX_LATENT / kWarps;
constexpr int kStepsAhead = 4;  // Two buffers cannot keep memory busy, so later entries are prefetched to L2.

// The buffers follow this in shared memory. Their rows are padded by 8 values against bank conflicts.
template <class T, int Queries>
struct Exchange {
  static constexpr int kParts = kWarps * 16 / Queries;

  Vector<float, kKeys> scores[kParts][Queries];  // A query's keys are swizzled.
  Vector<T, kKeys + 8> weights[Queries];
  float factors[Queries];  // what each query's sums must be multiplied by

  __device__ float* score(int part, int query, int key) { return scores[part][query].at + (key ^ query % 4 * 8); }
};

__host__ __device__ constexpr int buffer_values(int width) { return kKeys * (width + 8); }

template <class T, int Queries>
__host__ __device__ int buffer_count(const ExqLatentAttention& args) {
  const int both = 2 * sizeof(T) * buffer_values(args.heads.latent + args.heads.rotary);
  return int(sizeof(Exchange<T, Queries>)) + both <= args.shared_bytes ? 2 : 1;
}

// One block's work on one tile. With `Widest`, the compiler knows the sizes.
template <class T, int Queries, bool Widest>
class Split {
  using Shared = Exchange<T, Queries>;
  static constexpr int kRowTiles = Queries / 16, kParts = Shared::kParts, kOwn = Queries / 32;
  static constexpr int kPartChunks = ceil_div(kMostWidth / 32, kParts);

 public:
  __device__ __forceinline__ Split(const ExqLatentAttention& args, const ExqQueryTile& tile)
      : args_(args),
        tile_(tile),
        shared_(*reinterpret_cast<Shared*>(dynamic_shared())),
        warp_(uniform_warp_index()),
        first_query_(blockIdx.y * Queries),
        count_(min(Queries, tile.tokens * args.heads.count - first_query_)),
        end_(min(tile.end, tile.slot + tile.tokens)) {}

  __device__ __forceinline__ void run() {
    if (count_ <= 0) return;
    const int all_first = tile_.first / kKeys, all = end_ > tile_.first ? (end_ - 1) / kKeys + 1 - all_first : 0;
    const int first = all_first + all * tile_.split / tile_.splits;
    const int end = all_first + all * (tile_.split + 1) / tile_.splits;
    const bool is_double = buffer_count<T, Queries>(args_) == 2;
    T* const buffers = reinterpret_cast<T*>(&shared_ + 1);
    auto buffer = [&](int step) { return buffers + (is_double ? step % 2 : 0) * buffer_values(width()); };

    // The first four warps fetch the first 16 entries of each step, and the others the rest.
    attention::KeyBlockWalk<kKeys> walk(PagedHead(args_.pages, tile_.table, 0, width()), warp_slot(first), end_);
    auto fetch_step = [&](int step, bool is_due = true) {
      char* const entries = walk.keys(step - first);
      if (is_due && step < end) fetch(buffer(step), step, entries);
    };
    auto prefetch_step = [&](int step) {
      char* const entries = walk.keys(step - first);
      if (step < end) prefetch(step, entries);
    };

    // Earlier tokens' entries load while the previous kernel runs.
    const bool is_early = kKeys * first + threadIdx.x / kKeyThreads < tile_.past;
    __syncthreads();
    fetch_step(first, is_early);
#pragma unroll 1
    for (int ahead = 1; ahead < kStepsAhead; ++ahead) prefetch_step(first + ahead);
    wait_for_previous_kernel();
    fetch_step(first, !is_early);
    commit_copies();
    read_queries();

#pragma unroll 1
    for (int step = first; step < end; ++step) {
      if (!is_double && step > first) __syncthreads(), fetch_step(step), commit_copies();
      wait_for_copies(0);
      __syncthreads();
      score(buffer(step));
      walk.enter(step - first);
      if (is_double) fetch_step(step + 1), commit_copies();
      prefetch_step(step + kStepsAhead);
      __syncthreads();
      weigh(step);
      __syncthreads();
      add(buffer(step));
    }
    store();
  }

 private:
  __device__ int latent() const { return Widest ? EXQ_MAX_LATENT : args_.heads.latent; }
  __device__ int width() const { return Widest ? kMostWidth : args_.heads.latent + args_.heads.rotary; }

  __device__ int warp_slot(int step) const { return kKeys * step + 16 * (warp_ / 4); }

  // Starts to copy the thread's entry, or zeros for a slot that no query sees. `entries` is the one at `warp_slot`.
  __device__ __forceinline__ void fetch(T* buffer, int step, char* entries) const {
    const int key = threadIdx.x / kKeyThreads, slot = kKeys * step + key;
    const Entry<T> entry(args_.pages, entries + key % 16 * width(), width());
    const bool present = slot >= tile_.first && slot < end_;
#pragma unroll
    for (int i = 0; i < kMostWidth / (8 * kKeyThreads); ++i) {
      const int at = 8 * (kKeyThreads * i + threadIdx.x % kKeyThreads);
      if (at < width()) copy_async(buffer + key * (width() + 8) + at, entry.at(at), present);
    }
  }

  // Two warps take each half of 16 entries, which are adjacent.
  __device__ __forceinline__ void prefetch(int step, char* entries) const {
    if (warp_slot(step) + 16 <= tile_.first || warp_slot(step) >= end_) return;
    const T* const first = Entry<T>(args_.pages, entries, width()).at(warp_ / 2 % 2 * width() / 2);
    if constexpr (kArchitecture >= 90) {
      if (threadIdx.x % 64 == 0) prefetch_and_pause(first, 16 * width(), 0);
    } else {
      for (int at = threadIdx.x % 64 * 64; at < 8 * width(); at += 64 * 64) prefetch_to_l2(first + at);
    }
  }

  __device__ __forceinline__ void read_queries() {
    const int64_t first = int64_t(tile_.row) * args_.heads.count + first_query_;
#pragma unroll
    for (int i = 0; i < 2 * kPartChunks; ++i) {
      const int query = warp_ % kRowTiles * 16 + i % 2 * 8 + lane_index() / 4;
      const int at = 32 * (warp_ / kRowTiles + i / 2 * kParts) + 8 * (lane_index() % 4);
      const T* const from = static_cast<const T*>(args_.folded) + (first + query) * width() + at;
      queries_[i / 2][i % 2] = query < count_ && at < width() ? *reinterpret_cast<const uint4*>(from) : uint4{};
    }
  }

  __device__ __forceinline__ void score(const T* buffer) {
    const int lane = lane_index(), part = warp_ / kRowTiles, first = warp_ % kRowTiles * 16;
    if (first >= count_) return;
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < kPartChunks; ++i) {
      const int at = 32 * (part + i * kParts);
      if (!(Widest && 32 * (i + 1) * kParts <= kMostWidth) && at >= width()) break;
      const uint4 low = queries_[i][0], high = queries_[i][1];
#pragma unroll
      for (int eight = 0; eight < kKeys / 8; ++eight) {
        uint32_t keys[4];
        load_matrices<false>(keys, buffer + (8 * eight + lane % 8) * (width() + 8) + at + lane / 8 * 8);
        T::mma(scores[eight], {low.x, high.x, low.y, high.y}, keys[0], keys[1]);
        T::mma(scores[eight], {low.z, high.z, low.w, high.w}, keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float* const pair = scores[i / 2] + i % 2 * 2;
      vector_at<2>(shared_.score(part, first + i % 2 * 8 + lane / 4, i / 2 * 8 + 2 * (lane % 4))) = {pair[0], pair[1]};
    }
  }

  // Eight threads share a query's softmax, with four keys each.
  __device__ __forceinline__ void weigh(int step) {
    const int key = 4 * (threadIdx.x % 8), slot = kKeys * step + key;
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int query = 32 * n + threadIdx.x / 8;
      const int end = query < count_ ? min(end_, tile_.slot + (first_query_ + query) / args_.heads.count + 1) : 0;
      float scores[4] = {}, top = tops_[n];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Vector<float, 4> own =
            query < count_ ? vector_at<4>(shared_.score(part, query, key)) : Vector<float, 4>{};
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i] += own.at[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = slot + i >= tile_.first && slot + i < end ? scores[i] * (args_.score_scale * kLog2e) : -INFINITY;
        top = fmaxf(top, scores[i]);
      }
      top = warp_reduce<8>(top, Max());
      const float kept = exp2f(tops_[n] - top);
      tops_[n] = top, totals_[n] *= kept;
#pragma unroll
      for (float& score : scores) totals_[n] += score = exp2f(score - top);
      *reinterpret_cast<uint2*>(shared_.weights[query].at + key) = {T::narrow(scores[0], scores[1]),
                                                                    T::narrow(scores[2], scores[3])};
      if (key == 0) shared_.factors[query] = kept;
    }
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float factor = shared_.factors[8 * i + lane_index() / 4];
#pragma unroll
      for (auto& sum : sums_[i / 2]) sum[i % 2 * 2] *= factor, sum[i % 2 * 2 + 1] *= factor;
    }
  }

  __device__ __forceinline__ void add(const T* buffer) {
    const int lane = lane_index();
    rescale();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t weights[kRowTiles][4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m)
        load_matrices<false>(weights[m], shared_.weights[16 * m + lane % 16].at + key + lane / 16 * 8);
#pragma unroll
      for (int n = 0; n < kWarpValues / 16; ++n) {
        const int at = kWarpValues * warp_ + 16 * n;
        if (!Widest && at >= latent()) break;
        uint32_t values[4];
        load_matrices<true>(values, buffer + (key + lane % 16) * (width() + 8) + at + lane / 16 * 8);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          T::mma(sums_[m][2 * n], weights[m], values[0], values[1]);
          T::mma(sums_[m][2 * n + 1], weights[m], values[2], values[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store() {
    const ExqLatentMeans& means = args_.means;
    const int row = tile_.splits == 1 ? tile_.row : means.step_rows + (tile_.partial + tile_.split) * means.tile_tokens;
    const int64_t first = int64_t(row) * args_.heads.count + first_query_;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int query = 32 * n + threadIdx.x / 8;
      const float total = warp_reduce<8>(totals_[n], Add());
      if (threadIdx.x % 8) continue;
      shared_.factors[query] = total == 0 ? 0 : 1 / total;
      if (query < count_) means.totals[first + query] = total == 0 ? kNoScore : tops_[n] + log2f(total);
    }
    __syncthreads();
    rescale();
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles * kWarpValues / 32; ++i) {
      const int chunk = i % (kWarpValues / 32), eight = i / (kWarpValues / 32), query = 8 * eight + lane_index() / 4;
      const int at = kWarpValues * warp_ + 32 * chunk + 8 * (lane_index() % 4);
      Vector<uint32_t, 4> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* const pair = sums_[eight / 2][4 * chunk + j] + eight % 2 * 2;
        pairs.at[j] = T::narrow(pair[0], pair[1]);
      }
      if (query < count_ && at < latent())
        vector_at<4>(reinterpret_cast<uint32_t*>(static_cast<T*>(means.means) + (first + query) * latent() + at)) =
            pairs;
    }
  }

  const ExqLatentAttention& args_;
  const ExqQueryTile tile_;
  Shared& shared_;
  const int warp_, first_query_, count_, end_;
  uint4 queries_[kPartChunks][2];
  float sums_[kRowTiles][kWarpValues / 8][4] = {}, totals_[2] = {}, tops_[2] = {kNoScore, kNoScore};
};

template <class T, int Queries, bool Widest, int SharedPercent>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ ExqLatentAttention args) {
  let_next_kernel_start();
  // Each layer's weights push the tiles and the page table out of L2. These lines hold all of a small batch's.
  if (blockIdx.x == 0) prefetch_to_l2(args.pages.table + 4 * threadIdx.x);
  if (blockIdx.x == 0 && threadIdx.x < gridDim.x) prefetch_to_l2(args.means.tiles + threadIdx.x);
  const int tiles = *args.means.tile_count;
  // The longest tiles come first, so every other round takes them in reverse.
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int number = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (number >= tiles) return;
    Split<T, Queries, Widest>(args, args.means.tiles[number]).run();
  }
}

}  // namespace
}  // namespace exq::latent

int exq_latent_attend(const ExqQueue* queue, const ExqLatentAttention* args) {
  using namespace exq;
  using namespace exq::latent;
  const int width = args->heads.latent + args->heads.rotary;
  return with_dtype(args->heads.dtype, [&](auto type) {
    return with_constant<32, 64>(args->block_queries, [&](auto queries) {
      using T = decltype(type);
      constexpr int kQueries = decltype(queries)::value;
      const int bytes =
          sizeof(Exchange<T, kQueries>) + buffer_count<T, kQueries>(*args) * sizeof(T) * buffer_values(width);
      const Grid grid{dim3(args->blocks, args->query_blocks), kThreads, bytes};
      if (width < kMostWidth) return launch<attend<T, kQueries, false, kAllShared>, kAllShared>(*queue, grid, *args);
      return with_shared_percent(args->means.step_rows, [&](auto percent) {
        constexpr int kPercent = decltype(percent)::value;
        return launch<attend<T, kQueries, true, kPercent>, kPercent>(*queue, grid, *args);
      });
    });
  });
}
