// The tiled matmul, for floats.
#include "matmul/tiled.cuh"

#include "floats/formats.cuh"

int exq_matmul_tiled_floats(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_float_format(args->dtype, args->weights, [&](auto type, auto format) {
    return launch_tiled<decltype(type), decltype(format)>(*queue, *args);
  });
}
