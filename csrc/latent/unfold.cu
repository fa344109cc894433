// Merges each head's means of latents over the splits of its context, and multiplies by the expansion's value rows.
//
// A block takes one head, two tiles of its outputs, and some rows. Each warp decodes one stage of one tile into
// registers while the previous kernel runs. The block then merges 8 or 16 rows at a time into shared memory. With more
// than four stages, a block takes one tile. With few rows the code runs once, from a cold cache, so it is kept short.
#include "attention/softmax.cuh"
#include "latent/expansion.cuh"

namespace exq::latent {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kUsualStages = kWarps * kTile / EXQ_UNFOLDED_OUTPUTS;

template <class T>
using MergedRow = Vector<T, EXQ_MAX_LATENT + 8>;  // It is padded against bank conflicts.

// Where a row's means are: the first split's row in ExqLatentMeans, and the number of splits.
struct Source {
  int first, splits;
};

__host__ __device__ inline int tile_warps(const ExqUnfold& args) {
  return args.expansion.weights.stages <= kUsualStages ? kUsualStages : EXQ_LATENT_STAGES;
}

inline int block_outputs(const ExqUnfold& args) { return kTile * kWarps / tile_warps(args); }

__device__ inline void find_sources(const ExqLatentMeans& means, int tiles, Source* sources, int first_row, int rows) {
  if (threadIdx.x < rows) sources[threadIdx.x] = {};
  __syncthreads();
#pragma unroll 1
  for (int number = threadIdx.x; number < tiles; number += kThreads) {
    const ExqQueryTile tile = means.tiles[number];
    const int first = tile.splits == 1 ? tile.row : means.step_rows + tile.partial * means.tile_tokens;
#pragma unroll 1
    for (int token = 0; token < tile.tokens && tile.split == 0; ++token) {
      if (const unsigned own = tile.row + token - first_row; own < rows) sources[own] = {first + token, tile.splits};
    }
  }
  __syncthreads();
}

// Eight values of a weighted sum of means. Weights are relative to 2^top.
struct Mean {
  float values[8] = {}, top = attention::kNoScore, weight = 0;

  __device__ __forceinline__ void rescale(float new_top) {
    const float kept = exp2f(top - new_top);
#pragma unroll
    for (float& value : values) value *= kept;
    weight *= kept, top = new_top;
  }

  // Adds `Count` means, every `step`-th from `split` on, as far as there are `splits`. Their rows are `stride` apart.
  template <int Count, class T>
  __device__ __forceinline__ void add(const T* means, const float* totals, int split, int splits, int step, int stride,
                                      int latent) {
    Run pairs[Count] = {};
    float logs[Count], new_top = top;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int own = split + i * step;
      if (own < splits) pairs[i] = vector_at<4>(reinterpret_cast<const uint32_t*>(means + own * stride * latent));
      logs[i] = own < splits ? totals[own * stride] : -INFINITY;
    }
#pragma unroll
    for (float log : logs) new_top = fmaxf(new_top, log);
    rescale(new_top);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float factor = exp2f(logs[i] - top);
      weight += factor;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = T::widen(pairs[i].at[j]);
        values[2 * j] += factor * pair.x, values[2 * j + 1] += factor * pair.y;
      }
    }
  }

  __device__ __forceinline__ void add_lane(int distance) {
    rescale(fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance)));
    weight += __shfl_xor_sync(kAllLanes, weight, distance);
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
};

// A warp has 64 values of every row. Its four groups of lanes take different rows, or share the splits of one or two.
// With `FewRows`, there are registers for many more loads in flight.
template <bool FewRows, class T>
__device__ __forceinline__ void merge(const ExqUnfold& args, MergedRow<T>* merged, const Source* sources, int rows,
                                      int head) {
  const ExqLatentHeads& heads = args.heads;
  constexpr int kSome = 4, kMany = 12;
  const int shift = FewRows ? max(0, 3 - rows) : 0, sharers = 1 << shift;
  const int group = lane_index() / 8, at = 64 * warp_index() + lane_index() % 8 * 8;
#pragma unroll 1
  for (int first = 0; first < rows; first += 4) {
    const int row = first + (group >> shift), member = group & (sharers - 1);
    const bool exists = row < rows && at < heads.latent;
    const Source source = exists ? sources[row] : Source{};
    const int64_t index = int64_t(source.first) * heads.count + head;
    const T* const means = static_cast<const T*>(args.means.means) + index * heads.latent + at;
    if (sharers == 1 && source.splits <= 1) {
      if (exists) copy_async(merged[row].at + at, means, source.splits);
      continue;
    }
    Mean mean;
    const float* const totals = args.means.totals + index;
    const int stride = args.means.tile_tokens * heads.count;
    if (FewRows && __builtin_expect(source.splits > kSome * sharers, 0)) {
#pragma unroll 1
      for (int split = member; split < source.splits; split += kMany * sharers)
        mean.add<kMany>(means, totals, split, source.splits, sharers, stride, heads.latent);
    } else {
#pragma unroll 1
      for (int split = member; split < source.splits; split += kSome * sharers)
        mean.add<kSome>(means, totals, split, source.splits, sharers, stride, heads.latent);
    }
#pragma unroll 1
    for (int distance = 8; distance < 8 * sharers; distance *= 2) mean.add_lane(distance);
    const float inverse = mean.weight == 0 ? 0 : __fdividef(1, mean.weight);
    Run pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs.at[j] = T::narrow(mean.values[2 * j] * inverse, mean.values[2 * j + 1] * inverse);
    if (exists && member == 0) vector_at<4>(reinterpret_cast<uint32_t*>(merged[row].at + at)) = pairs;
  }
  commit_copies();
  wait_for_copies(0);
  __syncthreads();
}

// Copies rows into the order of the expansion's columns. They stay interleaved.
template <class T>
__device__ __forceinline__ void reorder(const ExqExpansion& expansion, const MergedRow<T>* merged, int rows, T* to) {
  const int columns = expansion.weights.stages * kStage;
#pragma unroll 1
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    const int input = expansion.order[column];
#pragma unroll 1
    for (int row = 0; row < rows; ++row)
      to[row * (columns + 8) + interleaved(column)] = input < 0 ? T{} : merged[row].at[interleaved(input)];
  }
  __syncthreads();
}

template <class T, class Values, bool FewRows>
__global__ void __launch_bounds__(kThreads, FewRows ? 1 : 2) unfold(const __grid_constant__ ExqUnfold args) {
  constexpr int kRowTiles = FewRows ? 1 : 2, kRows = 8 * kRowTiles;
  let_next_kernel_start();
  __shared__ MergedRow<T> merged[kRows];
  __shared__ Vector<float, kTile + 4> sums[kWarps][kRows];
  __shared__ Source sources[EXQ_UNFOLDED_ROWS];
  const int tiles = *args.means.tile_count;
  const ExqLatentHeads& heads = args.heads;
  const ExqExpansion& expansion = args.expansion;
  const int warp = uniform_warp_index(), each = tile_warps(args), stages = expansion.weights.stages, head = blockIdx.y;
  const int tile = blockIdx.x * (kWarps / each) + warp / each, stage = warp % each;
  const int first_row = blockIdx.z * args.block_rows, all_rows = min(args.block_rows, args.rows - first_row);
  const int first_value = head * (heads.plain + heads.value) + heads.plain;
  const bool has_tile = kTile * tile < heads.value;
  const int own_row = (32 * stage + lane_index()) / 8, in_tile = lane_index() % 8 * 4, output = kTile * tile + in_tile;
  const T* const biases = static_cast<const T*>(expansion.weights.parts[0].bias);
  const Vector<T, 4> bias = biases && has_tile ? vector_at<4>(biases + first_value + output) : Vector<T, 4>{};

  // Columns that do not exist get weights of zero, and read others' values.
  T* const operand = expansion.order ? reinterpret_cast<T*>(dynamic_shared()) : merged[0].at;
  const int columns = expansion.order ? stages * kStage : heads.latent, at_once = expansion.order ? 8 : kRows;
  const int stride = (expansion.order ? columns : EXQ_MAX_LATENT) + 8;
  Run weights[kChunks][4] = {};
  if (expansion.is_scratch) wait_for_previous_kernel();
  if (has_tile && stage < stages) {
    const Stage<T, Values> decoded(expansion, first_value / kTile + tile, stage);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      if (stage * kStage + i / 4 * kChunk < columns) weights[i / 4][i % 4] = decoded.at(i / 4, i % 4);
    }
  }
  find_sources(args.means, tiles, sources, args.first_row + first_row, all_rows);
  wait_for_previous_kernel();

#pragma unroll 1
  for (int done = 0; done < all_rows; done += at_once) {
    const int rows = min(at_once, all_rows - done);
    const int64_t first = int64_t(first_row + done) * heads.count + head;
    merge<FewRows>(args, merged, sources + done, rows, head);
    if (__builtin_expect(args.merged && blockIdx.x == 0, 0)) {
#pragma unroll 1
      for (int i = threadIdx.x; i < 64 * rows; i += kThreads) {
        T* const to = static_cast<T*>(args.merged) + (first + i / 64 * heads.count) * heads.latent;
        if (const int at = i % 64 * 8; at < heads.latent) vector_at<8>(to + at) = vector_at<8>(merged[i / 64].at + at);
      }
    }
    if (__builtin_expect(expansion.order != nullptr, 0)) reorder(expansion, merged, rows, operand);

    // The weights are the A operand, as in the narrow matmul. Loading matrices undoes the rows' interleaving.
#pragma unroll
    for (int row = 0; row < kRows; row += 8) {
      if (row >= rows) break;
      const T* const from = operand + min(row + lane_index() % 8, rows - 1) * stride + lane_index() / 8 * 8;
      float own[2][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        uint32_t x[4];
        load_matrices<false>(x, from + min(stage * kStage + chunk * kChunk, columns - kChunk));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Run &even = weights[chunk][i % 2 * 2], &odd = weights[chunk][i % 2 * 2 + 1];
          const int j = i / 2 * 2;
          T::mma(own[i % 2], {even.at[j], odd.at[j], even.at[j + 1], odd.at[j + 1]}, x[j], x[j + 1]);
        }
      }
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        float* const to = sums[warp][row + 2 * (lane_index() % 4) + odd].at + lane_index() / 4 * 4;
        vector_at<4>(to) = {own[0][odd], own[0][2 + odd], own[1][odd], own[1][2 + odd]};
      }
    }
    __syncthreads();

    if (own_row >= rows || !has_tile) continue;
    Vector<float, 4> total = {to_float(bias.at[0]), to_float(bias.at[1]), to_float(bias.at[2]), to_float(bias.at[3])};
#pragma unroll 1
    for (int other = warp - stage; other < warp - stage + each; other += kUsualStages) {
#pragma unroll
      for (int i = 0; i < kUsualStages; ++i) {
        const Vector<float, 4> part = vector_at<4>(sums[other + i][own_row].at + in_tile);
#pragma unroll
        for (int j = 0; j < 4; ++j) total.at[j] += part.at[j];
      }
    }
    T* const out = static_cast<T*>(args.out) + (first + own_row * heads.count) * heads.value + output;
    *reinterpret_cast<uint2*>(out) = {T::narrow(total.at[0], total.at[1]), T::narrow(total.at[2], total.at[3])};
  }
}

}  // namespace
}  // namespace exq::latent

int exq_latent_unfold(const ExqQueue* queue, const ExqUnfold* args) {
  using namespace exq;
  using namespace exq::latent;
  const ExqLatentHeads& heads = args->heads;
  const dim3 blocks(ceil_div(heads.value, block_outputs(*args)), heads.count, ceil_div(args->rows, args->block_rows));
  const int reordered_bytes = 8 * 2 * (args->expansion.weights.stages * kStage + 8);
  return with_values(heads.dtype, args->expansion, [&](auto type, auto decoding) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(type);
      constexpr int kPercent = decltype(percent)::value;
      const Grid grid{blocks, kThreads, args->expansion.order ? reordered_bytes : 0};
      return launch<unfold<T, typename decltype(decoding)::Type, kPercent != kAllShared>, kPercent>(*queue, grid,
                                                                                                    *args);
    });
  });
}
