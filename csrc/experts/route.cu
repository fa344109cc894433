// From a token's hidden state to its experts and their weights, and from all tokens' choices to batches.
#include "experts/choices.cuh"

namespace exq::experts {
namespace {

constexpr int kMost = EXQ_MAX_EXPERTS;
constexpr int kScoreWarps = 4, kScoreRows = 4;

template <class T>
__device__ Vector<float, 8> read_floats(const void* values, int dtype, int64_t first) {
  if (dtype == EXQ_F32) return vector_at<8>(static_cast<const float*>(values) + first);
  const Vector<T, 8> narrow = vector_at<8>(static_cast<const T*>(values) + first);
  Vector<float, 8> wide;
#pragma unroll
  for (int i = 0; i < 8; ++i) wide.at[i] = to_float(narrow.at[i]);
  return wide;
}

// A warp takes one expert and a few tokens. The sums stay in fp32, as rounding them would change some choices.
template <class T>
__global__ void __launch_bounds__(32 * kScoreWarps) score(const __grid_constant__ ExqScore args) {
  let_next_kernel_start();
  const int expert = blockIdx.y * kScoreWarps + warp_index(), inputs = args.input.inputs;
  const int first_row = blockIdx.x * kScoreRows, rows = min(kScoreRows, args.rows - first_row);
  const bool is_gate = expert == args.experts, works = expert < args.experts || (is_gate && args.gate);
  const void* weight = is_gate ? args.gate : args.weight;
  const int dtype = is_gate ? args.input.dtype : args.weight_dtype, bytes = dtype == EXQ_F32 ? 4 : 2;
  const int64_t first = is_gate ? 0 : int64_t(expert) * inputs;
  for (int at = 128 * lane_index(); works && at < inputs * bytes; at += 128 * 32)
    prefetch_to_l2(static_cast<const char*>(weight) + first * bytes + at);
  wait_for_previous_kernel();
  if (!works) return;

  float sums[kScoreRows] = {};
#pragma unroll 4
  for (int column = 8 * lane_index(); column < inputs; column += 8 * 32) {
    const Vector<float, 8> weights = read_floats<T>(weight, dtype, first + column);
#pragma unroll
    for (int row = 0; row < kScoreRows; ++row) {
      if (row >= rows) break;
      const Vector<T, 8> x = vector_at<8>(row_of<T>(args.input, first_row + row) + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[row] += weights.at[i] * to_float(x.at[i]);
    }
  }
  float own = 0;
#pragma unroll
  for (int row = 0; row < kScoreRows; ++row) {
    const float sum = warp_reduce(sums[row], Add());
    if (row == lane_index()) own = sum;
  }
  if (lane_index() >= rows) return;
  const int row = first_row + lane_index();
  if (!is_gate) own += expand<T>(args.terms, row, 0, expert);
  if (!is_gate && args.bias) own += read_float<T>(args.bias, args.bias_dtype, expert);
  args.out[int64_t(row) * (args.experts + 1) + expert] = own;
}

// The place of this thread's value among those of the first `count` threads, from the greatest down. As integers even
// NaNs are in order, so every place is taken once.
__device__ int rank_among(float value, int count) {
  __shared__ int keys[kMost];
  const int bits = __float_as_uint(value + 0.0f), key = bits ^ (bits >> 31 & 0x7fffffff), own = threadIdx.x;
  __syncthreads();
  keys[own] = key;
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) rank += keys[other] > key || (keys[other] == key && other < own);
  return own < count ? rank : kMost;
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
  is_kept[own] = rank_among(best + second, args.groups) < args.kept_groups;
  __syncthreads();
  return is_kept[own / size];
}

// A block takes a token, and a thread an expert.
template <class T>
__global__ void __launch_bounds__(kMost) route(const __grid_constant__ ExqRoute args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int expert = min(int(threadIdx.x), args.experts - 1);
  float preference = args.preferences ? read_float<T>(args.preferences, args.preferences_dtype, expert) : 0;
  const float scale = args.expert_scales ? read_float<T>(args.expert_scales, args.expert_scales_dtype, expert) : 1;
  wait_for_previous_kernel();
  const bool is_filler = args.slots && args.slots[row * args.slots_stride] < 0;
  const float logit =
      args.logit_scale * read_float<T>(args.logits, args.logits_dtype, row * args.logits_stride + expert);
  float weight = args.sigmoid ? 1 / (1 + expf(-logit)) : logit;
  preference += weight;
  if (args.kept_groups < args.groups && !is_in_kept_group(args, preference)) preference = -INFINITY;
  const int rank = rank_among(preference, args.experts);

  __shared__ float top;
  if (rank == 0) top = logit;
  __syncthreads();
  if (!args.sigmoid) weight = expf(logit - top);
  const float total = block_reduce(rank < (args.normalises ? args.k : args.experts) ? weight : 0.0f, Add());
  if (args.normalises || !args.sigmoid) weight /= total + 1e-20f;
  if (rank >= args.k) return;
  args.choices[row * args.k + rank] = is_filler ? -1 : expert;
  args.weights[row * args.k + rank] = weight * scale * args.weight_scale;
}

// One block sorts by counting. The order within an expert varies, but a row's result does not depend on its place.
__global__ void __launch_bounds__(kMost) batch_choices(const __grid_constant__ ExqChoices args) {
  let_next_kernel_start();
  __shared__ int counts[kMost], next_places[kMost], used_batches;
  const int own = threadIdx.x, height = args.batch_rows;
  counts[own] = 0;
  wait_for_previous_kernel();
  __syncthreads();
  for (int choice = own; choice < args.count; choice += blockDim.x) {
    if (const int expert = expert_of(args, choice); expert >= 0) atomicAdd(counts + expert, 1);
  }
  __syncthreads();
  if (own < args.expert_count) {
    const int shift = __ffs(height) - 1;
    int place = 0, batch = 0;
#pragma unroll 8
    for (int other = 0; other < own; ++other) place += counts[other], batch += (counts[other] + height - 1) >> shift;
    next_places[own] = place;
    for (int done = 0; done < counts[own]; done += height)
      args.batches[batch++] = {own, place + done, min(height, counts[own] - done)};
    if (own == args.expert_count - 1) used_batches = batch;
  }
  __syncthreads();
  for (int batch = used_batches + own; batch < args.batch_count; batch += blockDim.x) args.batches[batch] = {};
  for (int choice = own; choice < args.count; choice += blockDim.x) {
    if (const int expert = expert_of(args, choice); expert >= 0)
      args.sorted[atomicAdd(next_places + expert, 1)] = choice;
  }
}

}  // namespace
}  // namespace exq::experts

using namespace exq;
using namespace exq::experts;

int exq_score(const ExqQueue* queue, const ExqScore* args) {
  const Grid grid{dim3(ceil_div(args->rows, kScoreRows), ceil_div(args->experts + 1, kScoreWarps)), 32 * kScoreWarps};
  return with_dtype(args->input.dtype, [&](auto dtype) { return launch<score<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_route(const ExqQueue* queue, const ExqRoute* args) {
  const Grid grid{dim3(args->rows), int(32 * ceil_div(args->experts, 32))};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<route<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_batch_choices(const ExqQueue* queue, const ExqChoices* args) {
  const int threads = args->count > kMost || args->expert_count > kMost / 4 ? kMost : kMost / 4;
  return launch<batch_choices>(*queue, {dim3(1), threads}, *args);
}
