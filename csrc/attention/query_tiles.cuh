// Attention for any number of new tokens in each sequence. It runs after append.cuh has rotated and stored them.
//
// The host cuts the step into query tiles: some tokens of one sequence, times the query heads of a kv head. A block
// takes a query tile, a kv head and a split of the keys, and each of its warps takes 16 queries. Keys and values pass
// through a ring of buffers in shared memory: earlier ones from the pages, and this step's from the projection. The
// last split to finish merges all splits.
#pragma once

#include "attention/pages.cuh"
#include "attention/variant.cuh"

namespace exq::attention::query_tiles {

constexpr int kQueries = EXQ_QUERY_TILE;

// A wide head's buffers hold fewer keys, and there may be fewer buffers, so that they fit every card.
template <int Width>
struct Shape {
  static constexpr int kSlice = slice_width(Width), kSlices = Width / kSlice;
  static constexpr int kWarps = kSlices > 1 ? EXQ_QUERY_TILE_WARPS : kQueries / 16;
  static constexpr int kKeys = kSlices > 1 ? EXQ_QUERY_TILE_KEYS : 32;  // keys in a buffer

  static __host__ __device__ int buffers(const ExqAttention& args) {
    return kSlices > 1 ? args.buffers : EXQ_QUERY_TILE_BUFFERS;
  }
  static __device__ int first_query() { return 16 * (warp_index() / kSlices); }
  static __device__ int first_dimension() { return warp_index() % kSlices * kSlice; }
};

// Heads are padded to `Width` with zeros, and by 16 more bytes against bank conflicts.
template <class T, int Width>
struct Buffer {
  Vector<T, Width + 8> keys[Shape<Width>::kKeys], values[Shape<Width>::kKeys];
};

// The queries of one query tile and one kv head.
template <bool General>
struct Queries {
  const ExqAttention& args;
  const ExqQueryTile tile;
  const int kv, group;

  __device__ int count() const { return tile.tokens * group; }
  __device__ int row(int query) const { return tile.row + query / group; }
  __device__ int head(int query) const { return kv * group + query % group; }

  // The query tile's `token` attends to the slots from `first_key` up to `end_key`.
  __device__ int first_key(int token) const {
    return args.window ? max(tile.first, tile.slot + token + 1 - args.window) : tile.first;
  }
  __device__ int end_key(int token) const {
    const int end = tile.slot + token + 1;
    return min(tile.end, General && args.variant.sees_images ? max(end, tile.image_end) : end);
  }

  template <class T>
  __device__ T* out(int query) const {
    const ExqHeads& heads = args.heads;
    return static_cast<T*>(args.out) + (int64_t(row(query)) * heads.query_heads + head(query)) * heads.head_size;
  }
};

// Starts to fill a buffer with slots from `first` on, and zeros from `end` on.
template <class T, int Width, bool General>
__device__ __forceinline__ void fetch(Buffer<T, Width>& buffer, const Queries<General>& queries, int first, int end) {
  constexpr int kKeys = Shape<Width>::kKeys, kWarps = Shape<Width>::kWarps, kSharing = 32 * kWarps / kKeys;
  const ExqAttention& args = queries.args;
  const ExqQueryTile& tile = queries.tile;
  const int size = args.heads.head_size, bits = args.pages.bits, key = threadIdx.x / kSharing, slot = first + key;
  const PagedHead paged(args.pages, tile.table, queries.kv, entry_bytes(bits, size));
  const bool is_past = slot < min(end, tile.past), is_packed = is_past && bits != 16;
  const T* from = head_of<General, T>(args, tile.row + (slot < end && !is_past ? slot - tile.slot : 0),
                                      args.heads.query_heads + queries.kv);
  int to_value = args.heads.kv_heads * size;
  if (is_past && !is_packed) from = reinterpret_cast<const T*>(paged.key(slot)), to_value = paged.to_values() / 2;
#pragma unroll
  for (int i = 0; i < Width / (8 * kSharing); ++i) {
    const int at = 8 * (kSharing * i + threadIdx.x % kSharing);
    if (is_packed && at < size) continue;
    const bool present = slot < end && at < size;
    copy_async(buffer.keys[key].at + at, from + (present ? at : 0), present);
    copy_async(buffer.values[key].at + at, from + (present ? to_value + at : 0), present);
  }
  if (bits == 16) return;
  // Unpacking is most of the code, so the general kernels have one copy of it, and build three times as fast.
#pragma unroll(General ? 1 : 2)
  for (int i = warp_index(); i < min(kKeys, min(end, tile.past) - first); i += kWarps) {
    const char* entry = paged.key(first + i);
#pragma unroll(General ? 1 : 2)
    for (int is_value = 0; is_value < 2; ++is_value)
      load_head<Width>((is_value ? buffer.values : buffer.keys)[i].at, entry + is_value * paged.to_values(), bits,
                       size);
  }
}

// One warp's sums. Lane 4q + t has its queries q and q + 8, at dimensions 2t and 2t + 1 of each 8 in its slice.
template <class T, int Width, bool General>
struct RunningSums {
  using Own = Shape<Width>;
  static constexpr int kSlice = Own::kSlice, kKeys = Own::kKeys;

  uint32_t query[kSlice / 16][4] = {};
  float sums[kSlice / 8][4] = {}, top[2] = {kNoScore, kNoScore}, weight[2] = {};
  int first[2] = {}, count[2] = {};  // the slots that each query attends to

  static __device__ int query_number(int half) { return Own::first_query() + 8 * half + lane_index() / 4; }

  __device__ __forceinline__ RunningSums(const Queries<General>& queries, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int number = query_number(half), token = number / queries.group;
      if (number >= queries.count()) continue;
      first[half] = queries.first_key(token), count[half] = max(0, min(end, queries.end_key(token)) - first[half]);
      const T* head =
          head_of<General, T>(queries.args, queries.row(number), queries.head(number)) + Own::first_dimension();
#pragma unroll
      for (int i = 0; i < kSlice / 8; ++i) {
        if (Own::first_dimension() + 8 * i < queries.args.heads.head_size)
          query[i / 2][i % 2 * 2 + half] = reinterpret_cast<const uint32_t*>(head)[4 * i + lane_index() % 4];
      }
    }
  }

  __device__ __forceinline__ void add(const Buffer<T, Width>& buffer, int first_slot, const ExqAttention& args) {
    const int lane = lane_index(), dimension = Own::first_dimension();
    const float scale = args.score_scale * kLog2e;
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < kSlice / 32 * kKeys / 8; ++i) {
      const int chunk = i / (kKeys / 8), eight = i % (kKeys / 8);
      uint32_t keys[4];
      load_matrices<false>(keys, buffer.keys[8 * eight + lane % 8].at + dimension + 32 * chunk + lane / 8 * 8);
      T::mma(scores[eight], query[2 * chunk], keys[0], keys[1]);
      T::mma(scores[eight], query[2 * chunk + 1], keys[2], keys[3]);
    }

    if constexpr (General) {
      __shared__ Vector<float, 4> exchange[Own::kSlices > 1 ? 32 * Own::kWarps * kKeys / 8 : 1];
      complete_products<Own::kSlices>(reinterpret_cast<float (&)[kKeys / 2]>(scores), args, exchange);
    }

    uint32_t weights[kKeys / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float own[kKeys / 4], new_top = top[half];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const unsigned distance = first_slot + 8 * (i / 2) + 2 * (lane % 4) + i % 2 - first[half];
        own[i] = distance < unsigned(count[half]) ? scores[i / 2][2 * half + i % 2] * scale : -INFINITY;
        new_top = fmaxf(new_top, own[i]);
      }
      new_top = warp_reduce<4>(new_top, Max());
      const float kept = exp2f(top[half] - new_top);
      top[half] = new_top, weight[half] *= kept;
#pragma unroll
      for (float& score : own) weight[half] += score = exp2f(score - new_top);
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) weights[i / 2][i % 2 * 2 + half] = T::narrow(own[2 * i], own[2 * i + 1]);
#pragma unroll
      for (auto& sum : sums) sum[2 * half] *= kept, sum[2 * half + 1] *= kept;
    }

#pragma unroll
    for (int i = 0; i < kSlice / 16 * kKeys / 16; ++i) {
      const int sixteen = i / (kSlice / 16), chunk = i % (kSlice / 16);
      uint32_t values[4];
      load_matrices<true>(values, buffer.values[16 * sixteen + lane % 16].at + dimension + 16 * chunk + lane / 16 * 8);
      T::mma(sums[2 * chunk], weights[sixteen], values[0], values[1]);
      T::mma(sums[2 * chunk + 1], weights[sixteen], values[2], values[3]);
    }
  }

  // Writes the sums to a split's `partials` if there are any, and otherwise to the output.
  __device__ __forceinline__ void store(const Queries<General>& queries, float* partials) const {
    const ExqAttention& args = queries.args;
    const int size = args.heads.head_size, t = lane_index() % 4, first = Own::first_dimension();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int number = query_number(half);
      const float total = warp_reduce<4>(weight[half], Add());
      if (number >= queries.count()) continue;
      const int row = queries.row(number), head = queries.head(number);
      const float inverse = total == 0 ? 0 : 1 / total_weight<General, T>(args, head, top[half], total);
      T* const out = queries.template out<T>(number);
      float* const partial = partials + number * partial_floats(size);
      Vector<T, 2> gates[kSlice / 8];
#pragma unroll
      for (int i = 0; i < kSlice / 8; ++i)
        gates[i] = read_gates<General, 2, T>(args, row, head, min(first + 8 * i, size - 8) + 2 * t);
#pragma unroll
      for (int i = 0; i < kSlice / 8; ++i) {
        if (first + 8 * i >= size) break;
        const int at = first + 8 * i + 2 * t;
        const float low = sums[i][2 * half], high = sums[i][2 * half + 1];
        if (partials) vector_at<2>(partial + at) = {low, high};
        else
          *reinterpret_cast<uint32_t*>(out + at) =
              T::narrow(gate_output<General>(args, gates[i].at[0], low * inverse),
                        gate_output<General>(args, gates[i].at[1], high * inverse));
      }
      if (partials && t == 0 && first == 0) vector_at<4>(partial + size) = {top[half], total, 0, 0};
    }
  }
};

template <class T, int Width, bool General>
__device__ __forceinline__ void attend_tile(const Queries<General>& queries) {
  using Own = Shape<Width>;
  constexpr int kKeys = Own::kKeys;
  const ExqAttention& args = queries.args;
  const ExqQueryTile& tile = queries.tile;
  const int all_first = queries.first_key(0), all_end = queries.end_key(tile.tokens - 1);
  const int split_keys = ceil_div(max(0, all_end - all_first), kKeys * tile.splits) * kKeys;
  const int first = all_first + tile.split * split_keys, end = min(all_end, first + split_keys);

  auto* const ring = reinterpret_cast<Buffer<T, Width>*>(dynamic_shared());
  const int buffers = Own::buffers(args);
  RunningSums<T, Width, General> sums(queries, end);
#pragma unroll 1
  for (int step = 1 - buffers; first + step * kKeys < end; ++step) {
    wait_for_copies(max(0, buffers - 2));
    __syncthreads();
    const int ahead = step + buffers - 1;
    if (first + ahead * kKeys < end) fetch(ring[ahead % buffers], queries, first + ahead * kKeys, end);
    commit_copies();
    if (buffers == 1) wait_for_copies(0), __syncthreads();
    if (step < 0) continue;
    if (Own::kSlices > 1 || Own::first_query() < queries.count())  // A head's slices share a barrier.
      sums.add(ring[step % buffers], first + step * kKeys, args);
  }

  if (tile.splits == 1) return sums.store(queries, nullptr);
  const int size = args.heads.head_size, place = tile.partial * args.heads.kv_heads + queries.kv;
  const int split_floats = args.heads.kv_heads * kQueries * partial_floats(size);
  float* const partials = args.partials + int64_t(place) * kQueries * partial_floats(size);
  sums.store(queries, partials + tile.split * split_floats);
  if (!arrives_last(args.arrivals + place, tile.splits)) return;
  for (int i = threadIdx.x; i < queries.count() * size / 4; i += blockDim.x) {
    const int query = i / (size / 4), dimension = i % (size / 4) * 4, head = queries.head(query);
    const Vector<T, 4> gates = read_gates<General, 4, T>(args, queries.row(query), head, dimension);
    const Merged merged =
        merge_splits(partials + query * partial_floats(size), tile.splits, split_floats, size, dimension);
    const float inverse = merged.weight == 0 ? 0 : 1 / total_weight<General, T>(args, head, merged.top, merged.weight);
    Vector<T, 4> result;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      result.at[j] = from_float<T>(gate_output<General>(args, gates.at[j], merged.values.at[j] * inverse));
    vector_at<4>(queries.template out<T>(query) + dimension) = result;
  }
}

template <class T, int Width, bool General>
__global__ void __launch_bounds__(32 * Shape<Width>::kWarps, Shape<Width>::kSlices > 1 ? 1
                                                             : General                 ? 2
                                                                                       : 3)
    attend_tiles(const __grid_constant__ ExqAttention args) {
  let_next_kernel_start();
  const int tiles = *args.tile_count, group = args.heads.query_heads / args.heads.kv_heads;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int number = blockIdx.x; number < tiles; number += gridDim.x)
    attend_tile<T, Width, General>({args, args.tiles[number], int(blockIdx.y), group});
}

template <bool General, int... Widths>
cudaError_t run(const ExqQueue& queue, const ExqAttention& args) {
  return with_width<Widths...>(args.heads, [&](auto dtype, auto width) {
    using T = decltype(dtype);
    constexpr int kWidth = decltype(width)::value;
    const int shared_bytes = Shape<kWidth>::buffers(args) * sizeof(Buffer<T, kWidth>);
    const Grid grid{dim3(args.splits, args.heads.kv_heads), 32 * Shape<kWidth>::kWarps, shared_bytes};
    return launch<attend_tiles<T, kWidth, General>, kAllShared>(queue, grid, args);
  });
}

}  // namespace exq::attention::query_tiles
