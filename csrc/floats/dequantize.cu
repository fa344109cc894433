// Dequantizes float weights. matmul/dequantize.cuh divides the work, and values.cuh decodes them.
#include "matmul/dequantize.cuh"

#include "floats/values.cuh"

int exq_dequantize_floats(const ExqQueue* queue, const ExqDequantize* args) {
  using namespace exq;
  return with_encoding(args->weights,
                       [&](auto format) { return launch_dequantize<FloatValues<decltype(format)>>(*queue, *args); });
}
