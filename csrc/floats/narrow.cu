// The narrow matmul, for floats.
#include "matmul/narrow.cuh"

#include "floats/formats.cuh"

int exq_matmul_narrow_floats(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  return with_float_format(args->dtype, args->weights, [&](auto type, auto format) {
    using Format = std::conditional_t<std::is_same_v<decltype(format), Indices>, Floats<TableWithPairs, EXQ_F32, 64>,
                                      decltype(format)>;
    return launch_narrow<decltype(type), Format, Format::kIsRare>(*queue, *args);
  });
}
