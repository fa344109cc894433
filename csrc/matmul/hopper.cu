// The Hopper matmul, for integers.
#include "matmul/hopper.cuh"

int exq_matmul_hopper(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const ExqWeights& weights = args->weights;
  if (args->dtype == EXQ_BF16 && weights.bits == 4 && !weights.has_zeros && weights.scale_dtype != EXQ_F32)
    return launch_hopper<BF16, WeightReader<BF16, 4, true>>(*queue, *args);
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    return with_constant<4, 8>(weights.bits, [&](auto bits) {
      return launch_hopper<T, WeightReader<T, decltype(bits)::value, false>>(*queue, *args);
    });
  });
}
