// The passes over the streams that stand between their matmuls, for any number of rows. narrow.cu fuses them for few.
#include "streams/streams.cuh"

namespace exq::streams {
namespace {

constexpr int kThreads = 256;

// A block takes one stream of one row, and keeps its sum in shared memory.
template <class T>
__global__ void __launch_bounds__(kThreads) add_and_norm(const __grid_constant__ ExqStreams args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x / args.count;
  const int stream = blockIdx.x % args.count, first = stream * args.width;
  float squares = 0;
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    const Eight<T> values = summed<T>(args, row, stream, column);
    if (args.summed) write_eight(args.summed, row * args.summed_stride + first + column, values);
    write_eight(dynamic_shared(), column, values);
    squares += sum_of_squares(values);
  }
  if (!args.norm) return;
  const float scale = rsqrtf(block_reduce(squares, Add()) / args.width + args.norm_eps);
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    write_eight(args.normed, int64_t(blockIdx.x) * args.width + column,
                normed(read_eight<T>(dynamic_shared(), column), scale, read_eight<T>(args.norm, first + column)));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) activation(const __grid_constant__ ExqStreamsActivation args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t at = 8 * (int64_t(blockIdx.x) * kThreads + threadIdx.x);
  if (at >= args.size) return;
  Eight<T> values = read_eight<T>(args.x, at);
#pragma unroll
  for (T& value : values.at) value = from_float<T>(activate(to_float(value), args.count));
  write_eight(args.out, at, values);
}

template <class T>
__global__ void __launch_bounds__(kThreads) mean(const __grid_constant__ ExqStreamsMean args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= args.width) return;
  float sums[8] = {};
#pragma unroll 4
  for (int stream = 0; stream < args.count; ++stream) {
    const int64_t at = (row * args.count + stream) * args.width + column;
    const Eight<T> gates = read_eight<T>(args.gates, at), values = read_eight<T>(args.normed, at);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += sigmoid(to_float(gates.at[i])) * to_float(values.at[i]);
  }
  Eight<T> out;
#pragma unroll
  for (int i = 0; i < 8; ++i) out.at[i] = from_float<T>(sums[i] / args.count);
  write_eight(args.out, row * args.out_stride + column, out);
}

}  // namespace
}  // namespace exq::streams

using namespace exq;
using namespace exq::streams;

int exq_add_to_streams(const ExqQueue* queue, const ExqStreams* args) {
  const Grid grid{dim3(args->rows * args->count), stream_threads(args->width), 2 * args->width};
  return with_dtype(args->dtype,
                    [&](auto type) { return launch<add_and_norm<decltype(type)>, kAllShared>(*queue, grid, *args); });
}

int exq_activate_streams(const ExqQueue* queue, const ExqStreamsActivation* args) {
  const Grid grid{dim3(ceil_div(args->size, 8 * kThreads)), kThreads};
  return with_dtype(args->dtype,
                    [&](auto type) { return launch<activation<decltype(type)>, kAllShared>(*queue, grid, *args); });
}

int exq_mean_of_streams(const ExqQueue* queue, const ExqStreamsMean* args) {
  const Grid grid{dim3(args->rows, ceil_div(args->width, 8 * kThreads)), kThreads};
  return with_dtype(args->dtype,
                    [&](auto type) { return launch<mean<decltype(type)>, kAllShared>(*queue, grid, *args); });
}
