// The experts' narrow matmul, with adapters.
#include "experts/matmul.cuh"

#include "adapted_experts/exq_adapted_experts.h"
#include "floats/formats.cuh"
#include "matmul/step.cuh"

int exq_experts_narrow_adapted(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_integer_format(args->input.dtype, args->weights, [&](auto type, auto format) {
    return exq::experts::launch_narrow<decltype(type), decltype(format), true>(*queue, *args);
  });
}

int exq_experts_narrow_adapted_floats(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_float_format(args->input.dtype, args->weights, [&](auto type, auto format) {
    return exq::experts::launch_narrow<decltype(type), decltype(format), true>(*queue, *args);
  });
}
