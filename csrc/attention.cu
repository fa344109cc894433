// Attention for one new token a row.
//
// A block takes one kv head, up to 8 of its query heads, and one split of the context. The context's length is
// read on the device, so one graph serves every length and blocks without tokens leave at once. Warps interleave
// over tiles of 16 tokens, which go from the cache straight into mma fragments. The last split to finish merges.
#include "launch.cuh"
#include "rope.cuh"

namespace exq {
namespace {

constexpr int kWarps = 8;
constexpr int kHeads = 8;
constexpr int kTokens = 16;
constexpr int kPrefetchedTiles = 2;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kNoScore = -3e38f;  // finite, so that differences of it are 0

// A softmax-weighted sum over some of the tokens is stored as its values, then its largest score and total weight.
template <int Size>
constexpr int kPartialFloats = Size + 4;

struct Merged {
  Vector<float, 4> values = {};
  float top = kNoScore, weight = 0;
};

template <int Size, class Load>
__device__ Merged merge(const float* first, int count, int stride, int dimension, Load load) {
  Merged out;
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float4 values = load(first + i * stride + dimension), totals = load(first + i * stride + Size);
    const float top = fmaxf(out.top, totals.x), kept = exp2f(out.top - top), added = exp2f(totals.x - top);
    const float parts[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) out.values.at[j] = out.values.at[j] * kept + parts[j] * added;
    out.weight = out.weight * kept + totals.y * added;
    out.top = top;
  }
  return out;
}

// One warp's running softmax. Lane 4q + t scores head q, and sums heads 2t and 2t + 1 at dimensions 8q..8q+7 of
// each 64.
template <class T, int Size>
struct RunningSoftmax {
  float sums[Size / 16][4] = {};
  float top = kNoScore, weight = 0;

  // Tokens of the tile outside [first, end) may hold anything, and are not read.
  __device__ __forceinline__ void add_tile(const T* query, const T* keys, const T* values, int first, int end,
                                           float scale) {
    const int q = lane_index() / 4, t = lane_index() % 4;
    auto present = [&](int token) { return token >= first && token < end; };
    auto summed_token = [&](int i) { return 8 * (i / 2) + 2 * t + i % 2; };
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

    float scores[4], new_top = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = present(summed_token(i)) ? products[i / 2][i % 2] * scale : kNoScore;
      new_top = fmaxf(new_top, scores[i]);
    }
    new_top = warp_reduce<4>(new_top, Max());
    const float kept = exp2f(top - new_top);
    top = new_top;
    weight *= kept;
#pragma unroll
    for (float& score : scores) weight += score = exp2f(score - top);
    const uint32_t early = T::narrow(scores[0], scores[1]), late = T::narrow(scores[2], scores[3]);
    const float kept_of[] = {__shfl_sync(kAllLanes, kept, 8 * t), __shfl_sync(kAllLanes, kept, 8 * t + 4)};

    // Values are the A operand, transposed: a register pairs two tokens at one dimension.
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      uint32_t transposed[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int token = r / 2 * 2;
        transposed[r] =
            __byte_perm(value[token][i / 4].at[i % 4], value[token + 1][i / 4].at[i % 4], r % 2 ? 0x7632 : 0x5410);
        sums[i][r] *= kept_of[r % 2];
      }
      T::mma(sums[i], transposed, early, late);
    }
  }

  __device__ __forceinline__ void store(float (&partials)[kHeads][kPartialFloats<Size>]) const {
    const int q = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < Size / 16; i += 2) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        vector_at<4>(&partials[2 * t + odd][64 * (i / 4) + 8 * q + 2 * (i % 4)]) = {
            sums[i][odd], sums[i][2 + odd], sums[i + 1][odd], sums[i + 1][2 + odd]};
      }
    }
    const float total = warp_reduce<4>(weight, Add());
    if (t == 0) vector_at<4>(&partials[q][Size]) = {top, total, 0, 0};
  }
};

template <class T, int Size>
__global__ void __launch_bounds__(32 * kWarps, 2) attention(const __grid_constant__ ExqAttention args) {
  let_next_kernel_start();
  const ExqHeads& shape = args.heads;
  const int split = blockIdx.z, row = blockIdx.y;
  const int group = shape.query_heads / shape.kv_heads;
  const int kv_head = blockIdx.x % shape.kv_heads, skipped_heads = blockIdx.x / shape.kv_heads * kHeads;
  const int first_head = kv_head * group + skipped_heads, heads = min(kHeads, group - skipped_heads);

  // Everything read before the wait was written before this step's first kernel started.
  const ExqCursor cursor = args.cursors[row];
  const ExqCache cache = *args.cache;
  const int end = cursor.index + 1, first = args.window ? max(cursor.first, end - args.window) : cursor.first;
  const int all_tiles = (end + kTokens - 1) / kTokens - first / kTokens;
  // Merging splits costs about as much as a second tile for each warp.
  const int split_tiles =
      all_tiles <= 2 * kWarps ? all_tiles : max(kWarps, (all_tiles + args.splits - 1) / args.splits);
  const int splits = (all_tiles + split_tiles - 1) / split_tiles;
  if (split >= splits) return;
  const int split_first = (first / kTokens + split * split_tiles) * kTokens;
  const int split_end = min(end, split_first + split_tiles * kTokens);

  const int64_t cache_offset = (int64_t(row) * shape.kv_heads + kv_head) * cache.capacity * Size;
  T* const keys = static_cast<T*>(cache.keys) + cache_offset;
  T* const values = static_cast<T*>(cache.values) + cache_offset;
  auto place = [&](int token) { return int64_t(token % int(cache.capacity)) * Size; };
  auto prefetch_tile = [&](int token) {
    if (token >= split_end || lane_index() * 64 >= kTokens * Size) return;
    prefetch_to_l2(keys + place(token) + lane_index() * 64);
    prefetch_to_l2(values + place(token) + lane_index() * 64);
  };
  constexpr int kStep = kWarps * kTokens;
  const int warp_first = split_first + warp_index() * kTokens;
  for (int i = 0; i < kPrefetchedTiles; ++i) prefetch_tile(warp_first + i * kStep);

  __shared__ T cos[Size / 2], sin[Size / 2];
  __shared__ Vector<T, Size + 32> queries[kHeads];  // padded against bank conflicts
  __shared__ __align__(16) float of_warp[kWarps][kHeads][kPartialFloats<Size>];
  if (threadIdx.x < Size / 2) {
    float s, c;
    sincosf(cursor.position * args.frequencies[threadIdx.x], &s, &c);
    cos[threadIdx.x] = from_float<T>(c * args.rope_scale), sin[threadIdx.x] = from_float<T>(s * args.rope_scale);
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int new_heads = heads + (split == splits - 1 ? 2 : 0);
  for (int i = warp_index(); i < new_heads; i += kWarps) {
    if (i <= heads) {
      const bool query = i < heads;
      rotate_head(query ? queries[i].at : keys + place(cursor.index),
                  head_at<T>(shape, row, query ? first_head + i : shape.query_heads + kv_head), Size,
                  query ? shape.query_norm : shape.key_norm, shape.norm_eps, cos, sin);
    } else if (8 * lane_index() < Size) {
      const T* value = head_at<T>(shape, row, shape.query_heads + shape.kv_heads + kv_head);
      vector_at<8>(values + place(cursor.index) + 8 * lane_index()) = vector_at<8>(value + 8 * lane_index());
    }
  }
  __syncthreads();

  RunningSoftmax<T, Size> softmax;
  const T* query = queries[min(lane_index() / 4, heads - 1)].at;
  for (int token = warp_first; token < split_end; token += kStep) {
    prefetch_tile(token + kPrefetchedTiles * kStep);
    softmax.add_tile(query, keys + place(token), values + place(token), first - token, end - token,
                     args.score_scale * kLog2e);
  }
  softmax.store(of_warp[warp_index()]);
  __syncthreads();

  constexpr int kFloats = kPartialFloats<Size>;
  const int head = threadIdx.x / (Size / 4), dimension = threadIdx.x % (Size / 4) * 4;
  const int64_t out_head = int64_t(row) * shape.query_heads + first_head + head;
  Merged merged;
  if (head < heads) {
    merged = merge<Size>(of_warp[0][head], kWarps, kHeads * kFloats, dimension,
                         [](const float* at) { return *reinterpret_cast<const float4*>(at); });
  }
  if (splits > 1) {
    float* const of_split = args.partials + out_head * args.splits * kFloats;
    if (head < heads) {
      vector_at<4>(of_split + split * kFloats + dimension) = merged.values;
      if (dimension == 0) vector_at<4>(of_split + split * kFloats + Size) = {merged.top, merged.weight, 0, 0};
    }
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      // Wraps to zero with the last arrival.
      last = atomicInc(reinterpret_cast<unsigned*>(args.arrivals) + out_head, splits - 1) == splits - 1;
      __threadfence();
    }
    if (!__syncthreads_count(last)) return;
    if (head < heads) {
      merged = merge<Size>(of_split, splits, kFloats, dimension,
                           [](const float* at) { return __ldcg(reinterpret_cast<const float4*>(at)); });
    }
  }
  if (head < heads) {
    Vector<T, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[i] = from_float<T>(merged.values.at[i] / merged.weight);
    vector_at<4>(static_cast<T*>(args.out) + out_head * Size + dimension) = result;
  }
}

}  // namespace
}  // namespace exq

int exq_attention(const ExqQueue* queue, const ExqAttention* args) {
  using namespace exq;
  const ExqHeads& heads = args->heads;
  const int head_blocks = heads.kv_heads * ceil_div(heads.query_heads / heads.kv_heads, kHeads);
  const Grid grid{dim3(head_blocks, heads.rows, args->splits), 32 * kWarps};
  return with_dtype(heads.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_constant<64, 128>(
        heads.head_size, [&](auto size) { return launch<attention<T, decltype(size)::value>>(*queue, grid, *args); });
  });
}
