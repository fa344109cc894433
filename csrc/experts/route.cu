// From a token's logits to its experts and their weights, and from all tokens' choices to batches.
#include "experts/choices.cuh"

namespace exq::experts {
namespace {

constexpr int kMost = EXQ_MAX_EXPERTS;
constexpr int kRouteWarps = 4;

// An integer that sorts as the float does, NaNs included, and is never 0.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

__device__ float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The place of the first greatest key, which becomes 0. A lane touches only every 32nd key.
__device__ __forceinline__ int take_best(uint32_t* keys, int count) {
  uint32_t best = 0, place = 0;
#pragma unroll 4
  for (int i = lane_index(); i < count; i += 32) {
    if (const uint32_t key = keys[i]; key > best) best = key, place = i;
  }
  place = ~warp_max(best == warp_max(best) ? ~place : 0);
  if (place % 32 == lane_index()) keys[place] = 0;
  return place;
}

__device__ void drop_groups(const ExqRoute& args, uint32_t* keys, uint32_t* group_keys) {
  const int size = args.experts / args.groups;
  __syncwarp();
#pragma unroll 1
  for (int group = lane_index(); group < args.groups; group += 32) {
    uint32_t best = 0, second = 0;
    for (int i = group * size; i < (group + 1) * size; ++i)
      second = max(second, min(best, keys[i])), best = max(best, keys[i]);
    group_keys[group] = key_of(value_of(best) + value_of(second));
  }
#pragma unroll 1
  for (int kept = 0; kept < args.kept_groups; ++kept) take_best(group_keys, args.groups);
  __syncwarp();
#pragma unroll 1
  for (int expert = lane_index(); expert < args.experts; expert += 32) {
    if (group_keys[expert / size]) keys[expert] = key_of(-INFINITY);
  }
  __syncwarp();
}

// A warp takes a token.
template <class T>
__global__ void __launch_bounds__(32 * kRouteWarps) route(const __grid_constant__ ExqRoute args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x * kRouteWarps + warp_index();
  const int lane = lane_index(), count = args.experts;
  if (row >= args.rows) return;
  uint32_t *const keys = reinterpret_cast<uint32_t*>(dynamic_shared()) + 3 * count * warp_index(),
                  *const chosen = keys + count;
  float* const logits = reinterpret_cast<float*>(chosen + count);
#pragma unroll 1
  for (int expert = lane; expert < count; expert += 32)
    logits[expert] = args.preferences ? read_float<T>(args.preferences, args.preferences_dtype, expert) : 0;
  const bool is_filler = args.slots && args.slots[row * args.slots_stride] < 0;
  wait_for_previous_kernel();

  auto sigmoid = [](float logit) { return 1 / (1 + expf(-logit)); };
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = lane; first < count; first += 32 * kAtOnce) {
    float own[kAtOnce];
    auto read = [&](int dtype) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        own[i] = read_float<T>(args.logits, dtype, row * args.logits_stride + min(first + 32 * i, count - 1));
    };
    args.logits_dtype == EXQ_F32 ? read(EXQ_F32) : read(EXQ_F16);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int expert = first + 32 * i;
      if (expert >= count) break;
      const float logit = args.logit_scale * own[i];
      keys[expert] = key_of(logits[expert] + (args.sigmoid ? sigmoid(logit) : logit)), logits[expert] = logit;
    }
  }
  if (args.kept_groups < args.groups) drop_groups(args, keys, chosen);
#pragma unroll 1
  for (int rank = 0; rank < args.k; ++rank) {
    if (const int expert = take_best(keys, count); lane == 0) chosen[rank] = expert;
  }
  __syncwarp();

  const float top = logits[chosen[0]];
  auto weight_of = [&](int expert) { return args.sigmoid ? sigmoid(logits[expert]) : expf(logits[expert] - top); };
  float total = 0;
#pragma unroll 1
  for (int i = lane; i < (args.normalises ? args.k : count); i += 32) total += weight_of(args.normalises ? chosen[i] : i);
  total = args.normalises || !args.sigmoid ? warp_reduce(total, Add()) + 1e-20f : 1;
#pragma unroll 1
  for (int rank = lane; rank < args.k; rank += 32) {
    const int expert = chosen[rank];
    const float scale = args.expert_scales ? read_float<T>(args.expert_scales, args.expert_scales_dtype, expert) : 1;
    args.choices[row * args.k + rank] = is_filler ? -1 : expert;
    args.weights[row * args.k + rank] = weight_of(expert) / total * scale * args.weight_scale;
  }
}

// Calls `visit(choice, expert)` for the thread's share.
template <class Visit>
__device__ __forceinline__ void for_each_choice(const ExqChoices& choices, Visit visit) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < choices.count; first += kAtOnce * blockDim.x) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) experts[i] = expert_of(choices, min(int(first + i * blockDim.x), choices.count - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int choice = first + i * blockDim.x; choice < choices.count) visit(choice, experts[i]);
    }
  }
}

// One block sorts by counting. The order within an expert varies, but a row's result does not depend on its place.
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
  const int warps = args->rows < kRouteWarps ? args->rows : kRouteWarps;
  const Grid grid{dim3(ceil_div(args->rows, kRouteWarps)), 32 * warps, 3 * 4 * args->experts * warps};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<route<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_batch_choices(const ExqQueue* queue, const ExqChoices* args) {
  const int threads = args->count > kMost || args->expert_count > kMost / 4 ? kMost : kMost / 4;
  return launch<batch_choices>(*queue, {dim3(1), threads}, *args);
}
