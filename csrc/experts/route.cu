// Routing. `route` turns a token's logits into its experts and their weights, with a block for each token.
// `batch_choices` sorts all tokens' choices by expert and cuts them into batches, in a single block.
#include "experts/terms.cuh"

namespace exq::experts {
namespace {

constexpr int kMost = EXQ_MAX_EXPERTS;

// Returns the rank of this thread's value among the first `count` threads, from the greatest down. A rank from `wanted`
// on is not exact. Values are compared as integers, which orders even NaNs, so every rank is taken once.
__device__ int rank_among(float value, int count, int wanted) {
  __shared__ __align__(16) int keys[kMost], finalists[kMost];
  const int bits = __float_as_uint(value + 0.0f), own = threadIdx.x;
  const int key = keys[own] = own < count ? max(bits ^ (bits >> 31 & 0x7fffffff), INT32_MIN + 2) : INT32_MIN + 1;
  __syncwarp();
  const int in_warp = place_among(keys + 32 * warp_index(), 32, lane_index()), each = min(32, (wanted + 3) & -4);
  if (in_warp < each) finalists[warp_index() * each + in_warp] = key;
  __syncthreads();
  return in_warp < each ? place_among(finalists, blockDim.x / 32 * each, warp_index() * each + in_warp) : kMost;
}

__device__ bool is_in_kept_group(const ExqRoute& args, float preference) {
  __shared__ float preferences[kMost];
  __shared__ bool is_kept[kMost];
  const int size = args.experts / args.groups, own = threadIdx.x;
  preferences[own] = preference;
  __syncthreads();
  float best = -INFINITY, second = -INFINITY;
  for (int i = 0; own < args.groups && i < size; ++i) {
    const float value = preferences[own * size + i];
    second = fmaxf(second, fminf(best, value)), best = fmaxf(best, value);
  }
  is_kept[own] = rank_among(args.sigmoid ? best + second : best, args.groups, args.kept_groups) < args.kept_groups;
  __syncthreads();
  return is_kept[own / size];
}

// Returns a logit, with the router's adapters added. It loads the first band of B, then waits for the previous kernel.
template <class T>
__device__ __forceinline__ float logit_of(const ExqRoute& args, int row, int expert) {
  uint32_t pairs[1][kBand / 2];
  auto read_band = [&](const ExqExpertTerm& term, int rank) {
    SecondFactor(term, 0).read<T, kBand>(pairs, {expert}, rank, term.rank);
  };
  if (args.terms[0].rank) read_band(args.terms[0], 0);
  wait_for_previous_kernel();
  const float logit = read_float<T>(args.logits, args.logits_dtype, row * args.logits_stride + expert);
  float more = 0;
#pragma unroll 1
  for (int number = 0; number < EXQ_EXPERT_TERMS && args.terms[number].rank; ++number) {
    const ExqExpertTerm& term = args.terms[number];
#pragma unroll 1
    for (int rank = 0; rank < term.rank; rank += kBand) {
      const T* const low = low_of<T>(term, row) + rank;
      const Vector<T, 8> lows[2] = {vector_at<8>(low), rank + 8 < term.rank ? vector_at<8>(low + 8) : Vector<T, 8>{}};
      if (number || rank) read_band(term, rank);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kBand; i += 2) {
        const float2 pair = T::widen(pairs[0][i / 2]);
        sum += pair.x * to_float(lows[i / 8].at[i % 8]) + pair.y * to_float(lows[i / 8].at[i % 8 + 1]);
      }
      more += term.scale * sum;
    }
  }
  return logit + more;
}

// A block takes a token, and a thread an expert.
template <class T>
__global__ void __launch_bounds__(kMost) route(const __grid_constant__ ExqRoute args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int expert = min(int(threadIdx.x), args.experts - 1);
  float preference = args.preferences ? read_float<T>(args.preferences, args.preferences_dtype, expert) : 0;
  const float scale = args.expert_scales ? read_float<T>(args.expert_scales, args.expert_scales_dtype, expert) : 1;
  const bool is_filler = args.slots && args.slots[row * args.slots_stride] < 0;
  const float logit = args.logit_scale * logit_of<T>(args, row, expert);
  float weight = args.sigmoid ? 1 / (1 + expf(-logit)) : logit;
  preference += weight;
  if (args.kept_groups < args.groups && !is_in_kept_group(args, preference)) preference = -INFINITY;
  const int rank = rank_among(preference, args.experts, args.k);

  __shared__ float top;
  if (rank == 0) top = logit;
  __syncthreads();
  if (!args.sigmoid) weight = expf(logit - top);
  const float total =
      block_reduce((args.normalises ? rank < args.k : threadIdx.x < args.experts) ? weight : 0.0f, Add());
  if (args.normalises || !args.sigmoid) weight /= total + 1e-20f;
  if (rank >= args.k) return;
  args.choices[row * args.k + rank] = is_filler ? -1 : expert;
  args.weights[row * args.k + rank] = weight * scale * args.weight_scale;
}

// This is a counting sort. The order within an expert varies, but a row's result does not depend on its place.
__global__ void __launch_bounds__(kMost) batch_choices(const __grid_constant__ ExqChoices args) {
  let_next_kernel_start();
  __shared__ int counts[kMost], next_places[kMost], used_batches, next_unchosen;
  const int own = threadIdx.x, height = args.batch_rows;
  counts[own] = 0;
  wait_for_previous_kernel();
  __syncthreads();
  for_each_choice(args, [&](int, int expert) {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  __syncthreads();
  if (own < args.expert_count) {
    const int shift = __ffs(height) - 1;
    int place = 0, batch = 0;
#pragma unroll 8
    for (int other = 0; other < own; ++other) place += counts[other], batch += (counts[other] + height - 1) >> shift;
    next_places[own] = place;
    for (int done = 0; done < counts[own]; done += height)
      args.batches[batch++] = {own, place + done, min(height, counts[own] - done)};
    if (own == args.expert_count - 1) used_batches = batch, next_unchosen = place + counts[own];
  }
  __syncthreads();
  for (int batch = used_batches + own; batch < args.batch_count; batch += blockDim.x) args.batches[batch] = {};
  for_each_choice(args, [&](int choice, int expert) {
    args.sorted[atomicAdd(expert < 0 ? &next_unchosen : next_places + expert, 1)] = choice;
  });
}

}  // namespace
}  // namespace exq::experts

using namespace exq;
using namespace exq::experts;

int exq_route(const ExqQueue* queue, const ExqRoute* args) {
  const Grid grid{dim3(args->rows), int(32 * ceil_div(args->experts, 32))};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<route<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_batch_choices(const ExqQueue* queue, const ExqChoices* args) {
  const int threads = args->count > kMost || args->expert_count > kMost / 4 ? kMost : kMost / 4;
  return launch<batch_choices>(*queue, {dim3(1), threads}, *args);
}
