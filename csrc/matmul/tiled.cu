// The tiled matmul, for integers.
#include "matmul/tiled.cuh"

#include "matmul/step.cuh"

int exq_matmul_tiled(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_integer_format(args->dtype, args->weights, [&](auto type, auto format) {
    return launch_tiled<decltype(type), decltype(format)>(*queue, *args);
  });
}
