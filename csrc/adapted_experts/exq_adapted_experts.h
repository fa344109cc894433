// What only experts with adapters need.
#pragma once

#include "experts/exq_experts.h"

struct ExqExpertShrink {
  ExqExpertInput input;
  ExqChoices choices;
  ExqExpertTerm term;
  int32_t follows;    // as for a matmul
  int32_t is_sorted;  // the rows of x are in the order of `sorted`
};

// From PEFT's B, [outputs, rank, experts], to [experts, outputs, rank] in the dtype of x.
struct ExqFactorCopy {
  const void* b;
  void* copy;
  int32_t size;  // outputs * rank, which is even
  int32_t experts, dtype, b_dtype;
};

EXQ_API int exq_expert_shrink(const ExqQueue*, const ExqExpertShrink*);
EXQ_API int exq_copy_factor(const ExqQueue*, const ExqFactorCopy*);

// The plain matmuls have no registers to spare for the terms.
EXQ_API int exq_experts_narrow_adapted(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_narrow_adapted_floats(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_tiled_adapted(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_tiled_adapted_floats(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_hopper_adapted(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_hopper_adapted_floats(const ExqQueue*, const ExqExpertMatmul*);
