// The matmul's part of the C ABI.
#pragma once

#include "lora/exq_lora.h"

enum ExqMatmulSize {
  EXQ_NARROW_ROWS = 16,       // the most rows that the narrow matmul takes
  EXQ_NARROW_WARPS = 32,      // the most warps in a narrow block, at 64 registers a thread
  EXQ_NARROW_WARPS_120 = 24,  // the limit from sm_120 on, where a thread needs 80 registers not to spill
  EXQ_WARPGROUP_TILES = 2,    // weight tiles for each warpgroup of the Hopper matmul
  EXQ_RING_BUFFERS = 8,       // the most buffers in the Hopper matmul's ring
};

struct ExqWeight {
  const void* records;
  const void* bias;                  // optional, in the activations' dtype
  int32_t outputs;                   // 0 for an unused part
  int32_t first_tile, first_output;  // tiles and outputs in the parts before
};

// Up to three weights of one format that read the same input. Their outputs lie side by side.
struct ExqWeights {
  int32_t tiles, stages, bits, span, scale_dtype, has_zeros, scale_row_bytes, code_bytes, tile_bytes, stage_bytes;
  ExqWeight parts[3];
};

// Adds low @ factor to a Hopper matmul's product. Both are in the activations' dtype.
struct ExqUpdate {
  const void* low;     // contiguous [rows, ranks]
  const void* factor;  // [ranks, outputs], or that for each expert. Pairs of outputs are aligned
  int32_t ranks;       // a multiple of 8, and 0 if there is no update
  int32_t rank_stride, expert_stride;
};

struct ExqMatmul {
  const void* x;     // rows are 16-byte aligned
  const void* norm;  // optional RMSNorm weight, applied to x first; for one row only
  void* out;
  const void* residual;  // optional; strided like `out`, which it may be
  int64_t x_stride, out_stride, rows;
  int32_t inputs;  // a multiple of 8; later columns count as zero
  int32_t dtype;
  int32_t gated;  // out = activation(first part) * second part
  float norm_eps;
  int32_t block_rows, blocks, warps, depth, splits, shared_bytes, grid;  // see hf_exq/ops/launch/shapes.py
  ExqWeights weights;
  float* partials;  // [splits, rows, 32 * tiles]: fp32 sums that `add_splits` or LoRA's `expand` finishes
  ExqLowRank low_rank;
  ExqActivation activation;
  int32_t norm_offset;
  int32_t settles;  // for the narrow matmul: later kernels start only once all earlier ones are complete
  ExqUpdate update;
  void* ungated;  // optional, for a gated Hopper matmul with no `partials`: both parts' aligned outputs, contiguous
};

// Two narrow matmuls on the same input of up to 8 rows, with no adapters. Their blocks have one size.
struct ExqMatmulPair {
  ExqMatmul first, second;
};

// x @ stored on Hopper, for 4-bit integers with 16-bit scales. All parts but the last fill whole tiles.
// `matmul.weights` has the sizes of one part that is as large as their transpose. Its stage has four scale rows.
struct ExqTransposedMatmul {
  ExqMatmul matmul;
  ExqWeights stored;
};

// Writes outputs [first, first + count) as a dense [count, 128 * stages] matrix.
struct ExqDequantize {
  ExqWeights weights;
  void* out;
  int32_t first, count, dtype;
  ExqUpdate a, b;      // optional: adds b's factor, transposed, times a's. Parts then start at multiples of 4 outputs
  const int64_t* ids;  // optional: the `count` outputs of one part to write instead. One that it lacks gives NaN
};

EXQ_API int exq_matmul_dense(const ExqQueue*, const ExqMatmul*);  // Records are [outputs, inputs], in x's dtype.
EXQ_API int exq_lora_expand(const ExqQueue*, const ExqMatmul*);   // It adds adapters to any but the narrow matmul.
EXQ_API int exq_dequantize(const ExqQueue*, const ExqDequantize*);
