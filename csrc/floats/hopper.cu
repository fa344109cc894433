// The Hopper matmul, for floats.
#include "matmul/hopper.cuh"

#include "floats/hopper_weights.cuh"

int exq_matmul_hopper_floats(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_dtype(args->dtype, [&](auto type) {
    using T = decltype(type);
    return with_encoding(
        args->weights, [&](auto format) { return launch_hopper<T, FloatReader<T, decltype(format)>>(*queue, *args); });
  });
}
