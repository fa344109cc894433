// The experts' Hopper matmul, for integers.
#include "experts/hopper.cuh"

int exq_experts_hopper(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_integer_reader(args->input.dtype, args->weights, [&](auto type, auto* reader) {
    return exq::experts::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(*queue, *args);
  });
}
