// The narrow matmul's other variants, for integers.
#include "matmul/narrow.cuh"

#include "general_matmul/exq_general_matmul.h"

int exq_matmul_general(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_integer_format(args->dtype, args->weights, [&](auto type, auto format) {
    return launch_general<decltype(type), decltype(format)>(*queue, *args, args->weights.scale_dtype == EXQ_F32);
  });
}
