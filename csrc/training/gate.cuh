// The gate's backward, for 8 adjacent values.
#pragma once

#include "experts/choices.cuh"

namespace exq {

// Whether the gate is SiLU with no clamp, which takes half the instructions.
__host__ __device__ inline bool is_plain(const ExqGating& gating) {
  return gating.activation.linear == 1 && !gating.activation.cubic && gating.limit == INFINITY && !gating.up_offset;
}

// Returns the gradients of the gate and of the up projection, and `gate_of` again. A clamped value has no gradient.
template <class T, bool IsPlain>
__device__ __forceinline__ Vector<float, 4> pull_back_gate(const ExqGating& gating, float gate, float up, float grad) {
  const float limit = gating.limit, linear = IsPlain ? 1 : gating.activation.linear;
  const bool is_gate_clamped = !IsPlain && gate > limit, is_up_clamped = !IsPlain && fabsf(up) > limit;
  const float x = is_gate_clamped ? limit : gate, cubic = IsPlain ? 0 : gating.activation.cubic * x * x;
  const float divisor = 1 + __expf(-(x * (linear + cubic)));
  const float sigmoid = __fdividef(1, divisor), activated = __fdividef(x, divisor);
  const float slope = sigmoid * (1 + x * (1 - sigmoid) * (linear + 3 * cubic));
  const float factor = IsPlain ? up : (is_up_clamped ? copysignf(limit, up) : up) + gating.up_offset;
  return {is_gate_clamped ? 0 : grad * slope * factor, is_up_clamped ? 0 : grad * activated,
          rounded<T>(activated) * factor};
}

// Replaces `gates` and `ups` by their gradients, and the gradient in `inner` by the forward's result.
template <class T, bool IsPlain = false>
__device__ __forceinline__ void pull_back_gate(const ExqGating& gating, Vector<uint32_t, 4>& gates,
                                               Vector<uint32_t, 4>& ups, Vector<uint32_t, 4>& inner) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 gate = T::widen(gates.at[i]), up = T::widen(ups.at[i]), grad = T::widen(inner.at[i]);
    const Vector<float, 4> even = pull_back_gate<T, IsPlain>(gating, gate.x, up.x, grad.x),
                           odd = pull_back_gate<T, IsPlain>(gating, gate.y, up.y, grad.y);
    gates.at[i] = T::narrow(even.at[0], odd.at[0]), ups.at[i] = T::narrow(even.at[1], odd.at[1]);
    inner.at[i] = T::narrow(even.at[2], odd.at[2]);
  }
}

}  // namespace exq
