// Dequantizes integer weights. dequantize.cuh divides the work, and values.cuh decodes them.
#include "matmul/dequantize.cuh"

#include "matmul/values.cuh"

int exq_dequantize(const ExqQueue* queue, const ExqDequantize* args) {
  using namespace exq;
  return with_constant<4, 8>(args->weights.bits, [&](auto bits) {
    return launch_dequantize<IntegerValues<decltype(bits)::value>>(*queue, *args);
  });
}
