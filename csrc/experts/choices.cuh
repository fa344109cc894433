// Reading the choices of a step, their rows and weights, and the adapters' terms for them.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "experts/exq_experts.h"

namespace exq::experts {

// These three read past L1, as they may be called before the wait. An expert is -1 for none.
__device__ inline int expert_of(const ExqChoices& choices, int choice) {
  const int expert = choices.experts ? __ldcg(choices.experts + choice) : 0;
  return unsigned(expert) < unsigned(choices.expert_count) ? expert : -1;
}

__device__ inline ExqExpertBatch batch_at(const ExqChoices& choices, int number) {
  if (const ExqExpertBatch* all = choices.batches)
    return {__ldcg(&all[number].expert), __ldcg(&all[number].first), __ldcg(&all[number].rows)};
  const int expert = expert_of(choices, number);
  return {expert, number, expert >= 0};
}

__device__ inline int choice_at(const ExqChoices& choices, int place) {
  return choices.sorted ? __ldcg(choices.sorted + place) : place;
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

// An output's place among those of the bias and of the terms.
__device__ inline int among_all(const ExqExpertMatmul& args, int part, int output) {
  return args.parts[part].first + min(output, args.outputs - 1) * args.parts[part].step;
}

template <class T>
__device__ float bias_of(const ExqExpertMatmul& args, int expert, int part, int output) {
  const T* bias = static_cast<const T*>(args.bias);
  return bias ? to_float(bias[expert * args.bias_stride + among_all(args, part, output)]) : 0;
}

// The comparisons keep a NaN.
template <class T>
__device__ float gate_of(const ExqGating& gating, float gate, float up) {
  const float limit = gating.limit;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return apply_gate<T>(gating.activation, gate > limit ? limit : gate, up + gating.up_offset);
}

// Every `step`-th from `first` on.
struct Share {
  int first = 0, step = 1;
};

__device__ inline int64_t place_in_b(const ExqExpertTerm& term, int expert, int output, int rank) {
  return expert * term.b_strides[0] + output * term.b_strides[1] + rank * term.b_strides[2];
}

__device__ inline void prefetch_terms(const ExqExpertTerm (&terms)[EXQ_EXPERT_TERMS], int expert, int output,
                                      Share ranks) {
#pragma unroll 1
  for (int i = 0; i < EXQ_EXPERT_TERMS; ++i) {
    const int bytes = terms[i].dtype == EXQ_F32 ? 4 : 2;
#pragma unroll 1
    for (int rank = ranks.first; rank < terms[i].rank; rank += ranks.step)
      prefetch_to_l2(static_cast<const char*>(terms[i].b) + bytes * place_in_b(terms[i], expert, output, rank));
  }
}

// Calls `add(row, value)` with what some ranks of the adapters add to one output, in some rows of a batch.
template <class T, int AtOnce, class Add>
__device__ __forceinline__ void add_terms(const ExqExpertTerm (&terms)[EXQ_EXPERT_TERMS], const int32_t* sorted,
                                          ExqExpertBatch batch, int output, Share ranks, Share rows, Add add) {
#pragma unroll 1
  for (int number = 0; number < EXQ_EXPERT_TERMS; ++number) {
    const ExqExpertTerm& term = terms[number];
#pragma unroll 1
    for (int first = ranks.first; first < term.rank; first += AtOnce * ranks.step) {
      auto rank_at = [&](int i) { return min(first + i * ranks.step, term.rank - 1); };
      float factors[AtOnce];
      auto read = [&](int dtype) {
#pragma unroll
        for (int i = 0; i < AtOnce; ++i)
          factors[i] = read_float<T>(term.b, dtype, place_in_b(term, batch.expert, output, rank_at(i)));
      };
      term.dtype == EXQ_F32 ? read(EXQ_F32) : read(EXQ_F16);
#pragma unroll 1
      for (int row = rows.first; row < batch.rows; row += rows.step) {
        const float* low = term.low + int64_t(sorted ? sorted[batch.first + row] : batch.first + row) * term.rank;
        float total = 0;
#pragma unroll
        for (int i = 0; i < AtOnce; ++i)
          total += (first + i * ranks.step < term.rank ? factors[i] : 0) * low[rank_at(i)];
        add(row, term.scale * total);
      }
    }
  }
}

}  // namespace exq::experts
