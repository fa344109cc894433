// The passes over activations that a matmul could not absorb: gathering columns, RMSNorm, the residual and the gate.
// Tensors are row-major. blockIdx.x is the row, and a thread writes 8 adjacent values at a time.
#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace exq {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kStagedRows = 3;
constexpr int kManyRows = 65;

__device__ int first_column() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

// A gather runs beside both narrow and tiled matmuls. `SharedPercent` gives each case a kernel of its own to configure.
template <class T, int SharedPercent>
__global__ void __launch_bounds__(kMaxThreads) gather(const __grid_constant__ ExqGather args) {
  let_next_kernel_start();
  const int column = first_column();
  const bool writes = column < args.columns;
  Vector<int32_t, 8> sources;
#pragma unroll
  for (int i = 0; i < 8; ++i) sources.at[i] = column + i < args.inputs ? column + i : -1;
  if (args.order && writes) sources = vector_at<8>(args.order + column);
  auto read = [&](const T* row) {
    if (!args.order && column + 8 <= args.inputs && reinterpret_cast<uintptr_t>(row) % 16 == 0)
      return vector_at<8>(row + column);
    Vector<T, 8> values = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (sources.at[i] >= 0) values.at[i] = row[sources.at[i]];
    }
    return values;
  };
  const Vector<T, 8> weights = args.norm ? read(static_cast<const T*>(args.norm)) : Vector<T, 8>{};

  wait_for_previous_kernel();
  const T* x = static_cast<const T*>(args.x) + blockIdx.x * args.x_stride;
  Vector<T, 8> values = read(x);
  if (args.norm) values = normalise(values, inverse_rms(x, args.inputs, args.norm_eps), weights, args.norm_offset);
  if (writes) vector_at<8>(static_cast<T*>(args.out) + int64_t(blockIdx.x) * args.columns + column) = values;
}

// Scattered reads are far cheaper from shared memory, once there are several rows. A block stages a whole row.
template <class T, int SharedPercent>
__global__ void __launch_bounds__(kMaxThreads) gather_staged(const __grid_constant__ ExqGather args) {
  let_next_kernel_start();
  int column = first_column();
  Vector<int32_t, 8> sources = vector_at<8>(args.order + (column < args.columns ? column : 0));
  wait_for_previous_kernel();
  const T* x = static_cast<const T*>(args.x) + blockIdx.x * args.x_stride;
  T* const staged = reinterpret_cast<T*>(dynamic_shared());
  for (int i = 8 * threadIdx.x; i < args.inputs; i += 8 * blockDim.x) copy_async(staged + i, x + i);
  commit_copies();
  wait_for_copies(0);
  if (args.norm) {
    const float scale = inverse_rms(staged, args.inputs, args.norm_eps);  // A thread reads only what it copied.
#pragma unroll 2
    for (int i = 8 * threadIdx.x; i < args.inputs; i += 8 * blockDim.x) {
      vector_at<8>(staged + i) = normalise(vector_at<8>(staged + i), scale,
                                           vector_at<8>(static_cast<const T*>(args.norm) + i), args.norm_offset);
    }
  }
  __syncthreads();
  while (column < args.columns) {
    Vector<T, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = sources.at[i] < 0 ? T{} : staged[max(sources.at[i], 0)];
    vector_at<8>(static_cast<T*>(args.out) + int64_t(blockIdx.x) * args.columns + column) = values;
    column += 8 * blockDim.x * gridDim.y;
    if (column < args.columns) sources = vector_at<8>(args.order + column);
  }
}

// A block takes a whole row, so that it can work in place. Most rows fit the registers, and are read only once.
template <class T, int SharedPercent>
__global__ void __launch_bounds__(kMaxThreads) blend(const __grid_constant__ ExqBlend args) {
  constexpr int kHeld = 2;
  let_next_kernel_start();
  const int step = 8 * blockDim.x;
  int first = 8 * threadIdx.x;
  auto fetch = [&](Vector<T, 8>(&to)[kHeld], const void* rows, int64_t stride, int from) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int column = from + i * step;
      to[i] = {};
      if (rows && column < args.width) to[i] = vector_at<8>(static_cast<const T*>(rows) + blockIdx.x * stride + column);
    }
  };
  Vector<T, 8> weights[kHeld], values[kHeld], stream[kHeld];
  fetch(weights, args.norm, 0, first);
  const float stream_scale = args.stream_scale ? read_float<T>(args.stream_scale, args.stream_scale_dtype, 0) : 1;
  wait_for_previous_kernel();
  fetch(values, args.x, args.x_stride, first), fetch(stream, args.residual, args.out_stride, first);
  float scale = args.scale;
  if (args.norm) {
    float squares = 0;
    auto add_squares = [&](const Vector<T, 8>(&held)[kHeld]) {
#pragma unroll
      for (int i = 0; i < 8 * kHeld; ++i) squares += to_float(held[i / 8].at[i % 8]) * to_float(held[i / 8].at[i % 8]);
    };
    add_squares(values);
#pragma unroll 1
    for (int later = first + kHeld * step; later < args.width; later += kHeld * step) {
      Vector<T, 8> more[kHeld];
      fetch(more, args.x, args.x_stride, later);
      add_squares(more);
    }
    scale *= rsqrtf(block_reduce(squares, Add()) / args.width + args.norm_eps);
  }
#pragma unroll 1
  for (;;) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      Vector<T, 8> result;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float gain = args.norm ? to_float(weights[held].at[i]) + args.norm_offset : 1;
        result.at[i] =
            from_float<T>((to_float(stream[held].at[i]) + to_float(values[held].at[i]) * scale * gain) * stream_scale);
      }
      if (const int column = first + held * step; column < args.width)
        vector_at<8>(static_cast<T*>(args.out) + blockIdx.x * args.out_stride + column) = result;
    }
    if ((first += kHeld * step) >= args.width) return;
    fetch(weights, args.norm, 0, first);
    fetch(values, args.x, args.x_stride, first), fetch(stream, args.residual, args.out_stride, first);
  }
}

template <class T, bool Sigmoid>
__global__ void __launch_bounds__(kMaxThreads) gate(const __grid_constant__ ExqGate args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = first_column();
  if (column >= args.width) return;
  const int64_t row_start = int64_t(blockIdx.x) * args.width;
  const Vector<T, 8> gates = vector_at<8>(static_cast<const T*>(args.gates) + blockIdx.x * args.gates_stride + column);
  const Vector<T, 8> ups = vector_at<8>(static_cast<const T*>(args.ups) + blockIdx.x * args.ups_stride + column);
  Vector<T, 8> result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float gate = to_float(gates.at[i]), up = to_float(ups.at[i]);
    result.at[i] = from_float<T>(Sigmoid ? rounded<T>(__fdividef(1, 1 + __expf(-gate))) * up
                                         : apply_gate<T>(args.activation, gate, up));
  }
  vector_at<8>(static_cast<T*>(args.out) + row_start + column) = result;
}

Grid rowwise_grid(int64_t rows, int columns, int threads) {
  return {dim3(rows, ceil_div(columns, 8 * threads)), threads};
}

template <bool Sigmoid>
cudaError_t launch_gate(const ExqQueue& queue, const ExqGate& args) {
  const Grid grid = rowwise_grid(args.rows, args.width, 128);
  return with_dtype(args.dtype, [&](auto dtype) { return launch<gate<decltype(dtype), Sigmoid>>(queue, grid, args); });
}

}  // namespace
}  // namespace exq

int exq_gather(const ExqQueue* queue, const ExqGather* args) {
  using namespace exq;
  const int row_bytes = 2 * args->inputs;
  const bool aligned = (uintptr_t(args->x) | 2 * args->x_stride | row_bytes) % 16 == 0;
  const bool staged = args->order && args->rows >= kStagedRows && aligned && row_bytes <= EXQ_MAX_STAGED_BYTES;

  // Small blocks spread a few rows over more multiprocessors. Large ones repeat a row's norm or staging less often.
  const bool few = args->rows < kManyRows;
  Grid grid = rowwise_grid(args->rows, args->columns, args->norm ? (few ? 128 : kMaxThreads) : few ? 32 : 128);
  if (staged) grid = few ? rowwise_grid(args->rows, args->columns, 256) : Grid{dim3(args->rows), kMaxThreads};
  if (staged) grid.shared_bytes = row_bytes;
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_shared_percent(args->rows, [&](auto percent) {
      constexpr int kPercent = decltype(percent)::value;
      if (staged) return launch<gather_staged<T, kPercent>, kPercent>(*queue, grid, *args);
      return launch<gather<T, kPercent>, kPercent>(*queue, grid, *args);
    });
  });
}

int exq_blend(const ExqQueue* queue, const ExqBlend* args) {
  using namespace exq;
  const int rounds = ceil_div(args->width, 8 * kMaxThreads);
  const Grid grid{dim3(args->rows), int(32 * ceil_div(args->width, 8 * 32 * rounds))};
  return with_dtype(args->dtype, [&](auto dtype) {
    return with_shared_percent(args->rows, [&](auto percent) {
      constexpr int kPercent = decltype(percent)::value;
      return launch<blend<decltype(dtype), kPercent>, kPercent>(*queue, grid, *args);
    });
  });
}

int exq_gate(const ExqQueue* queue, const ExqGate* args) { return exq::launch_gate<false>(*queue, *args); }

int exq_sigmoid_gate(const ExqQueue* queue, const ExqGate* args) { return exq::launch_gate<true>(*queue, *args); }
