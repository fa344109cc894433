// Reading the choices of a step, their rows and weights, and the adapters' terms for them.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "experts/exq_experts.h"

namespace exq::experts {

// -1 for none.
__device__ inline int expert_of(const ExqChoices& choices, int choice) {
  const int expert = choices.experts ? choices.experts[choice] : 0;
  return unsigned(expert) < unsigned(choices.expert_count) ? expert : -1;
}

__device__ inline ExqExpertBatch batch_at(const ExqChoices& choices, int number) {
  if (choices.batches) return choices.batches[number];
  const int expert = expert_of(choices, number);
  return {expert, number, expert >= 0};
}

__device__ inline int choice_at(const ExqChoices& choices, int place) {
  return choices.sorted ? choices.sorted[place] : place;
}

template <class T>
__device__ const T* row_of(const ExqExpertInput& input, int choice) {
  return static_cast<const T*>(input.x) + choice / input.fan * input.stride;
}

struct ExpertTile {
  const char* record;

  __device__ ExpertTile(const ExqExpertMatmul& args, int expert, int part, int index)
      : record(static_cast<const char*>(args.parts[part].records) +
               (int64_t(expert) * args.weights.tiles + index) * args.weights.tile_bytes) {}

  __device__ const char* codes(const ExqWeights&) const { return record; }
  __device__ const char* scale_rows(const ExqWeights& weights) const { return record + weights.code_bytes; }
};

// The comparisons keep a NaN.
template <class T>
__device__ float gate_of(const ExqGating& gating, float gate, float up) {
  const float limit = gating.limit;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return apply_gate<T>(gating.activation, gate > limit ? limit : gate, up + gating.up_offset);
}

// What the adapters add to one output.
template <class T>
__device__ float expand(const ExqExpertTerm (&terms)[EXQ_EXPERT_TERMS], int choice, int expert, int output) {
  float total = 0;
#pragma unroll 1
  for (const ExqExpertTerm& term : terms) {
    const int64_t first = expert * term.b_strides[0] + output * term.b_strides[1];
    const float* low = term.low + int64_t(choice) * term.rank;
#pragma unroll 8
    for (int rank = 0; rank < term.rank; ++rank)
      total += term.scale * low[rank] * read_float<T>(term.b, term.dtype, first + rank * term.b_strides[2]);
  }
  return total;
}

}  // namespace exq::experts
