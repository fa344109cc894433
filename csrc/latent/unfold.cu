// Merges each head's means of latents over the splits of its context, and multiplies by the expansion's value rows.
//
// A block takes one head, four tiles of its outputs, and some rows. Each warp decodes one stage of one tile into
// registers while the previous kernel runs. The block then merges 16 rows at a time into shared memory. With more than
// four stages, a block takes two tiles. Blocks are large so that few read each mean, and so that they leave whole
// multiprocessors to the next kernel.
#include "attention/softmax.cuh"
#include "latent/expansion.cuh"

namespace exq::latent {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kRows = 16;

template <class T>
using MergedRow = Vector<T, EXQ_MAX_LATENT + 8>;  // It is padded against bank conflicts.

// Where a row's means are: the first split's row in ExqLatentMeans, and the number of splits.
struct Source {
  int first, splits;
};

template <class T>
struct Shared {
  MergedRow<T> merged[kRows];
  Vector<float, kTile + 4> sums[kWarps][kRows];
  Source sources[EXQ_UNFOLDED_ROWS];
};

__host__ __device__ inline int tile_warps(const ExqUnfold& args) {
  constexpr int kUsual = kWarps * kTile / EXQ_UNFOLDED_OUTPUTS;
  return args.expansion.weights.stages <= kUsual ? kUsual : EXQ_LATENT_STAGES;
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

  // Adds every `step`-th of `splits` means, from `split` on. Their rows are `stride` apart.
  template <class T>
  __device__ __forceinline__ void add(const T* means, const float* totals, int split, int splits, int step, int stride,
                                      int latent) {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (; split < splits; split += kAtOnce * step) {
      Run pairs[kAtOnce] = {};
      float logs[kAtOnce], new_top = top;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int own = split + i * step;
        if (own < splits) pairs[i] = vector_at<4>(reinterpret_cast<const uint32_t*>(means + own * stride * latent));
        logs[i] = own < splits ? totals[own * stride] : -INFINITY;
      }
#pragma unroll
      for (float log : logs) new_top = fmaxf(new_top, log);
      rescale(new_top);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float factor = exp2f(logs[i] - top);
        weight += factor;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = T::widen(pairs[i].at[j]);
          values[2 * j] += factor * pair.x, values[2 * j + 1] += factor * pair.y;
        }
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

// A warp has 32 values of every row. Its eight quads take different rows, or share the splits of a few.
template <class T>
__device__ __forceinline__ void merge(const ExqUnfold& args, MergedRow<T>* merged, const Source* sources, int rows,
                                      int head) {
  const ExqLatentHeads& heads = args.heads;
  const int shift = rows == 1 ? 3 : rows == 2 ? 2 : rows <= 4, sharers = 1 << shift;
  const int group = lane_index() / 4, at = 32 * warp_index() + lane_index() % 4 * 8;
#pragma unroll 1
  for (int first = 0; first < rows; first += 8) {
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
    mean.add(means, args.means.totals + index, member, source.splits, sharers, args.means.tile_tokens * heads.count,
             heads.latent);
#pragma unroll 1
    for (int distance = 4; distance < 4 * sharers; distance *= 2) mean.add_lane(distance);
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

// Returns row `first + q`'s values for columns 8t to 8t + 7 of a chunk. Loading matrices undoes the interleaving.
template <class T>
__device__ __forceinline__ Run read_chunk(const MergedRow<T>* merged, int first, int rows, int column,
                                          const int32_t* order) {
  const int lane = lane_index();
  Run pairs = {};
  if (!order)
    return load_matrices<false>(pairs.at, merged[min(first + lane % 8, rows - 1)].at + column + lane / 8 * 8), pairs;
  const Vector<int32_t, 8> inputs = vector_at<8>(order + column + 8 * (lane % 4));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (inputs.at[i] >= 0)
      pairs.at[i / 2] |= uint32_t(merged[min(first + lane / 4, rows - 1)].at[interleaved(inputs.at[i])].bits)
                         << i % 2 * 16;
  }
  return pairs;
}

template <class T, class Values, int SharedPercent>
__global__ void __launch_bounds__(kThreads, 1) unfold(const __grid_constant__ ExqUnfold args) {
  let_next_kernel_start();
  MARK(0)
  auto& [merged, sums, sources] = *reinterpret_cast<Shared<T>*>(dynamic_shared());
  const int tiles = *args.means.tile_count;
  prefetch_to_l2(args.means.tiles);
  const ExqLatentHeads& heads = args.heads;
  const ExqExpansion& expansion = args.expansion;
  const int warp = uniform_warp_index(), each = tile_warps(args), stages = expansion.weights.stages, head = blockIdx.y;
  const int tile = blockIdx.x * (kWarps / each) + warp / each, stage = warp % each;
  const int first_row = blockIdx.z * args.block_rows, all_rows = min(args.block_rows, args.rows - first_row);
  const int first_value = head * (heads.plain + heads.value) + heads.plain;
  const bool has_tile = kTile * tile < heads.value, multiplies = has_tile && stage < stages;

  Run weights[kChunks][4] = {};
  if (expansion.is_scratch) wait_for_previous_kernel();
  if (multiplies) {
    decode<T, Values>(expansion, first_value / kTile + tile, stage,
                      [&](int chunk, int i, Run pairs) { weights[chunk][i] = pairs; });
  }
  find_sources(args.means, tiles, sources, args.first_row + first_row, all_rows);
  MARK(1)
  wait_for_previous_kernel();
  MARK(2)

#pragma unroll 1
  for (int done = 0; done < all_rows; done += kRows) {
    const int rows = min(kRows, all_rows - done);
    const int64_t first = int64_t(first_row + done) * heads.count + head;
    merge(args, merged, sources + done, rows, head);
    MARK(3)
    if (args.merged && blockIdx.x == 0) {
      for (int row = warp; row < rows; row += kWarps) {
        T* const to = static_cast<T*>(args.merged) + (first + row * heads.count) * heads.latent;
        for (int at = 8 * lane_index(); at < heads.latent; at += 256)
          vector_at<8>(to + at) = vector_at<8>(merged[row].at + at);
      }
    }

    // Column q of mma i is output 4q + i, so lane 4q + t gets outputs 8t to 8t + 7 of rows q and q + 8.
    float own[4][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = stage * kStage + chunk * kChunk;
      if (!multiplies || (!expansion.order && column >= heads.latent)) break;
      const Run low = read_chunk(merged, 0, rows, column, expansion.order);
      const Run high = rows > 8 ? read_chunk(merged, 8, rows, column, expansion.order) : low;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int j = i / 4 * 2;
        const Run& right = weights[chunk][i % 4];
        T::mma(own[i % 4], {low.at[j], high.at[j], low.at[j + 1], high.at[j + 1]}, right.at[j], right.at[j + 1]);
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      float* const to = sums[warp][r / 2 * 8 + lane_index() / 4].at + 8 * (lane_index() % 4) + r % 2 * 4;
      vector_at<4>(to) = {own[0][r], own[1][r], own[2][r], own[3][r]};
    }
    __syncthreads();

    MARK(4)
    const int row = (32 * stage + lane_index()) / 8, in_tile = lane_index() % 8 * 4, output = kTile * tile + in_tile;
    if (row >= rows || !has_tile) continue;
    Vector<float, 4> total = {};
    for (int other = warp - stage; other < warp - stage + stages; ++other) {
      const Vector<float, 4> part = vector_at<4>(sums[other][row].at + in_tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    if (const T* const bias = static_cast<const T*>(expansion.weights.parts[0].bias)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += to_float(bias[first_value + output + i]);
    }
    T* const out = static_cast<T*>(args.out) + (first + row * heads.count) * heads.value + output;
    *reinterpret_cast<uint2*>(out) = {T::narrow(total.at[0], total.at[1]), T::narrow(total.at[2], total.at[3])};
  }
  MARK(5)
}

}  // namespace
}  // namespace exq::latent

int exq_latent_unfold(const ExqQueue* queue, const ExqUnfold* args) {
  using namespace exq;
  using namespace exq::latent;
  const ExqLatentHeads& heads = args->heads;
  const dim3 blocks(ceil_div(heads.value, block_outputs(*args)), heads.count, ceil_div(args->rows, args->block_rows));
  return with_values(heads.dtype, args->expansion, [&](auto type, auto decoding) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(type);
      constexpr int kPercent = decltype(percent)::value;
      const Grid grid{blocks, kThreads, sizeof(Shared<T>)};
      return launch<unfold<T, typename decltype(decoding)::Type, kPercent>, kPercent>(*queue, grid, *args);
    });
  });
}
