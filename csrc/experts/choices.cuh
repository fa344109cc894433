// Looks up a step's choices of experts, and each choice's input row, weight tile and bias.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "experts/exq_experts.h"

namespace exq::experts {

// The next three functions bypass L1, as they may run before `wait_for_previous_kernel`. Expert -1 means none.
__device__ inline int expert_of(const ExqChoices& choices, int choice) {
  const int expert = __ldcg(choices.experts + choice);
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

// Calls `visit(choice, expert)` for the thread's share.
template <class Visit>
__device__ __forceinline__ void for_each_choice(const ExqChoices& choices, Visit visit) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < choices.count; first += kAtOnce * blockDim.x) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      experts[i] = expert_of(choices, min(int(first + i * blockDim.x), choices.count - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int choice = first + i * blockDim.x; choice < choices.count) visit(choice, experts[i]);
    }
  }
}

// Returns how many keys come before `keys[own]` in a stable descending sort. `count` is a multiple of 4.
__device__ inline int place_among(const int* keys, int count, int own) {
  const int key = keys[own];
  int place = 0;
#pragma unroll 4
  for (int first = 0; first < count; first += 4) {
    const Vector<int, 4> others = vector_at<4>(keys + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) place += others.at[i] > key - (first + i < own);
  }
  return place;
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

  // Takes the tile from the expert's slot in a cache, if it has one.
  __device__ ExpertTile or_cached(const ExqExpertMatmul& args, int expert, int part, int index) const {
    ExpertTile tile = *this;
    if (const int64_t slot = args.places ? __ldcg(args.places + expert) : 0)
      tile.record =
          reinterpret_cast<const char*>(slot + args.parts[part].offset + index * int64_t(args.weights.tile_bytes));
    return tile;
  }

  __device__ const char* codes(const ExqWeights&) const { return record; }
  __device__ const char* scale_rows(const ExqWeights& weights) const { return record + weights.code_bytes; }
};

// Returns an output's index in the bias and in the adapters' B, which cover both parts.
__device__ inline int among_all(const ExqExpertMatmul& args, int part, int output) {
  return args.parts[part].first + min(output, args.outputs - 1) * args.parts[part].step;
}

template <class T>
__device__ float bias_of(const ExqExpertMatmul& args, int expert, int part, int output) {
  const T* bias = static_cast<const T*>(args.bias);
  return bias ? to_float(bias[expert * args.bias_stride + among_all(args, part, output)]) : 0;
}

// Clamps and gates. It compares rather than call fminf, so that a NaN survives.
template <class T>
__device__ float gate_of(const ExqGating& gating, float gate, float up) {
  const float limit = gating.limit;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return apply_gate<T>(gating.activation, gate > limit ? limit : gate, up + gating.up_offset);
}

}  // namespace exq::experts
