// The passes over the choices' rows around the matmuls: an adapter's first factor, act-order, and the weighted sum.
#include "experts/choices.cuh"

namespace exq::experts {
namespace {

constexpr int kThreads = 256, kFewestThreads = 32;
constexpr int kFewChoices = 256;

// A block takes one rank of one choice, or for many choices one rank in each of its warps. Like a narrow matmul, it
// lets the next kernel start only once the choices are known.
template <class T, bool ByWarp>
__global__ void __launch_bounds__(kThreads) shrink(const __grid_constant__ ExqExpertShrink args) {
  const ExqExpertTerm& term = args.term;
  const int choice = blockIdx.x, rank = ByWarp ? blockIdx.y * (kThreads / 32) + warp_index() : blockIdx.y;
  const int own = ByWarp ? lane_index() : threadIdx.x, sharing = ByWarp ? 32 : kThreads;
  if (!args.follows) wait_for_previous_kernel();
  let_next_kernel_start();
  const int expert = expert_of(args.choices, choice), inputs = args.input.inputs;
  if (expert < 0 || rank >= term.rank) return wait_for_previous_kernel();
  const T* x = row_of<T>(args.input, choice);
  const int64_t first = expert * term.a_strides[0] + rank * term.a_strides[1];
  if (8 * own < inputs) {
    const int64_t start = first + 8 * own * term.a_strides[2];
    prefetch_to_l2(static_cast<const char*>(term.a) + start * (term.dtype == EXQ_F32 ? 4 : 2));
  }
  wait_for_previous_kernel();
  float sum = 0;
  auto add_eights = [&](auto* a) {
#pragma unroll 4
    for (int at = 8 * own; at < inputs; at += 8 * sharing) {
      const Vector<T, 8> values = vector_at<8>(x + at);
      const auto factors = vector_at<8>(a + first + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += to_float(values.at[i]) * to_float(factors.at[i]);
    }
  };
  if (term.a_strides[2] != 1 || (first | inputs) % 8 || (uintptr_t(x) | uintptr_t(term.a)) % 16) {
#pragma unroll 1
    for (int i = own; i < inputs; i += sharing)
      sum += to_float(x[i]) * read_float<T>(term.a, term.dtype, first + i * term.a_strides[2]);
  } else if (term.dtype == EXQ_F32) {
    add_eights(static_cast<const float*>(term.a));
  } else {
    add_eights(static_cast<const T*>(term.a));
  }
  sum = ByWarp ? warp_reduce(sum, Add()) : block_reduce(sum, Add());
  if (own == 0) term.low[int64_t(choice) * term.rank + rank] = sum;
}

__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ ExqExpertGather args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int choice = args.sorts ? args.choices.sorted[blockIdx.x] : blockIdx.x;
  const uint16_t* x = row_of<uint16_t>(args.input, choice);
  uint16_t* out = static_cast<uint16_t*>(args.out) + int64_t(blockIdx.x) * args.columns;
  if (!args.order) {
#pragma unroll 4
    for (int i = 8 * threadIdx.x; i < args.columns; i += 8 * blockDim.x) vector_at<8>(out + i) = vector_at<8>(x + i);
  } else if (const int expert = expert_of(args.choices, choice); expert >= 0) {
    const int32_t* order = args.order + int64_t(expert) * 2 * args.columns;
#pragma unroll 8
    for (int i = threadIdx.x; i < args.columns; i += blockDim.x) out[i] = order[i] < 0 ? 0 : x[order[i]];
  }
}

// A thread writes 8 adjacent values. It adds in the order of the choices, so that results repeat.
template <class T>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ ExqCombine args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= args.width) return;
  auto read = [&](const void* values, int64_t first) {
    return values ? vector_at<8>(static_cast<const T*>(values) + first + column) : Vector<T, 8>{};
  };
  const int64_t first = int64_t(token) * args.width;
  const Vector<T, 8> shared = read(args.shared, first), residual = read(args.residual, first);
  const void* gate = args.shared_gate;
  const float logit = gate ? read_float<T>(gate, args.shared_gate_dtype, token * args.shared_gate_stride) : INFINITY;

  float sums[8] = {};
  auto add = [&](float weight, Vector<T, 8> values) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += weight * to_float(values.at[i]);
  };
  constexpr int kAtOnce = 8;  // reads under way, also of rows that then turn out to have no expert
#pragma unroll 1
  for (int done = 0; done < args.k; done += kAtOnce) {
    Vector<T, 8> results[kAtOnce];
    float weights[kAtOnce];
    unsigned experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = token * args.k + min(done + i, args.k - 1);
      results[i] = vector_at<8>(static_cast<const T*>(args.results) + choice * args.results_stride + column);
      weights[i] = read_early(args.weights + choice), experts[i] = args.choices.experts[choice];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool counts = done + i < args.k && experts[i] < unsigned(args.choices.expert_count);
      add(counts ? weights[i] : 0, counts ? results[i] : Vector<T, 8>{});
    }
  }
  add(1 / (1 + expf(-logit)), shared), add(1, residual);
  Vector<T, 8> result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result.at[i] = from_float<T>(sums[i]);
  vector_at<8>(static_cast<T*>(args.out) + first + column) = result;
}

}  // namespace
}  // namespace exq::experts

using namespace exq;
using namespace exq::experts;

int exq_expert_shrink(const ExqQueue* queue, const ExqExpertShrink* args) {
  const int count = args->choices.count;
  const int rank = args->term.rank;
  return with_dtype(args->input.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    if (count <= kFewChoices) return launch<shrink<T, false>>(*queue, {dim3(count, rank), kThreads}, *args);
    return launch<shrink<T, true>>(*queue, {dim3(count, ceil_div(rank, kThreads / 32)), kThreads}, *args);
  });
}

int exq_expert_gather(const ExqQueue* queue, const ExqExpertGather* args) {
  return launch<gather>(*queue, {dim3(args->choices.count), args->order ? kThreads : kThreads / 4}, *args);
}

int exq_combine(const ExqQueue* queue, const ExqCombine* args) {
  const int threads = args->choices.count <= kFewChoices ? kFewestThreads : kThreads;
  const Grid grid{dim3(args->choices.count / args->k, ceil_div(args->width, 8 * threads)), threads};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<combine<decltype(dtype)>>(*queue, grid, *args); });
}
