// Two narrow matmuls of different types in one launch, such as q and k in Q4_K with v in Q6_K. A launch of its own
// would cost the small one several microseconds, however few weights it has.
#pragma once

#include "blocks/step.cuh"
#include "matmul/narrow.cuh"

namespace exq::blocks {
namespace {

// The second has the larger codes, so its blocks start first.
template <class T, class First, class Second>
__global__ void __launch_bounds__(32 * kNarrowWarps, 1) matmul_pair(const __grid_constant__ ExqMatmulPair args) {
  if (blockIdx.x < args.second.blocks) multiply_narrow<T, Formats<Second>, 1, false, false>(args.second, blockIdx.x);
  else multiply_narrow<T, Formats<First>, 1, false, false>(args.first, blockIdx.x - args.second.blocks);
}

template <class First, class Second>
cudaError_t run_pair(const ExqQueue& queue, const ExqMatmulPair& args) {
  const Grid grid{dim3(args.first.blocks + args.second.blocks), 32 * args.first.warps, args.first.shared_bytes};
  return with_dtype(args.first.dtype,
                    [&](auto type) { return launch<matmul_pair<decltype(type), First, Second>>(queue, grid, args); });
}

}  // namespace
}  // namespace exq::blocks
