// The passes over the choices' rows around the matmuls: an adapter's first factor, act-order, and the weighted sum.
#include "experts/choices.cuh"

namespace exq::experts {
namespace {

constexpr int kThreads = 256, kFewestThreads = 32;
constexpr int kFewChoices = 256;

// A block takes one rank of one choice.
template <class T>
__global__ void __launch_bounds__(kThreads) shrink(const __grid_constant__ ExqExpertShrink args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ExqExpertTerm& term = args.term;
  const int choice = blockIdx.x, rank = blockIdx.y, expert = expert_of(args.choices, choice);
  if (expert < 0) return;
  const T* x = row_of<T>(args.input, choice);
  const int64_t first = expert * term.a_strides[0] + rank * term.a_strides[1];
  float sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < args.input.inputs; i += blockDim.x)
    sum += to_float(x[i]) * read_float<T>(term.a, term.dtype, first + i * term.a_strides[2]);
  sum = block_reduce(sum, Add());
  if (threadIdx.x == 0) term.low[int64_t(choice) * term.rank + rank] = sum;
}

__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ ExqExpertGather args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int choice = blockIdx.x, expert = expert_of(args.choices, choice);
  if (expert < 0) return;
  const uint16_t* x = row_of<uint16_t>(args.input, choice);
  const int32_t* order = args.order + int64_t(expert) * 2 * args.columns;
  uint16_t* out = static_cast<uint16_t*>(args.out) + int64_t(choice) * args.columns;
#pragma unroll 8
  for (int i = threadIdx.x; i < args.columns; i += kThreads) out[i] = order[i] < 0 ? 0 : x[order[i]];
}

// A thread writes 8 adjacent values. It adds in the order of the choices, so that results repeat.
template <class T>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ ExqCombine args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= args.width) return;
  float sums[8] = {};
  auto add = [&](float weight, const void* values, int64_t first) {
    const Vector<T, 8> read = vector_at<8>(static_cast<const T*>(values) + first + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += weight * to_float(read.at[i]);
  };
#pragma unroll 8
  for (int choice = token * args.k; choice < (token + 1) * args.k; ++choice) {
    if (expert_of(args.choices, choice) >= 0) add(args.weights[choice], args.results, choice * args.results_stride);
  }
  const int64_t first = int64_t(token) * args.width;
  if (args.shared) {
    const void* gate = args.shared_gate;
    const float logit = gate ? read_float<T>(gate, args.shared_gate_dtype, token * args.shared_gate_stride) : INFINITY;
    add(1 / (1 + expf(-logit)), args.shared, first);
  }
  if (args.residual) add(1, args.residual, first);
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
  const Grid grid{dim3(count, args->term.rank), count <= kFewChoices ? kThreads : kFewestThreads};
  return with_dtype(args->input.dtype,
                    [&](auto dtype) { return launch<shrink<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_expert_gather(const ExqQueue* queue, const ExqExpertGather* args) {
  return launch<gather>(*queue, {dim3(args->choices.count), kThreads}, *args);
}

int exq_combine(const ExqQueue* queue, const ExqCombine* args) {
  const int threads = args->choices.count <= kFewChoices ? kFewestThreads : kThreads;
  const Grid grid{dim3(args->choices.count / args->k, ceil_div(args->width, 8 * threads)), threads};
  return with_dtype(args->dtype, [&](auto dtype) { return launch<combine<decltype(dtype)>>(*queue, grid, *args); });
}
