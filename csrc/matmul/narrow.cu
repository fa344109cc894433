// The narrow matmul, for integers.
#include "matmul/narrow.cuh"

int exq_matmul_narrow(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_integer_format(args->dtype, args->weights, [&](auto type, auto format) {
    return launch_plain<decltype(type), decltype(format)>(*queue, *args, args->weights.scale_dtype == EXQ_F32);
  });
}
