// The narrow matmul, for floats.
#include "matmul/narrow.cuh"

#include "floats/formats.cuh"

int exq_matmul_narrow_floats(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_float_format(args->dtype, args->weights, [&](auto type, auto format) {
    if constexpr (decltype(format)::kIsRare) return cudaErrorInvalidValue;
    else return launch_plain<decltype(type), NarrowFormat<decltype(format)>>(*queue, *args);
  });
}
