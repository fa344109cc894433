// The Hopper matmul, for floats.
#include "matmul/hopper.cuh"

#include "floats/hopper_weights.cuh"

int exq_matmul_hopper_floats(const ExqQueue* queue, const ExqMatmul* args) {
  return exq::with_float_reader(args->dtype, args->weights, [&](auto type, auto* reader) {
    return exq::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(*queue, *args);
  });
}
