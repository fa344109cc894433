// The experts' tiled matmul, for integers.
#include "experts/matmul.cuh"

#include "matmul/step.cuh"

int exq_experts_tiled(const ExqQueue* queue, const ExqExpertMatmul* args) {
  return exq::with_integer_format(args->input.dtype, args->weights, [&](auto type, auto format) {
    return exq::experts::launch_tiled<decltype(type), decltype(format)>(*queue, *args);
  });
}
