// The experts' Hopper matmul, for floats.
#include "experts/hopper.cuh"

#include "float_experts/exq_float_experts.h"
#include "floats/hopper_weights.cuh"

int exq_experts_hopper_floats(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_float_reader(args->input.dtype, args->weights, [&](auto type, auto* reader) {
    return exq::experts::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(*queue, *args);
  });
}
