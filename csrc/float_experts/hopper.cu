// The experts' Hopper matmul, for floats.
#include "experts/hopper.cuh"

#include "float_experts/exq_float_experts.h"
#include "floats/hopper_weights.cuh"

int exq_experts_hopper_floats(const ExqQueue* queue, const ExqExpertMatmul* args) {
  using namespace exq;
  return with_dtype(args->input.dtype, [&](auto type) {
    using T = decltype(type);
    return with_encoding(args->weights, [&](auto format) {
      return experts::launch_hopper<T, FloatReader<T, decltype(format)>>(*queue, *args);
    });
  });
}
