// Packed weights to a dense matrix, for cuBLAS and for `dequantize()`. A warp takes one stage of a tile.
#include "matmul/record.cuh"

namespace exq {
namespace {

constexpr int kWarps = 4;

// A lane's 8 values of a chunk, as stored.
template <class Out>
using Eight = Vector<std::conditional_t<std::is_same_v<Out, float>, float2, uint32_t>, 4>;

template <class Out, int Bits>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ ExqDequantize args) {
  const ExqWeights& weights = args.weights;
  const int stage = blockIdx.x * kWarps + warp_index(), quad = lane_index() / 4;
  const Tile tile(weights, blockIdx.y, false);
  const int first_output = int(tile.index) * kTile,
            first_row = weights.parts[tile.part].first_output + first_output - args.first;
  if (stage >= weights.stages || first_row + kTile <= 0 || first_row >= args.count) return wait_for_previous_kernel();

  Run runs[Bits];
#pragma unroll
  for (int run = 0; run < Bits; ++run) runs[run] = read_run(tile.codes(weights), stage * Bits + run);
  uint32_t zeros[kChunks];
  Vector<float, 4> scales[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const char* row =
        tile.scale_rows(weights) + (stage * kStage + chunk * kChunk) / weights.span * weights.scale_row_bytes;
    zeros[chunk] = read_zeros<Bits>(weights, row), scales[chunk] = read_scales(weights, row);
  }
  wait_for_previous_kernel();

  // One output of each quad at a time goes through shared memory, so that a store fills whole lines.
  constexpr int kEights = kStage / 8;
  __shared__ Eight<Out> staged[kWarps][8][kEights + 4];
  using Unpack = Unpacker<F16, Bits>;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Fragments codes = Unpack(zeros[chunk])(chunk, [&](int run) { return runs[run]; });
      const float scale = scales[chunk].at[i] / Unpack::kUnit;
      Eight<Out> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 code = F16::widen(codes.at[i / 2][j / 2][2 * (j % 2) + i % 2]);
        if constexpr (std::is_same_v<Out, float>) pairs.at[j] = {code.x * scale, code.y * scale};
        else pairs.at[j] = Out::narrow(code.x * scale, code.y * scale);
      }
      staged[warp_index()][quad][4 * chunk + lane_index() % 4] = pairs;
    }
    __syncwarp();
#pragma unroll
    for (int from_quad = lane_index() / kEights; from_quad < 8; from_quad += 32 / kEights) {
      const int in_tile = 4 * from_quad + i, row = first_row + in_tile;
      if (row < 0 || row >= args.count || first_output + in_tile >= weights.parts[tile.part].outputs) continue;
      static_cast<Eight<Out>*>(args.out)[(int64_t(row) * weights.stages + stage) * kEights + lane_index() % kEights] =
          staged[warp_index()][from_quad][lane_index() % kEights];
    }
    __syncwarp();
  }
}

}  // namespace
}  // namespace exq

int exq_dequantize(const ExqQueue* queue, const ExqDequantize* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(args->weights.stages, kWarps), args->weights.tiles), 32 * kWarps};
  auto run = [&](auto out) {
    using Out = decltype(out);
    return with_constant<4, 8>(args->weights.bits, [&](auto bits) {
      return launch<dequantize<Out, decltype(bits)::value>, kAllShared>(*queue, grid, *args);
    });
  };
  return args->dtype == EXQ_F32 ? run(float()) : with_dtype(args->dtype, run);
}
