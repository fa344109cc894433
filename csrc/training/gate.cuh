// The gate's backward, for 8 adjacent values.
#pragma once

#include "experts/choices.cuh"

namespace exq {

// Returns the gradients of the gate and of the up projection, and `gate_of` again. A clamped value has no gradient.
template <class T>
__device__ __forceinline__ Vector<float, 4> pull_back_gate(const ExqGating& gating, float gate, float up, float grad) {
  const float limit = gating.limit, linear = gating.activation.linear;
  const float x = gate > limit ? limit : gate, cubic = gating.activation.cubic * x * x;
  const float sigmoid = __fdividef(1, 1 + __expf(-x * (linear + cubic)));
  const float slope = sigmoid * (1 + x * (1 - sigmoid) * (linear + 3 * cubic));
  const float factor = fminf(fmaxf(up, -limit), limit) + gating.up_offset;
  return {grad * (gate > limit ? 0 : slope * factor), grad * (fabsf(up) > limit ? 0 : x * sigmoid),
          experts::gate_of<T>(gating, gate, up)};
}

// Replaces `gates` and `ups` by their gradients, and the gradient in `inner` by the forward's result.
template <class T>
__device__ __forceinline__ void pull_back_gate(const ExqGating& gating, Vector<uint32_t, 4>& gates,
                                               Vector<uint32_t, 4>& ups, Vector<uint32_t, 4>& inner) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 gate = T::widen(gates.at[i]), up = T::widen(ups.at[i]), grad = T::widen(inner.at[i]);
    const Vector<float, 4> even = pull_back_gate<T>(gating, gate.x, up.x, grad.x),
                           odd = pull_back_gate<T>(gating, gate.y, up.y, grad.y);
    gates.at[i] = T::narrow(even.at[0], odd.at[0]), ups.at[i] = T::narrow(even.at[1], odd.at[1]);
    inner.at[i] = T::narrow(even.at[2], odd.at[2]);
  }
}

}  // namespace exq
