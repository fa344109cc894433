// Packed weights to a dense matrix, for cuBLAS and for `dequantize()`. A warp takes one stage of a tile.
#include "record.cuh"

namespace exq {
namespace {

constexpr int kWarps = 4;

template <class Out, int Bits>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ ExqDequantize args) {
  wait_for_previous_kernel();
  const ExqWeights& weights = args.weights;
  const int stage = blockIdx.x * kWarps + warp_index();
  const Tile tile(weights, blockIdx.y, false);
  const int output = tile.index * kTile + lane_index() / 4 * 4;
  const int first_row = tile.part_offset + output - args.first;
  if (stage >= weights.stages || first_row + 4 <= 0 || first_row >= args.count) return;

  using Unpack = Unpacker<F16, Bits>;
  Fragments codes[kChunks];
  Vector<float, 4> scales[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const char* row = tile.scale_rows(weights) + (stage * kStage + chunk * kChunk) / weights.span * weights.scale_row_bytes;
    codes[chunk] = Unpack(read_zeros<Bits>(weights, row))(stage * kChunks + chunk, [&](int run) { return read_run(tile.codes(weights), run); });
    scales[chunk] = read_scales(weights, row);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + i;
    if (row < 0 || row >= args.count || output + i >= weights.parts[tile.part].outputs) continue;
    Out* out = static_cast<Out*>(args.out) + (int64_t(row) * weights.stages + stage) * kStage + lane_index() % 4 * 8;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      using Pair = std::conditional_t<std::is_same_v<Out, float>, float2, uint32_t>;
      Vector<Pair, 4> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 code = F16::widen(codes[chunk].at[i / 2][j / 2][2 * (j % 2) + i % 2]);
        const float scale = scales[chunk].at[i] / Unpack::kUnit;
        if constexpr (std::is_same_v<Out, float>) pairs.at[j] = {code.x * scale, code.y * scale};
        else pairs.at[j] = Out::narrow(code.x * scale, code.y * scale);
      }
      vector_at<4>(reinterpret_cast<Pair*>(out + chunk * kChunk)) = pairs;
    }
  }
}

}  // namespace
}  // namespace exq

int exq_dequantize(const ExqQueue* queue, const ExqDequantize* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(args->weights.stages, kWarps), tile_count(args->weights)), 32 * kWarps};
  auto run = [&](auto out) {
    using Out = decltype(out);
    return with_constant<4, 8>(args->weights.bits, [&](auto bits) {
      return launch<dequantize<Out, decltype(bits)::value>>(*queue, grid, *args);
    });
  };
  return args->dtype == EXQ_F32 ? run(float()) : with_dtype(args->dtype, run);
}
