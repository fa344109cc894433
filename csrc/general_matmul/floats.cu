// The narrow matmul's other variants, for floats.
#include "floats/formats.cuh"
#include "general_matmul/exq_general_matmul.h"
#include "matmul/narrow.cuh"

int exq_matmul_general_floats(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_float_format(args->dtype, args->weights, [&](auto type, auto format) {
    return launch_general<decltype(type), NarrowFormat<decltype(format)>, decltype(format)::kIsRare>(*queue, *args);
  });
}
