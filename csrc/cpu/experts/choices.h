// Looks up a step's choices of experts, and each choice's input row.
#pragma once

#include "cpu/runtime/launch.h"
#include "experts/exq_experts.h"

namespace exq::experts {

// Expert -1 means none.
inline int expert_of(const ExqChoices& choices, int64_t choice) {
  const int expert = choices.experts[choice];
  return unsigned(expert) < unsigned(choices.expert_count) ? expert : -1;
}

inline ExqExpertBatch batch_at(const ExqChoices& choices, int number) {
  if (choices.batches) return choices.batches[number];
  const int expert = expert_of(choices, number);
  return {expert, number, expert >= 0};
}

inline int choice_at(const ExqChoices& choices, int place) { return choices.sorted ? choices.sorted[place] : place; }

inline const char* row_of(const ExqExpertInput& input, int choice) {
  return at(input.x, input.dtype, choice / input.fan * input.stride);
}

}  // namespace exq::experts
