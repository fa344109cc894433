// The softmax between cuBLAS's products in attention that is computed in blocks of queries, and its backward.
// A block takes one head of one query, which is one row of the scores. It reads only the scores that the query sees.
#include <float.h>

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "training/exq_training.h"

namespace exq {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;

// Tells which columns a block's query sees. Shared memory gets a bit for each group of its sequence.
struct Sight {
  int first, end;
  uint64_t reciprocal = 0;  // 2^32 over a group's tokens, or 0 if nothing was chosen

  __device__ Sight(const ExqBlockScores& args, int query) {
    first = args.firsts[query] - args.first_key, end = args.ends[query] - args.first_key;
    const int whole = args.groups ? (end - first) / args.group_tokens : 0;
    if (whole <= args.chosen) return;
    reciprocal = ceil_div(int64_t(1) << 32, args.group_tokens);
    for (int word = threadIdx.x; word <= whole / 32; word += kThreads) bits()[word] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i <= args.chosen; i += kThreads) {
      const unsigned group = i < args.chosen ? args.groups[int64_t(query) * args.chosen + i] : whole;
      if (group <= whole) atomicAdd(bits() + group / 32, int(1u << group % 32));  // No group comes twice.
    }
    __syncthreads();
  }

  static __device__ int* bits() { return reinterpret_cast<int*>(dynamic_shared()); }

  __device__ bool has(int column) const {
    if (column < first || column >= end) return false;
    const unsigned group = (column - first) * reciprocal >> 32;
    return !reciprocal || bits()[group / 32] >> group % 32 & 1;
  }
};

// Calls `use(column, score, weight's gradient)` for each column from `first` to `end`. A hidden score is -infinity.
template <bool IsBackward, class Use>
__device__ void for_each_score(const ExqBlockScores& args, const Sight& sight, int first, int end, Use use) {
  const int64_t row = int64_t(blockIdx.x) * args.keys;
  for (int start = first + threadIdx.x; start < end; start += kLoads * kThreads) {
    float products[kLoads], grads[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = start + i * kThreads;
      const bool is_seen = sight.has(column);
      products[i] = is_seen ? args.products[row + column] : -INFINITY;
      grads[i] = IsBackward && is_seen ? args.weight_grads[row + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      float score = products[i] * args.scale;
      if (args.cap && products[i] != -INFINITY) score = args.cap * tanhf(score / args.cap);
      if (start + i * kThreads < end) use(start + i * kThreads, score, grads[i]);
    }
  }
}

__device__ float log_sum_exp(const ExqBlockScores& args, const Sight& sight) {
  __shared__ float of_warp[kThreads / 32];
  float most = -FLT_MAX, sum = 0;
  for_each_score<false>(args, sight, sight.first, sight.end, [&](int, float score, float) {
    const float lesser = __expf(-fabsf(score - most));
    sum = score > most ? sum * lesser + 1 : sum + lesser, most = fmaxf(most, score);
  });
  float overall = warp_reduce(most, Max());
  if (lane_index() == 0) of_warp[warp_index()] = overall;
  __syncthreads();
  for (float each : of_warp) overall = fmaxf(overall, each);
  return overall + logf(block_reduce(sum * __expf(most - overall), Add()));
}

template <class T, bool IsBackward>
__global__ void __launch_bounds__(kThreads) softmax(const __grid_constant__ ExqBlockScores args) {
  wait_for_previous_kernel();
  const int query = args.first_query + blockIdx.x / args.group % args.queries;
  const int head = blockIdx.x / args.group / args.queries * args.group + blockIdx.x % args.group;
  const int64_t row = int64_t(blockIdx.x) * args.keys, own = int64_t(query) * args.kv_heads * args.group + head;
  const Sight sight(args, query);
  const float total = IsBackward ? args.totals[own] : log_sum_exp(args, sight);
  if (!IsBackward && threadIdx.x == 0) args.totals[own] = total;
  float mean = 0;  // of the weights' gradients, under the weights
  if (IsBackward) {
    const T *grad = static_cast<const T*>(args.grad) + own * args.size, *out = static_cast<const T*>(args.out);
    for (int i = threadIdx.x; i < args.size; i += kThreads)
      mean += to_float(grad[i]) * to_float(out[own * args.size + i]);
    mean = block_reduce(mean, Add());
  }
  for_each_score<IsBackward>(args, sight, 0, args.keys, [&](int column, float score, float weight_grad) {
    const float weight = __expf(score - total);
    static_cast<T*>(args.weights)[row + column] = from_float<T>(weight);
    if (!IsBackward) return;
    const float slope = args.cap && weight ? 1 - (score / args.cap) * (score / args.cap) : 1;
    static_cast<T*>(args.product_grads)[row + column] =
        from_float<T>(weight * (weight_grad - mean) * slope * args.scale);
  });
}

}  // namespace
}  // namespace exq

int exq_block_softmax(const ExqQueue* queue, const ExqBlockScores* args) {
  using namespace exq;
  const int bit_bytes = args->groups ? 4 * (args->keys / args->group_tokens / 32 + 1) : 0;
  const Grid grid{dim3(args->kv_heads * args->queries * args->group), kThreads, bit_bytes};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return args->grad ? launch<softmax<T, true>>(*queue, grid, *args) : launch<softmax<T, false>>(*queue, grid, *args);
  });
}
