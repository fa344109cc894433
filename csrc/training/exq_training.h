// Training's part of the C ABI. A `grad` is the gradient of the loss with respect to a forward's output.
#pragma once

#include "attention/exq_attention.h"
#include "experts/exq_experts.h"

enum ExqTrainingSize {
  EXQ_FACTORS_AT_ONCE = 16,
  EXQ_DROPOUT_COPIES = 8,
  EXQ_TILE_TOKENS = 128,
  EXQ_DROPOUT_STEPS = 65536,  // A rate of dropout is a multiple of one over this.
};

// out = addend + the gradient of scale * norm(x) with respect to x. Rows are 16-byte aligned, and `out` may be `grad`.
struct ExqNormBackward {
  const void* x;
  const void* grad;
  const void* norm;
  const void* addend;  // optional; strided like `out`
  void* out;
  int64_t x_stride, grad_stride, out_stride, rows;
  int32_t width, dtype, norm_offset;
  float norm_eps, scale;
};

// Gates `ups` into `inner`. In a backward, `inner` holds the grad first, and `gates` and `ups` become their gradients.
struct ExqGated {
  void* gates;
  void* ups;    // strided like `gates`. Rows are 16-byte aligned
  void* inner;  // [rows, width], where the width is a multiple of 8
  int64_t stride, rows;
  int32_t width, dtype, is_backward;
  ExqGating gating;
};

// Normalises and rotates the heads of a qkv projection, or finds that projection's gradient. ExqHeads and ExqVariant
// explain the fields. The columns of gates are neither read nor written.
struct ExqRotate {
  ExqHeads heads;
  void* out;                  // laid out like `qkv`, which it may be in a forward
  const void* grads[3];       // null in a forward; those of the queries, keys and values, each contiguous
  const float* angles;        // [rows, pairs, 2]: cosines and sines
  const float* query_scales;  // optional: [rows]
  int32_t pairs, adjacent, gated, norm_offset, normalises_values;
};

// [tokens, heads, size], with 16-byte aligned heads. The strides count elements.
struct ExqStridedHeads {
  const void* first;
  int32_t token_stride, head_stride;
};

// EXQ_TILE_TOKENS tokens of one sequence, or fewer at its end.
struct ExqTokenTile {
  int32_t first, sequence_first, sequence_end;
  int32_t index;  // among all tiles, in the order of their tokens
};

// Causal attention within each of many packed sequences, on sm_90a. Heads are 64 or 128 wide.
struct ExqPackedAttention {
  ExqStridedHeads queries, keys, values;
  void* out;                  // [tokens, query heads, size]
  float* totals;              // [query heads, tokens]: the scores' log-sum-exps
  const ExqTokenTile* tiles;  // all tiles with the most earlier tokens first, and again with the most later ones first
  const void* grad;           // like `out`; null in a forward, as the next two are
  void* grads[3];             // the queries', like `out`; the keys' and values', as [splits, tokens, kv heads, size]
  float* statistics;          // scratch: [2, query heads, tile_count * EXQ_TILE_TOKENS]
  int32_t tokens, tile_count, query_heads, kv_heads, size, dtype, multiprocessors;
  int32_t window;  // how many tokens a query sees at most, with its own
  int32_t splits;  // how many blocks share the query heads of a kv head. The caller adds up their gradients
  int32_t turns;
  float scale;
};

// One factor of a LoRA, and its block of a packed matrix. Offsets count elements.
struct ExqFactor {
  const void* weight;  // contiguous
  int64_t packed_offset, grad_offset;
  int32_t rows, columns, packed_stride, dtype;
  float scale;
};

// Packing writes scale * weight into each block. Unpacking writes scale * each block into a contiguous gradient.
struct ExqFactors {
  void* packed;  // in `dtype` for packing, and fp32 for unpacking
  void* grads;   // in `grads_dtype`, which is `dtype` or fp32
  int32_t count, dtype, grads_dtype;
  ExqFactor factors[EXQ_FACTORS_AT_ONCE];
};

// Writes copies of x side by side, each under a mask of its own. A backward masks such copies and adds them up.
// A mask depends only on the seed, the copy's stream, the row and the column, so it is never stored.
struct ExqDropout {
  const void* x;  // contiguous, as `out` is
  void* out;
  const uint64_t* seed;
  int64_t rows, first_row;
  int32_t width, copies, dtype, is_backward;  // the width is a multiple of 8
  uint32_t streams[EXQ_DROPOUT_COPIES];
  uint32_t rates[EXQ_DROPOUT_COPIES];  // in EXQ_DROPOUT_STEPS
};

// The cross-entropy of each row's scores, which are cap * tanh(logits / divisor / cap), or logits / divisor.
struct ExqCrossEntropy {
  void* logits;  // [rows, vocabulary]. Unless `grad_scale` is 0, they become that times the gradient of their loss
  const int64_t* labels;
  float* losses;
  int64_t rows;
  int32_t vocabulary, dtype;
  float divisor, cap, grad_scale;  // a cap of 0 means none
};

// The backward of adding up each token's weighted results. Row r of `results` belongs to choice choices[r].
struct ExqCombineBackward {
  const void* grad;        // [tokens, width], where the width is a multiple of 8
  void* results;           // They become their own gradient.
  const int64_t* choices;  // token * k + the rank of the choice
  const float* weights;    // [tokens, k], like the next
  float* weight_grads;
  int64_t results_stride, rows;
  int32_t k, width, dtype;
};

EXQ_API int exq_norm_backward(const ExqQueue*, const ExqNormBackward*);
EXQ_API int exq_gated(const ExqQueue*, const ExqGated*);
EXQ_API int exq_rotate(const ExqQueue*, const ExqRotate*);
EXQ_API int exq_pack_factors(const ExqQueue*, const ExqFactors*);
EXQ_API int exq_unpack_factors(const ExqQueue*, const ExqFactors*);
EXQ_API int exq_dropout(const ExqQueue*, const ExqDropout*);
EXQ_API int exq_cross_entropy(const ExqQueue*, const ExqCrossEntropy*);
EXQ_API int exq_combine_backward(const ExqQueue*, const ExqCombineBackward*);
