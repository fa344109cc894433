// The C ABI: launching, graphs and the row-wise kernels. Each folder's exq_*.h declares the rest.
//
// hf_exq/ops/launch/abi.py parses these headers, so they hold only plain declarations. hf_exq/ops validates all
// arguments. Functions return a cudaError_t. Strides count elements. Pointers are on the current device.
#pragma once

#include <stdint.h>

#define EXQ_API extern "C" __attribute__((visibility("default")))

enum ExqDtype { EXQ_F16, EXQ_BF16, EXQ_F32 };

// A kernel is appended to `graph` if there is one, and is otherwise launched on `stream`.
struct ExqQueue {
  void* stream;
  struct ExqGraph* graph;
  // The kernel may start, and read weights and biases, before the one ahead of it ends. No kernel in flight may write
  // them.
  int32_t overlap;
};

// x * sigmoid(linear * x + cubic * x^3), which covers SiLU and tanh-GELU.
struct ExqActivation {
  float linear, cubic;
};

enum ExqGatherSize {
  EXQ_MAX_STAGED_BYTES = 61440,  // the longest row that a gather keeps in shared memory. It fits every card
};

// out[r, c] = x[r, order[c]], zero where that is -1 or past `inputs`, after an optional RMSNorm.
struct ExqGather {
  const void* x;         // any alignment, but 16 bytes with a norm
  void* out;             // [rows, columns]
  const int32_t* order;  // optional; 16-byte aligned
  const void* norm;
  int64_t x_stride, rows;
  int32_t inputs, columns, dtype;
  float norm_eps;
  int32_t norm_offset;  // 1 if the norm multiplies by 1 + its weight, else 0
};

// out = (residual + scale * norm(x)) * stream_scale. Rows are 16-byte aligned, and `out` may be x.
struct ExqBlend {
  const void* x;
  const void* norm;          // optional, as are `residual` and `stream_scale`
  const void* residual;      // strided like `out`
  const void* stream_scale;  // one value
  void* out;
  int64_t x_stride, out_stride, rows;
  int32_t width, dtype, stream_scale_dtype, norm_offset;
  float norm_eps, scale;
};

// out = activation(gates) * ups. Rows are 16-byte aligned, and those of `out` adjacent; width is a multiple of 8.
struct ExqGate {
  const void* gates;
  const void* ups;
  void* out;
  int64_t gates_stride, ups_stride, rows;
  int32_t width, dtype;
  ExqActivation activation;
};

// A row of a step, for a recurrent mixer. A segment is one sequence's adjacent rows.
struct ExqStateToken {
  const char* earlier;  // its sequence's state before the step; null for zeros
  char* later;          // receives the state after this token; null if that is not kept
  int32_t index;        // its place in its segment; -1 for a row that only pads the batch to the graph's size
  int32_t is_padding;   // if set, its projections count as zeros
};

EXQ_API int exq_gather(const ExqQueue*, const ExqGather*);
EXQ_API int exq_blend(const ExqQueue*, const ExqBlend*);
EXQ_API int exq_gate(const ExqQueue*, const ExqGate*);
EXQ_API int exq_sigmoid_gate(const ExqQueue*, const ExqGate*);  // out = sigmoid(gates) * ups

EXQ_API int exq_graph_create(ExqGraph**);
EXQ_API int exq_graph_launch(ExqGraph*, void* stream);
EXQ_API void exq_graph_destroy(ExqGraph*);

EXQ_API int exq_upload(void* to, const void* host, int64_t bytes, void* stream);  // `host` may be reused at once

EXQ_API int exq_architecture();  // the library's target, such as 90
EXQ_API const char* exq_error_text(int error);
