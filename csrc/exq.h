// The C ABI. hf_exq/ops/abi.py mirrors these structs, and hf_exq/ops validates everything it puts in them.
// Functions return a cudaError_t. Strides count elements. Pointers are on the current device.
#pragma once

#include <stdint.h>

#define EXQ_API extern "C" __attribute__((visibility("default")))

enum ExqDtype { EXQ_F16, EXQ_BF16, EXQ_F32 };

// Where a kernel goes: onto the end of `graph` if there is one, else onto `stream`.
struct ExqQueue {
  void* stream;
  struct ExqGraph* graph;
  // The kernel may start, and read weights and biases, before the one ahead of it ends. No kernel in flight may write
  // them.
  int32_t overlap;
};

struct ExqWeight {
  const void* records;
  const void* bias;                  // optional, in the activations' dtype
  int32_t outputs;                   // 0 for an unused slot
  int32_t first_tile, first_output;  // tiles and outputs in the parts before
};

// Up to three weights of one format that read the same input. Their outputs lie side by side.
struct ExqWeights {
  int32_t tiles, stages, bits, span, scale_dtype, has_zeros, scale_row_bytes, code_bytes, tile_bytes, stage_bytes;
  ExqWeight parts[3];
};

// Up to four ranks of one LoRA on one weight, in PEFT's own tensors.
struct ExqSlice {
  const void* a;  // [ranks, inputs], aligned; null stands for an input of 1, which makes `b` a bias
  const void* b;  // [outputs, ranks]
  uint64_t rows;  // it applies to row r if bit r % 64 is set
  int32_t b_stride, first_rank, ranks, dtype;
  float scale;
};

// scale * a * x for each slice, on its way from A to B.
struct ExqLowRank {
  const ExqSlice* slices;  // null for a matmul without adapters
  uint64_t* values;        // [rows, slice_count, 4, pieces], to be added up over the pieces
  struct {
    const float* output_scale;  // optional; applies before the bias
    int32_t first_slice, slices;
    ExqSlice whole;  // if the part has one LoRA and no bias, all its ranks, which saves reading `slices`; else zeros
  } parts[3];
  int32_t slice_count, pieces;
  int32_t shrinking_blocks;  // of a narrow matmul, that compute the values in pieces; 0 after exq_lora_shrink
  uint32_t tag;              // marks values as written, so no older value may have it
};

// Computes the values whole, after an optional RMSNorm.
struct ExqShrink {
  ExqLowRank low_rank;
  const void* x;  // rows are 16-byte aligned
  const void* norm;
  int64_t x_stride, rows;
  int32_t most_rows;  // that any slice applies to
  int32_t inputs, dtype;
  float norm_eps;
};

struct ExqMatmul {
  const void* x;     // rows are 16-byte aligned
  const void* norm;  // optional RMSNorm weight applied to x first; one row only
  void* out;
  const void* residual;  // optional; strided like `out`, which it may be
  int64_t x_stride, out_stride, rows;
  int32_t inputs;  // a multiple of 8; later columns count as zero
  int32_t dtype;
  int32_t gated;  // out = silu(first part) * second part
  float norm_eps;
  int32_t block_rows, blocks, warps, depth, splits, shared_bytes, grid;  // see hf_exq/ops/plan.py
  ExqWeights weights;
  float* partials;  // [splits, rows, 32 * tiles]: for `expand`, or between a matmul's splits
  ExqLowRank low_rank;
};

// Writes outputs [first, first + count) as a dense [count, 128 * stages] matrix.
struct ExqDequantize {
  ExqWeights weights;
  void* out;
  int32_t first, count, dtype;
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
};

// out = silu(x[:, :width]) * x[:, width:], both contiguous; width is a multiple of 8.
struct ExqGate {
  const void* x;
  void* out;
  int64_t rows;
  int32_t width, dtype;
};

// A contiguous projection whose rows hold the query heads, then the key heads, then the value heads.
struct ExqHeads {
  void* qkv;
  const void* query_norm;  // optional per-head RMSNorm weights
  const void* key_norm;
  int64_t rows;
  int32_t query_heads, kv_heads, head_size, dtype;
  float norm_eps;
};

// Normalises and rotates queries and keys in place. Row r takes row r % angle_rows of cos and sin.
struct ExqRope {
  ExqHeads heads;
  const void* cos;
  const void* sin;
  int64_t angle_rows;
};

struct ExqCursor {
  int32_t index;     // of the new token
  int32_t first;     // index of the first token that is not padding
  int32_t position;  // of the new token, for RoPE
};

// A layer's keys and values, each [rows, kv_heads, capacity] heads or records. Token i lies at i % capacity.
struct ExqCache {
  void* keys;
  void* values;
  int64_t capacity;  // a multiple of 16
};

// One new token a row: rotates it, adds it to the cache and attends.
struct ExqAttention {
  ExqHeads heads;
  void* out;              // [rows, query_heads * head_size]
  const ExqCache* cache;  // on the device, like the cursors, so that a graph outlives the cache's growth
  const ExqCursor* cursors;
  const float* frequencies;  // [head_size / 2]
  float* partials;           // [rows, query_heads, splits, head_size + 4]
  int32_t* arrivals;         // [rows, query_heads]; zero before and after
  int32_t window;            // 0 for none
  int32_t splits;            // the most blocks that share a context
  float score_scale, rope_scale;
  int32_t cache_bits;
  const void* upcoming[2];  // weights that a later kernel reads, 16-byte aligned
  int64_t upcoming_bytes;   // of each; may be 0
};

// Top-k, then top-p, then the token with the largest probability / noise.
struct ExqSample {
  const float* scores;   // [rows, vocabulary]
  const float* noise;    // of the same shape, contiguous
  uint64_t* candidates;  // scratch, likewise
  int64_t* tokens;
  int32_t* failed;  // set if a row has a NaN, +inf or no finite score
  int64_t scores_stride;
  int32_t rows, vocabulary, top_k;  // top_k is at most 1024
  float dropped_mass;               // 1 - top_p
};

EXQ_API int exq_matmul_narrow(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_tiled(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_hopper(const ExqQueue*, const ExqMatmul*);  // a library for sm_90a has it in place of the last
EXQ_API int exq_lora_shrink(const ExqQueue*, const ExqShrink*);
EXQ_API int exq_lora_expand(const ExqQueue*, const ExqMatmul*);  // completes either of those, with adapters
EXQ_API int exq_dequantize(const ExqQueue*, const ExqDequantize*);
EXQ_API int exq_gather(const ExqQueue*, const ExqGather*);
EXQ_API int exq_gate(const ExqQueue*, const ExqGate*);
EXQ_API int exq_rope(const ExqQueue*, const ExqRope*);
EXQ_API int exq_attention(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_attention_quantized(const ExqQueue*, const ExqAttention*);  // head sizes are multiples of 16
EXQ_API int exq_argmax(const ExqQueue*, const ExqSample*);                  // reads scores, writes tokens
EXQ_API int exq_sample(const ExqQueue*, const ExqSample*);

EXQ_API int exq_graph_create(ExqGraph**);
EXQ_API int exq_graph_launch(ExqGraph*, void* stream);
EXQ_API void exq_graph_destroy(ExqGraph*);

EXQ_API int exq_architecture();  // that the library was built for, as in 90
EXQ_API const char* exq_error_text(int error);
