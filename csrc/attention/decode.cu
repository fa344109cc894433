// Attention for one new token a row, on a 16-bit cache. Tiles go from the cache straight into mma fragments.
#include "attention/decode.cuh"

namespace exq::attention {
namespace {

constexpr int kPrefetchedTiles = 2;

// One warp's sums. Lane 4q + t has heads 2t and 2t + 1 at dimensions 8q..8q+7 of each 64.
template <class T, int Size>
struct RunningSums {
  float sums[Size / 16][4] = {};
  Softmax softmax;

  // Tokens of the tile outside [first, end) may hold anything, and are not read.
  __device__ __forceinline__ void add_tile(const T* query, const T* keys, const T* values, int first, int end,
                                           float scale) {
    const int q = lane_index() / 4, t = lane_index() % 4;
    auto present = [&](int token) { return token >= first && token < end; };
    Vector<uint32_t, 4> key[2][Size / 32] = {}, value[4][Size / 64] = {};
    auto read = [](const T* from) { return vector_at<4>(reinterpret_cast<const uint32_t*>(from)); };
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const int token = 8 * (i / (Size / 32)) + q, chunk = i % (Size / 32);
      if (present(token)) key[i / (Size / 32)][chunk] = read(keys + token * Size + 32 * chunk + 8 * t);
    }
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const int token = summed_token(i / (Size / 64)), chunk = i % (Size / 64);
      if (present(token)) value[i / (Size / 64)][chunk] = read(values + token * Size + 64 * chunk + 8 * q);
    }

    float products[2][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < Size / 32; ++chunk) {
      const Vector<uint32_t, 4> head = read(query + 32 * chunk + 8 * t);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2, word = i / 2 * 2;
        T::mma(products[half], {head.at[word], 0, head.at[word + 1], 0}, key[half][chunk].at[word],
               key[half][chunk].at[word + 1]);
      }
    }

    const TileWeights weights = softmax.weigh<T>(products, scale, present);

    // Values are the A operand, transposed: a register pairs two tokens at one dimension.
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      uint32_t transposed[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int token = r / 2 * 2;
        transposed[r] =
            __byte_perm(value[token][i / 4].at[i % 4], value[token + 1][i / 4].at[i % 4], r % 2 ? 0x7632 : 0x5410);
        sums[i][r] *= weights.kept[r % 2];
      }
      T::mma(sums[i], transposed, weights.early, weights.late);
    }
  }

  __device__ __forceinline__ void store(float (&partials)[kHeads][partial_floats(Size)]) const {
    const int q = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < Size / 16; i += 2) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        vector_at<4>(&partials[2 * t + odd][64 * (i / 4) + 8 * q + 2 * (i % 4)]) = {
            sums[i][odd], sums[i][2 + odd], sums[i + 1][odd], sums[i + 1][2 + odd]};
      }
    }
    const Vector<float, 4> totals = softmax.totals();
    if (t == 0) vector_at<4>(&partials[q][Size]) = totals;
  }
};

template <class T, int Size>
__global__ void __launch_bounds__(32 * kWarps, 2) attend(const __grid_constant__ ExqAttention args) {
  let_next_kernel_start();
  const ExqHeads& shape = args.heads;
  const int split = blockIdx.z, row = blockIdx.y;
  const BlockHeads heads(shape);

  // Everything read before the wait was written before this step's first kernel started.
  const float frequency = read_frequency(args);
  prefetch_table(args.pages);
  const ExqToken newest = args.tokens[row];
  if (newest.slot < 0) return;
  const Context context(args, newest);
  if (split >= context.splits) return prefetch_upcoming(args, context);
  const int split_first = context.split_first(split), split_end = context.end_after(split_first);

  const PagedHead paged(args.pages, newest.table, heads.kv, 2 * Size);
  const int warp_first = split_first + warp_index() * kTokens, to_values = paged.to_values();
  TileWalk walk(paged, warp_first, split_end);
  char* const new_key = paged.key(newest.slot);
  auto prefetch_tile = [&](int number) {
    const char* line = walk.keys(number) + lane_index() * 128;
    if (warp_first + number * kStep >= split_end || lane_index() * 64 >= kTokens * Size) return;
    prefetch_to_l2(line), prefetch_to_l2(line + to_values);
  };

  __shared__ T cos[Size / 2], sin[Size / 2];
  __shared__ Vector<T, Size + 32> queries[kHeads];  // padded against bank conflicts
  __shared__ __align__(16) float of_warp[kWarps][kHeads][partial_floats(Size)];
  compute_angles(cos, sin, args, frequency, newest.position);
  for (int i = 0; i < kPrefetchedTiles; ++i) prefetch_tile(i);
  __syncthreads();
  wait_for_previous_kernel();

  const int new_heads = heads.count + (split == context.splits - 1 ? 2 : 0);
  for (int i = warp_index(); i < new_heads; i += kWarps) {
    if (i <= heads.count) {
      const bool query = i < heads.count;
      rotate_head(query ? queries[i].at : reinterpret_cast<T*>(new_key),
                  head_at<T>(shape, row, query ? heads.first + i : shape.query_heads + heads.kv), Size,
                  query ? shape.query_norm : shape.key_norm, shape.norm_eps, cos, sin);
    } else if (8 * lane_index() < Size) {
      const T* value = head_at<T>(shape, row, shape.query_heads + shape.kv_heads + heads.kv);
      vector_at<8>(reinterpret_cast<T*>(new_key + to_values) + 8 * lane_index()) =
          vector_at<8>(value + 8 * lane_index());
    }
  }
  __syncthreads();

  RunningSums<T, Size> sums;
  const T* query = queries[min(lane_index() / 4, heads.count - 1)].at;
  for (int token = warp_first, number = 0; token < split_end; token += kStep, ++number) {
    walk.enter(number);
    prefetch_tile(number + kPrefetchedTiles);
    const char* keys = walk.keys(number);
    sums.add_tile(query, reinterpret_cast<const T*>(keys), reinterpret_cast<const T*>(keys + to_values),
                  context.first - token, context.end - token, args.score_scale * kLog2e);
  }
  sums.store(of_warp[warp_index()]);
  __syncthreads();

  const int head = threadIdx.x / (Size / 4), dimension = threadIdx.x % (Size / 4) * 4;
  const int64_t out_head = int64_t(row) * shape.query_heads + heads.first + head;
  Merged merged;
  if (head < heads.count) merged = merge_warps(of_warp[0][head], kHeads * partial_floats(Size), Size, dimension);
  if (context.splits > 1) {
    const SplitSums splits(args, out_head, Size);
    if (head < heads.count) merged.store(splits.of(split), Size, dimension);
    if (!arrives_last(args.arrivals + out_head, context.splits)) return;
    if (head < heads.count) merged = splits.merge_all(context.splits, dimension);
  }
  if (head < heads.count) {
    Vector<T, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[i] = from_float<T>(merged.values.at[i] / merged.weight);
    vector_at<4>(static_cast<T*>(args.out) + out_head * Size + dimension) = result;
  }
}

}  // namespace
}  // namespace exq::attention

int exq_decode(const ExqQueue* queue, const ExqAttention* args) {
  using namespace exq;
  return with_dtype(args->heads.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_constant<64, 128>(args->heads.head_size, [&](auto size) {
      return launch<attention::attend<T, decltype(size)::value>>(*queue, attention::grid_for(*args), *args);
    });
  });
}
