// The Hopper matmul, for integers.
#include "matmul/hopper.cuh"

int exq_matmul_hopper(const ExqQueue* queue, const ExqMatmul* args) {
  const ExqWeights& weights = args->weights;
  if (exq::is_common(args->dtype, weights) && weights.has_zeros && weights.span == exq::kStage) {
    using Reader = exq::WeightReader<exq::BF16, 4, exq::ScaleRows::kOneWithZeros>;
    return exq::launch_hopper<exq::BF16, Reader>(*queue, *args);
  }
  return exq::with_integer_reader(args->dtype, weights, [&](auto type, auto* reader) {
    return exq::launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(*queue, *args);
  });
}
