// The mixture of experts' part of the C ABI.
//
// Each token makes k choices of an expert, and choice c belongs to token c / k. Intermediate results have a row for
// each choice, in that order, so only the list of choices is ever sorted.
#pragma once

#include "matmul/exq_matmul.h"

enum ExqExpertSize {
  EXQ_MAX_EXPERTS = 1024,
  EXQ_EXPERT_TERMS = 2,  // the most adapters on one weight
  EXQ_NARROW_BATCH = 8,  // rows in a batch of the narrow matmul
  EXQ_HOPPER_BATCH = 128,
  EXQ_BATCH_WARPGROUPS = 3,  // the most warpgroups that multiply one batch
};

// A LoRA: an expert's outputs gain scale * b @ a @ x.
struct ExqExpertTerm {
  const void* a;
  const void* b;
  void* low;  // a @ x, in the dtype of x, in the order of `sorted`. Zeros fill its rows to a multiple of 8 ranks
  // Optional: points to the address of B's copies, which is null while there are none. So one graph serves both cases.
  const void* const* copies;
  int64_t copy_offset;                 // in bytes
  int64_t a_strides[3], b_strides[3];  // by expert, rank and input, and by expert, output and rank
  int32_t rank;                        // 0 for an unused term
  int32_t experts, outputs;
  int32_t dtype;  // that of x, or fp32
  float scale;
};

// Choices of one expert, which a block multiplies together.
struct ExqExpertBatch {
  int32_t expert, first, rows;  // `first` is a place in `sorted`; unused batches have no rows
};

struct ExqChoices {
  const int32_t* experts;   // each choice's expert; a number out of range chooses none
  int32_t* sorted;          // choices sorted by expert, those of none last; if null, each choice is a batch
  ExqExpertBatch* batches;  // [batch_count]
  int32_t count, expert_count, batch_rows, batch_count;
};

// A row of x for each choice: row c / fan. Rows are 16-byte aligned, and `inputs` a multiple of 8.
struct ExqExpertInput {
  const void* x;
  int64_t stride;
  int32_t inputs, fan, dtype;
};

// Computes the router's logits, and after them that of a shared expert's gate. For adapters it computes only `low`.
struct ExqScore {
  const void* x;       // rows are 16-byte aligned, and `inputs` is a multiple of 8
  const void* norm;    // optional RMSNorm weight applied to x first; one row only
  void* normed;        // receives that row, normalised
  const void* weight;  // [experts, inputs], aligned
  const void* bias;    // optional, like the next
  const void* gate;    // [inputs], in the dtype of x
  float* out;          // [rows, experts + 1]
  int64_t x_stride;
  int32_t rows, inputs, experts, block_outputs, warps, dtype, weight_dtype, bias_dtype, norm_offset;
  float norm_eps;
  ExqExpertTerm terms[EXQ_EXPERT_TERMS];
};

// Chooses each token's top k experts. Of equal scores, the first wins.
struct ExqRoute {
  const void* logits;
  const void* preferences;    // optional: added to the scores, for choosing alone
  const void* expert_scales;  // optional: factors of the weights
  const int32_t* slots;       // optional: each row's KV slot; a negative one marks padding, which chooses nothing
  int32_t* choices;           // [rows, k], like the next
  float* weights;
  int64_t logits_stride;
  int32_t rows, slots_stride, experts, k, dtype, logits_dtype, preferences_dtype, expert_scales_dtype;
  int32_t sigmoid;              // in place of a softmax
  int32_t normalises;           // scales a token's weights to a sum of 1
  int32_t groups, kept_groups;  // A group scores as its best expert does, or with a sigmoid as its best two do.
  float logit_scale, weight_scale;
  ExqExpertTerm terms[EXQ_EXPERT_TERMS];  // adapters whose B is still to be added to the logits
};

// out[c, i] = x[c / fan, order[expert, 0, i]], or zero where that is -1.
struct ExqExpertGather {
  ExqExpertInput input;  // of any alignment, if there is an order
  ExqChoices choices;
  const int32_t* order;  // optional: [experts, 2, columns]
  void* out;
  int32_t columns;
  int32_t sorts;  // the rows of `out` are in the order of `sorted`
};

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct ExqGating {
  ExqActivation activation;
  float limit, up_offset;
};

struct ExqExpertPart {
  const void* records;  // [experts, tiles, words]
  int32_t first, step;  // where its outputs are among those of the bias and of the terms
  int64_t offset;       // where it is in a slot of `places`
};

struct ExqExpertMatmul {
  ExqExpertInput input;
  ExqChoices choices;
  ExqWeights weights;  // the format of one expert of one part
  ExqExpertPart parts[2];
  const int64_t* places;  // optional, for the narrow matmul: each expert's slot in a cache, or 0. See exq_cache.h
  ExqExpertTerm terms[EXQ_EXPERT_TERMS];  // only for the adapted matmuls
  const void* bias;                       // optional
  const void* gates;                      // optional, strided like `out`: the gates for a single part
  void* out;  // [choices, 32 * tiles], with zeros past the outputs. Rows without an expert are left alone
  int64_t bias_stride;
  int32_t outputs;
  int32_t gated;           // there are two parts, and the first has the gates
  int32_t gates_itself;    // the one part's outputs are their own gates, as in a squared ReLU
  int32_t follows;         // a shrink or a narrow matmul with these choices has been queued before
  int32_t is_input_ready;  // x was complete before the last kernel let this one start
  int32_t sorts;  // for the Hopper matmul: the rows of `out` are in the order of `sorted`, as those of its input are
  int32_t blocks, warps, depth, shared_bytes, grid;  // see hf_exq/ops/launch/shapes.py
  ExqGating gating;
  // Only the Hopper matmul takes these two.
  ExqUpdate update;    // for one part with no terms
  int32_t out_stride;  // at least 32 * tiles
};

// As ExqTransposedMatmul. The stored parts are of one size, and are the first expert's.
struct ExqTransposedExperts {
  ExqExpertMatmul matmul;
  ExqWeights stored;
};

// out = residual + the weighted sum of a token's results + sigmoid(shared_gate) * shared
struct ExqCombine {
  ExqChoices choices;
  const float* weights;  // optional
  const void* results;
  const void* shared;  // optional, like the next two. It and `residual` are contiguous, as `out` is
  const void* shared_gate;
  const void* residual;
  void* out;
  int64_t results_stride, shared_gate_stride;
  int32_t k, width, dtype, shared_gate_dtype;  // the width is a multiple of 8
  const int32_t* places;                       // optional: each choice's row of the results
};

// Fills an adapter's `low` for every choice.
struct ExqExpertShrink {
  ExqExpertInput input;
  ExqChoices choices;
  ExqExpertTerm term;
  int32_t follows;    // as in ExqExpertMatmul
  int32_t is_sorted;  // the rows of x are in the order of `sorted`
};

// Copies PEFT's B, [outputs, rank, experts], to [experts, outputs, rank] in the dtype of x.
struct ExqFactorCopy {
  const void* b;
  void* copy;
  int32_t size;  // outputs * rank, which is even
  int32_t experts, dtype, b_dtype;
};

EXQ_API int exq_score(const ExqQueue*, const ExqScore*);
EXQ_API int exq_route(const ExqQueue*, const ExqRoute*);
EXQ_API int exq_batch_choices(const ExqQueue*, const ExqChoices*);  // fills `sorted` and `batches`
EXQ_API int exq_expert_gather(const ExqQueue*, const ExqExpertGather*);
EXQ_API int exq_combine(const ExqQueue*, const ExqCombine*);
EXQ_API int exq_expert_shrink(const ExqQueue*, const ExqExpertShrink*);
EXQ_API int exq_copy_factor(const ExqQueue*, const ExqFactorCopy*);
