// The backwards of the row-wise steps: RMSNorm, the gate, and a mixture's weighted sum. All arithmetic is in fp32.
// Tensors are row-major. blockIdx.x is the row, and a thread takes 8 adjacent values at a time.
#include "common/launch.cuh"
#include "training/exq_training.h"
#include "training/gate.cuh"

namespace exq {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kGateThreads = 128;

// With s = 1 / rms(x) and g = grad * weight, the gradient is s * g - s^3 * x * mean(g * x).
template <class T>
__global__ void __launch_bounds__(kMaxThreads) norm_backward(const __grid_constant__ ExqNormBackward args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const T* x = static_cast<const T*>(args.x) + blockIdx.x * args.x_stride;
  const T* grad = static_cast<const T*>(args.grad) + blockIdx.x * args.grad_stride;
  const T* norm = static_cast<const T*>(args.norm) + blockIdx.x % args.norms * args.width;
  auto weighted_grad = [&](int column) {
    const Vector<T, 8> grads = vector_at<8>(grad + column);
    const Vector<T, 8> weights = vector_at<8>(norm + column);
    Vector<float, 8> out;
#pragma unroll
    for (int i = 0; i < 8; ++i) out.at[i] = to_float(grads.at[i]) * (to_float(weights.at[i]) + args.norm_offset);
    return out;
  };

  const int first = 8 * threadIdx.x, step = 8 * blockDim.x;
  float products = 0;
  for (int column = first; column < args.width; column += step) {
    const Vector<T, 8> values = vector_at<8>(x + column);
    const Vector<float, 8> grads = weighted_grad(column);
#pragma unroll
    for (int i = 0; i < 8; ++i) products += grads.at[i] * to_float(values.at[i]);
  }
  const float scale = inverse_rms<2>(x, args.width, args.norm_eps);
  __syncthreads();
  const float along_x = scale * scale * block_reduce(products, Add()) / args.width;

  for (int column = first; column < args.width; column += step) {
    const int64_t at = blockIdx.x * args.out_stride + column;
    const Vector<T, 8> values = vector_at<8>(x + column);
    const Vector<float, 8> grads = weighted_grad(column);
    Vector<T, 8> out = args.addend ? vector_at<8>(static_cast<const T*>(args.addend) + at) : Vector<T, 8>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float own = args.scale * scale * (grads.at[i] - along_x * to_float(values.at[i]));
      out.at[i] = from_float<T>(to_float(out.at[i]) + own);
    }
    vector_at<8>(static_cast<T*>(args.out) + at) = out;
  }
}

// The backward also gives the forward's result again, which therefore need not be kept.
template <class T, bool IsBackward>
__global__ void __launch_bounds__(kGateThreads) gated(const __grid_constant__ ExqGated args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= args.width) return;
  auto eight = [&](void* first, int64_t stride) -> Vector<uint32_t, 4>& {
    return vector_at<4>(reinterpret_cast<uint32_t*>(static_cast<T*>(first) + blockIdx.x * stride + column));
  };
  Vector<uint32_t, 4> gates = eight(args.gates, args.stride), ups = eight(args.ups, args.stride), inner = {};
  if (IsBackward) inner = eight(args.inner, args.width);
  pull_back_gate<T>(args.gating, gates, ups, inner);
  eight(args.inner, args.width) = inner;
  if (IsBackward) eight(args.gates, args.stride) = gates, eight(args.ups, args.stride) = ups;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) combine_backward(const __grid_constant__ ExqCombineBackward args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t choice = args.choices[blockIdx.x];
  const T* grad = static_cast<const T*>(args.grad) + choice / args.k * args.width;
  T* const results = static_cast<T*>(args.results) + blockIdx.x * args.results_stride;
  const float weight = args.weights[choice];
  float products = 0;
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    const Vector<T, 8> grads = vector_at<8>(grad + column);
    Vector<T, 8> values = vector_at<8>(results + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      products += to_float(grads.at[i]) * to_float(values.at[i]);
      values.at[i] = from_float<T>(weight * to_float(grads.at[i]));
    }
    vector_at<8>(results + column) = values;
  }
  products = block_reduce(products, Add());
  if (threadIdx.x == 0) args.weight_grads[choice] = products;
}

// A block for each row, in which a thread has two loads of each tensor in flight.
Grid block_for_each_row(int64_t rows, int width) {
  return {dim3(rows), min(kMaxThreads, int(32 * ceil_div(width, 2 * 8 * 32)))};
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_norm_backward(const ExqQueue* queue, const ExqNormBackward* args) {
  const Grid grid = block_for_each_row(args->rows, args->width);
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<norm_backward<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_gated(const ExqQueue* queue, const ExqGated* args) {
  const Grid grid{dim3(args->rows, ceil_div(args->width, 8 * kGateThreads)), kGateThreads};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return args->is_backward ? launch<gated<T, true>>(*queue, grid, *args)
                             : launch<gated<T, false>>(*queue, grid, *args);
  });
}

int exq_combine_backward(const ExqQueue* queue, const ExqCombineBackward* args) {
  const Grid grid = block_for_each_row(args->rows, args->width);
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<combine_backward<decltype(dtype)>>(*queue, grid, *args); });
}
