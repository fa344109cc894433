// Attention for one new token of each sequence, on a 16-bit cache. decode.cuh divides the work. Keys and values go from
// the pages straight into mma fragments.
#pragma once

#include "attention/decode.cuh"

namespace exq::attention::decode {

// One slice of a key block whose tokens are `stride` values apart. Tokens outside [first, end) may hold anything, so
// the nearest valid one is read instead.
template <class T>
struct AdjacentTokens {
  const T *keys, *values;
  int first, end, stride;

  // Lane 4q + t reads the keys of tokens q and 8 + q, and the values of its summed tokens.
  __device__ __forceinline__ const T* key(int half, int dimension) const {
    return keys + place(8 * half + lane_index() / 4, dimension);
  }
  __device__ __forceinline__ const T* value(int i, int dimension) const {
    return values + place(summed_token(i), dimension);
  }
  __device__ __forceinline__ int place(int token, int dimension) const {
    return max(0, min(max(token, first), end - 1)) * stride + dimension;
  }
};

// Says which tokens a row attends to, and where they are. sparse/attend.cu has another such class.
struct WholeContext {
  // Returns the token that `Context` counts from, or one with slot -1 if the row is skipped.
  __device__ ExqToken counted(const ExqToken& newest) const { return newest; }

  // Returns whether an earlier kernel has rotated and stored the row.
  __device__ bool is_appended() const { return false; }

  // A warp's key blocks, which are `Step` tokens apart. It is made before the previous kernel ends, and starts after.
  template <class T, int Step, bool MayBeEmpty>
  class Walk {
   public:
    __device__ Walk(const WholeContext&, const ExqToken&, const PagedHead& head, int first, int end)
        : walk_(head, first, end), to_values_(head.to_values()) {}

    __device__ __forceinline__ void start() {}

    // `first` and `end` count from the key block's start. An empty one reads the `spare` key instead.
    __device__ __forceinline__ AdjacentTokens<T> enter(int number, int first, int end, int size, int slice_first,
                                                       const char* spare) {
      walk_.enter(number);
      const char* const key_block = walk_.keys(number);
      const char* keys = (!MayBeEmpty || end > 0 ? key_block : spare) + 2 * slice_first;
      return {reinterpret_cast<const T*>(keys), reinterpret_cast<const T*>(keys + to_values_), first, end, size};
    }

   private:
    KeyBlockWalk<Step> walk_;
    const int to_values_;
  };
};

// One warp's sums. Lane 4q + t has heads 2t and 2t + 1 at dimensions 8q..8q+7 of each 64.
template <class T, int Size>
struct RunningSums {
  float sums[Size / 16][4] = {};
  Softmax softmax;

  // Adds a key block's tokens in [first, end). This warp's slice has `size` values, and `complete` adds the other
  // slices' products.
  template <bool MayBeNarrow, bool MayBeEmpty, class Tokens, class Complete>
  __device__ __forceinline__ void add_key_block(const T* query, const Tokens& tokens, int first, int end, int size,
                                                float scale, Complete complete) {
    const int q = lane_index() / 4, t = lane_index() % 4;
    auto present = [&](int token) { return token >= first && token < end; };
    Vector<uint32_t, 4> key[2][Size / 32], value[4][Size / 64];
    auto read = [](const T* from) { return vector_at<4>(reinterpret_cast<const uint32_t*>(from)); };
    auto within = [&](int dimension) { return MayBeNarrow ? min(dimension, size - 8) : dimension; };
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const int half = i / (Size / 32), chunk = i % (Size / 32);
      key[half][chunk] = read(tokens.key(half, within(32 * chunk + 8 * t)));
    }
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      const int token = i / (Size / 64), chunk = i % (Size / 64);
      value[token][chunk] = read(tokens.value(token, within(64 * chunk + 8 * q)));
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

    complete(products);
    if (MayBeEmpty && end <= 0) return;
    const KeyBlockWeights weights = softmax.weigh<T>(products, scale, present);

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

// Unless `General`, heads are exactly `Width` wide.
template <class T, int Width, bool General, class Attended>
__device__ __forceinline__ void attend_row(const ExqAttention& args, const Attended& attended) {
  constexpr int kSlice = slice_width(Width), kSlices = Width / kSlice;
  constexpr int kSliceWarps = kWarps / kSlices, kStride = kSliceWarps * kTokens;
  let_next_kernel_start();
  const ExqHeads& shape = args.heads;
  const int split = blockIdx.z, row = blockIdx.y, size = General ? shape.head_size : Width;
  const int slice_first = warp_index() % kSlices * kSlice;
  const BlockHeads heads(shape);

  // Everything read before the wait was written before this step's first kernel started.
  const float frequency = read_frequency(args);
  prefetch_table(args.pages);
  const ExqToken newest = args.tokens[row], counted = attended.counted(newest);
  if (counted.slot < 0) return;
  const Context context(args, counted, kSliceWarps);
  if (split >= context.splits) return prefetch_upcoming(args, context);
  const int split_first = context.split_first(split), split_end = context.end_after(split_first);

  const PagedHead paged(args.pages, newest.table, heads.kv, 2 * size);
  const int warp_first = split_first + warp_index() / kSlices * kTokens, to_values = paged.to_values();
  typename Attended::template Walk<T, kStride, (kSlices > 1)> walk(attended, newest, paged, warp_first, split_end);
  char* const new_key = paged.key(newest.slot);

  __shared__ T cos[Width / 2], sin[Width / 2];
  __shared__ Vector<T, Width + 32> queries[kHeads];  // padded against bank conflicts
  __shared__ __align__(16) float of_warp[kWarps][kHeads][partial_floats(kSlice)];
  compute_angles(cos, sin, args, frequency, newest.position);
  prefetch_norms(shape, size);
  if (General && args.variant.sinks) prefetch_to_l2(static_cast<const T*>(args.variant.sinks) + heads.first);
  for (int i = threadIdx.x; General && i < kHeads * (Width - size); i += blockDim.x)
    queries[i % kHeads].at[size + i / kHeads] = T{};
  __syncthreads();
  wait_for_previous_kernel();
  walk.start();

  const bool stores = split == context.splits - 1 && !(General && args.variant.shares_kv) && !attended.is_appended();
  for (int i = warp_index(); i < heads.count + (stores ? 2 : 0); i += kWarps) {
    const Role role = i < heads.count ? kQuery : i == heads.count ? kKey : kValue;
    const int head =
        role == kQuery ? heads.first + i : shape.query_heads + (role == kValue) * shape.kv_heads + heads.kv;
    const T* from = head_of<General, T>(args, row, head);
    T* const to = role == kQuery ? queries[i].at : reinterpret_cast<T*>(new_key + (role == kValue) * to_values);
    if (attended.is_appended()) {
      for (int at = 8 * lane_index(); at < size; at += 256) vector_at<8>(to + at) = vector_at<8>(from + at);
    } else if constexpr (General) prepare_head<Width>(to, from, args, role, newest.position, cos, sin);
    else if (role != kValue)
      rotate_head(to, from, Width, role == kQuery ? shape.query_norm : shape.key_norm, shape.norm_eps, cos, sin);
    else if (8 * lane_index() < Width) vector_at<8>(to + 8 * lane_index()) = vector_at<8>(from + 8 * lane_index());
  }
  __syncthreads();

  // The slices of a head share a barrier, so with slices every warp loops as often as the first.
  RunningSums<T, kSlice> sums;
  const T* query = queries[min(lane_index() / 4, heads.count - 1)].at + slice_first;
  const int loop_end = split_end + (kSlices > 1 ? warp_first - split_first : 0);
  for (int token = warp_first, number = 0; token < loop_end; token += kStride, ++number) {
    const int first = context.first - token, end = (kSlices > 1 ? split_end : context.end) - token;
    const auto tokens = walk.enter(number, first, end, size, slice_first, new_key);
    auto complete = [&](float (&products)[2][4]) {
      if constexpr (General) {
        float own[] = {products[0][0], products[0][1], products[1][0], products[1][1]};
        complete_products<kSlices>(own, args, reinterpret_cast<Vector<float, 4>*>(of_warp) + number % 2 * 32 * kWarps);
#pragma unroll
        for (int i = 0; i < 4; ++i) products[i / 2][i % 2] = own[i];
      }
    };
    sums.template add_key_block<General, (kSlices > 1)>(query, tokens, first, end, size - slice_first,
                                                        args.score_scale * kLog2e, complete);
  }
  if (kSlices > 1) __syncthreads();  // The slices exchanged their products through `of_warp`.
  sums.store(of_warp[warp_index()]);
  __syncthreads();

  // A thread has the same four dimensions of each slice.
  const int head = threadIdx.x / (kSlice / 4), dimension = threadIdx.x % (kSlice / 4) * 4;
  const int64_t out_head = int64_t(row) * shape.query_heads + heads.first + head;
  Merged merged[kSlices];
  auto for_own = [&](auto body) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int at = slice * kSlice + dimension;
      if (head < heads.count && (!General || at < size)) body(merged[slice], slice, at);
    }
  };
  Vector<T, 4> gates[kSlices];
  for_own([&](Merged& own, int slice, int at) {
    gates[slice] = read_gates<General, 4, T>(args, row, heads.first + head, at);
    own = merge_warps(of_warp[slice][head], kSlices * kHeads * partial_floats(kSlice), kSlice, dimension, kSliceWarps);
  });
  if (context.splits > 1) {
    const SplitSums splits(args, out_head, size);
    for_own([&](Merged& own, int, int at) { own.store(splits.of(split), size, at); });
    if (!arrives_last(args.arrivals + out_head, context.splits)) return;
    for_own([&](Merged& own, int, int at) { own = splits.merge_all(context.splits, at); });
  }
  for_own([&](Merged& own, int slice, int at) {
    const float inverse = __fdividef(1, total_weight<General, T>(args, heads.first + head, own.top, own.weight));
    Vector<T, 4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.at[i] = from_float<T>(gate_output<General>(args, gates[slice].at[i], own.values.at[i] * inverse));
    vector_at<4>(static_cast<T*>(args.out) + out_head * size + at) = result;
  });
}

template <class T, int Width, bool General>
__global__ void __launch_bounds__(32 * kWarps, 2) attend(const __grid_constant__ ExqAttention args) {
  attend_row<T, Width, General>(args, WholeContext());
}

template <bool General, int... Widths>
cudaError_t run(const ExqQueue& queue, const ExqAttention& args) {
  return with_width<Widths...>(args.heads, [&](auto dtype, auto width) {
    return launch<attend<decltype(dtype), decltype(width)::value, General>>(queue, grid_for(args), args);
  });
}

}  // namespace exq::attention::decode
