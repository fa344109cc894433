// Training's part of the C ABI. A `grad` is the gradient of the loss with respect to a forward's output.
#pragma once

#include "attention/exq_attention.h"
#include "experts/exq_experts.h"

enum ExqTrainingSize {
  EXQ_FACTORS_AT_ONCE = 16,
  EXQ_SLICES_AT_ONCE = 8,
  EXQ_GATED_RANKS = 16,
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
  int32_t norms;  // `norm` has this many weights side by side, which the rows take in turn.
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
  int32_t splits;  // The keys' and values' gradients are each the sum of this many tensors, one after another.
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
  float scale;
};

// The softmax of some queries' scores, cap * tanh(scale * products / cap), or its backward. Tensors are contiguous.
struct ExqBlockScores {
  const float* products;  // [kv_heads, queries, group, keys], like the next three
  void* weights;
  const float* weight_grads;  // null in a forward, as the next three are
  void* product_grads;
  const void* out;  // [tokens, query heads, size]: attention's output, and then its gradient
  const void* grad;
  float* totals;          // [tokens, query heads]: the scores' log-sum-exps, which the forward writes
  const int64_t* firsts;  // Token t sees the keys from firsts[t] to before ends[t].
  const int64_t* ends;
  // Optional: [tokens, chosen]. A token with more whole groups of keys sees only these, and the unfinished one.
  const int32_t* groups;
  int32_t chosen, group_tokens;
  int32_t first_query, queries, first_key, keys, kv_heads, group, size, dtype;
  float scale, cap;  // a cap of 0 means none
};

// One factor of a LoRA as [experts, ranks, columns], and its place in a packed matrix. Strides count elements.
struct ExqFactor {
  const void* weight;
  int64_t packed_offset;
  int32_t experts, ranks, columns, expert_stride, rank_stride, column_stride, packed_ranks, packed_stride, dtype;
  float scale;
};

// Writes scale * weight to each factor's place.
struct ExqFactors {
  void* packed;
  int32_t count, dtype;
  ExqFactor factors[EXQ_FACTORS_AT_ONCE];
};

// Some columns of an x, some ranks of its `low`, and the factor between them, as [experts, ranks, columns].
struct ExqRankSlice {
  int64_t factor_offset;
  int32_t side;                                       // which x and `low`
  int32_t first_column, columns, first_rank, ranks;   // The first rank is even.
  int32_t expert_stride, rank_stride, column_stride;  // A packed factor's columns are adjacent, and its rows aligned.
  uint32_t stream, rate;  // x has dropout at this rate, in EXQ_DROPOUT_STEPS. Slices of one stream have the same masks
  int32_t skipped;        // The first few columns only align x, and have no gradient.
  float scale;
};

// Rows of x are aligned, and zeros fill them to a multiple of 8.
struct ExqThinSide {
  void* x;
  void* low;  // [rows, ranks]
  int64_t stride;
};

// LoRA's products in which the rank is a dimension. training/parts/lora.py relies on the order up to `accumulates`.
struct ExqThinProducts {
  ExqThinSide sides[2];
  void* factors;            // packed in `dtype`, or their fp32 gradients
  int32_t rows, first_row;  // Masks count rows from `first_row`.
  int32_t multiprocessors, accumulates;
  const uint64_t* seed;
  const int32_t* ends;  // optional: the rows are sorted by expert, and each one's end here. `choices` has their batches
  ExqChoices choices;
  int32_t ranks, count, dtype;
  uint32_t units;  // set by the launcher
  ExqRankSlice slices[EXQ_SLICES_AT_ONCE];
};

// A gate's backward, which leaves `inner` as it is, with three slices' gradients of up to EXQ_GATED_RANKS and no
// dropout: two in `before`, whose x are the gradients of the gates and the ups, and one in `after`, whose x is the
// gate's result.
struct ExqGatedOuter {
  ExqGated gated;
  ExqThinProducts before, after;
};

// Sorts the choices by expert. Every choice has one.
struct ExqSortChoices {
  const int32_t* choices;
  int32_t* order;  // each sorted row's choice, and in the next two its token and its expert
  int32_t* tokens;
  int32_t* experts;
  int32_t* places;  // each choice's sorted row
  int32_t* ends;    // of each expert's rows
  int32_t count, k, expert_count;
};

// Finds the logits' gradient from that of the weights which `route` gave.
struct ExqRouteBackward {
  ExqRoute route;
  const float* weight_grads;
  void* logit_grads;   // [rows, experts], in the dtype of the activations
  float* scale_grads;  // optional zeros of that shape: each token's share of the gradient of `expert_scales`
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
  const int32_t* choices;  // token * k + the rank of the choice
  const float* weights;    // [tokens, k], like the next
  float* weight_grads;
  int64_t results_stride, rows;
  int32_t k, width, dtype;
};

EXQ_API int exq_norm_backward(const ExqQueue*, const ExqNormBackward*);
EXQ_API int exq_gated(const ExqQueue*, const ExqGated*);
EXQ_API int exq_rotate(const ExqQueue*, const ExqRotate*);
EXQ_API int exq_block_softmax(const ExqQueue*, const ExqBlockScores*);
EXQ_API int exq_pack_factors(const ExqQueue*, const ExqFactors*);
EXQ_API int exq_shrink(const ExqQueue*, const ExqThinProducts*);
EXQ_API int exq_outer(const ExqQueue*, const ExqThinProducts*);
EXQ_API int exq_gated_outer(const ExqQueue*, const ExqGatedOuter*);
EXQ_API int exq_expand_dropped(const ExqQueue*, const ExqThinProducts*);
EXQ_API int exq_sort_choices(const ExqQueue*, const ExqSortChoices*);
EXQ_API int exq_route_backward(const ExqQueue*, const ExqRouteBackward*);
EXQ_API int exq_cross_entropy(const ExqQueue*, const ExqCrossEntropy*);
EXQ_API int exq_combine_backward(const ExqQueue*, const ExqCombineBackward*);
