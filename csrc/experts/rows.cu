// The passes around the experts' matmuls. `gather` copies each choice's row, in its expert's act-order if there is one,
// with a block for each choice. `combine` adds up each token's weighted results. Rows are row-major.
#include "experts/choices.cuh"

namespace exq::experts {
namespace {

constexpr int kThreads = 256, kFewestThreads = 32;
constexpr int kFewChoices = 256;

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

// A thread writes 8 adjacent values. It adds in the order of the choices, so that results repeat. `AtOnce` loads
// are in flight, including rows that turn out to have no expert.
template <class T, int AtOnce>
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
#pragma unroll 1
  for (int done = 0; done < args.k; done += AtOnce) {
    Vector<T, 8> results[AtOnce];
    float weights[AtOnce];
    unsigned experts[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      const int choice = token * args.k + min(done + i, args.k - 1);
      const int row = args.places ? args.places[choice] : choice;
      results[i] = vector_at<8>(static_cast<const T*>(args.results) + row * args.results_stride + column);
      weights[i] = args.weights ? read_early(args.weights + choice) : 1, experts[i] = args.choices.experts[choice];
    }
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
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

int exq_expert_gather(const ExqQueue* queue, const ExqExpertGather* args) {
  return launch<gather>(*queue, {dim3(args->choices.count), args->order ? kThreads : kThreads / 4}, *args);
}

int exq_combine(const ExqQueue* queue, const ExqCombine* args) {
  const int threads = args->choices.count <= kFewChoices ? kFewestThreads : kThreads;
  const Grid grid{dim3(args->choices.count / args->k, ceil_div(args->width, 8 * threads)), threads};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return args->k <= 4 ? launch<combine<T, 4>>(*queue, grid, *args) : launch<combine<T, 8>>(*queue, grid, *args);
  });
}
