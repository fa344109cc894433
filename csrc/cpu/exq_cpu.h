// The C ABI of the CPU's kernels. hf_exq/ops/linear/cpu.py mirrors these structs, and validates all arguments.
#pragma once

#include <stdint.h>

enum ExqCpuDtype { EXQ_CPU_F16, EXQ_CPU_BF16, EXQ_CPU_F32 };
enum ExqCpuEncoding { EXQ_CPU_INTEGER, EXQ_CPU_TABLE, EXQ_CPU_NVFP4, EXQ_CPU_MXFP4, EXQ_CPU_FP8 };  // Blocks follow.

// GOMP_parallel, which every OpenMP runtime has: runs `body(data)` on a team of threads, the caller among them.
using ExqCpuParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// The sizes of a weight's records, as hf_exq/ops/layout.py defines them.
struct ExqCpuLayout {
  int64_t inputs, outputs, columns, bits, span, scale_dtype, has_zeros, scale_row_bytes, code_bytes, tile_bytes,
      encoding;
  int64_t super_bytes, has_table, zero, offset_sign;  // These matter only to GGUF's blocks.
};

// out = x @ weight.T + bias. All tensors are contiguous, and need only their elements' alignment.
struct ExqCpuMatmul {
  ExqCpuLayout layout;
  const char* records;
  const int32_t* order;  // each column's input, or -1; null if the inputs are in order
  const char* bias;      // optional, in the dtype of x
  const char* x;
  char* out;
  ExqCpuParallel parallel;  // unused with one thread
  int64_t threads, rows, dtype;
};

// Returns 0, or the bytes of scratch that it could not allocate.
extern "C" __attribute__((visibility("default"))) int64_t exq_cpu_matmul(const ExqCpuMatmul* args);

// out = weight[x], where x is `rows` valid indices in int64, or null for the first rows. `dtype` is that of out.
extern "C" __attribute__((visibility("default"))) void exq_cpu_embed(const ExqCpuMatmul* args);
