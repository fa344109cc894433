// The experts' narrow matmul, for floats.
#include "experts/matmul.cuh"

#include "float_experts/exq_float_experts.h"
#include "floats/formats.cuh"

int exq_experts_narrow_floats(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_float_format(args->input.dtype, args->weights, [&](auto type, auto format) {
    return exq::experts::launch_narrow<decltype(type), decltype(format)>(*queue, *args);
  });
}
