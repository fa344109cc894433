// The Hopper matmul, for integers.
#include "matmul/hopper.cuh"

int exq_matmul_hopper(const ExqQueue* queue, const ExqMatmul* args) {
  return exq::with_integer_reader(args->dtype, args->weights, [&](auto type, auto* reader) {
    return exq::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(*queue, *args);
  });
}
