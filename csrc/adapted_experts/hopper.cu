// The experts' Hopper matmul, with adapters.
#include "experts/hopper.cuh"

#include "adapted_experts/exq_adapted_experts.h"
#include "floats/hopper_weights.cuh"

int exq_experts_hopper_adapted(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_integer_reader(args->input.dtype, args->weights, [&](auto type, auto* reader) {
    return exq::experts::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>, true>(*queue, *args);
  });
}

int exq_experts_hopper_adapted_floats(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_float_reader(args->input.dtype, args->weights, [&](auto type, auto* reader) {
    return exq::experts::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>, true>(*queue, *args);
  });
}
