// The backwards of rowwise.cu's passes over the streams, but for the norm's, which is in training/rowwise.cu.
// All arithmetic is in fp32, and a thread takes 8 adjacent values at a time.
#include "streams/exq_training.h"
#include "streams/streams.cuh"

namespace exq::streams {
namespace {

constexpr int kThreads = 256;

// A block takes a whole row, since a logit's gradient is a sum over its stream.
template <class T>
__global__ void __launch_bounds__(kThreads) add_backward(const __grid_constant__ ExqStreamsAddBackward args) {
  __shared__ float of_warp[EXQ_MAX_STREAMS][kThreads / 32];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  auto share_of = [&](int stream) {
    return sigmoid(to_float(static_cast<const T*>(args.logits)[row * args.count + stream]) / args.count);
  };
  float products[EXQ_MAX_STREAMS] = {};
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    Eight<T> branch = read_eight<T>(args.branch, row * args.width + column), grads[EXQ_MAX_STREAMS];
#pragma unroll
    for (int stream = 0; stream < EXQ_MAX_STREAMS; ++stream) {
      if (stream < args.count)
        grads[stream] = read_eight<T>(args.grad, (row * args.count + stream) * args.width + column);
    }
    float sums[8] = {};
#pragma unroll
    for (int stream = 0; stream < EXQ_MAX_STREAMS; ++stream) {
      if (stream >= args.count) break;
      const float weight = 2 * share_of(stream);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float grad = to_float(grads[stream].at[i]);
        sums[i] += weight * grad, products[stream] += grad * to_float(branch.at[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) branch.at[i] = from_float<T>(sums[i]);
    write_eight(args.branch, row * args.width + column, branch);
  }
#pragma unroll
  for (int stream = 0; stream < EXQ_MAX_STREAMS; ++stream) {
    if (stream >= args.count) break;
    const float sum = warp_reduce(products[stream], Add());
    if (lane_index() == 0) of_warp[stream][warp_index()] = sum;
  }
  __syncthreads();
  if (const int stream = threadIdx.x; stream < args.count) {
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += of_warp[stream][warp];
    const float share = share_of(stream), slope = 2 * share * (1 - share) / args.count;
    static_cast<T*>(args.logit_grads)[row * args.count + stream] = from_float<T>(sum * slope);
  }
}

// blockIdx.x is one stream of one row.
template <class T>
__global__ void __launch_bounds__(kThreads) mean_backward(const __grid_constant__ ExqStreamsMeanBackward args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= args.width) return;
  const int64_t at = int64_t(blockIdx.x) * args.width + column;
  const Eight<T> grads = read_eight<T>(args.grad, int64_t(blockIdx.x / args.count) * args.width + column);
  Eight<T> gates = read_eight<T>(args.gates, at), values = read_eight<T>(args.normed, at);
  const float each = 1.0f / args.count;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float share = sigmoid(to_float(gates.at[i])), value_grad = to_float(grads.at[i]) * each * share;
    gates.at[i] = from_float<T>(value_grad * to_float(values.at[i]) * (1 - share));
    values.at[i] = from_float<T>(value_grad);
  }
  write_eight(args.gates, at, gates);
  write_eight(args.normed_grad, at, values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) activation_backward(const __grid_constant__ ExqStreamsActivation args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t at = 8 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  if (at >= args.size) return;
  const Eight<T> values = read_eight<T>(args.x, at);
  Eight<T> grads = read_eight<T>(args.out, at);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = to_float(values.at[i]) / args.count, share = sigmoid(x);
    grads.at[i] = from_float<T>(to_float(grads.at[i]) * share * (1 + x * (1 - share)) / args.count);
  }
  write_eight(args.out, at, grads);
}

}  // namespace
}  // namespace exq::streams

using namespace exq;
using namespace exq::streams;

int exq_add_to_streams_backward(const ExqQueue* queue, const ExqStreamsAddBackward* args) {
  const Grid grid{dim3(args->rows), stream_threads(args->width)};
  return with_dtype(args->dtype, [&](auto type) { return launch<add_backward<decltype(type)>>(*queue, grid, *args); });
}

int exq_mean_of_streams_backward(const ExqQueue* queue, const ExqStreamsMeanBackward* args) {
  const Grid grid{dim3(args->rows * args->count, ceil_div(args->width, 8 * kThreads)), kThreads};
  return with_dtype(args->dtype, [&](auto type) { return launch<mean_backward<decltype(type)>>(*queue, grid, *args); });
}

int exq_activate_streams_backward(const ExqQueue* queue, const ExqStreamsActivation* args) {
  const Grid grid{dim3(ceil_div(args->size, 8 * kThreads)), kThreads};
  return with_dtype(args->dtype,
                    [&](auto type) { return launch<activation_backward<decltype(type)>>(*queue, grid, *args); });
}
