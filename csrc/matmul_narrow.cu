// The matmul for up to 8 rows, which only has to keep memory busy.
//
// A block owns 32 outputs. Its warps interleave over the columns, reading 2 kB of codes at a time straight into
// registers, and meet once, to add up. A warp's first codes are on their way before the previous kernel has ended.
#include "epilogue.cuh"
#include "lora.cuh"

namespace exq {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kRuns = 4;

// What a warp holds of one step. With several spans in a step, lane 4q + t holds the scale row of span t.
template <int Bits, int Span>
class Step {
 public:
  static constexpr int kChunks = kRuns * 4 / Bits;
  static constexpr int kColumns = kChunks * kChunk;
  static constexpr int kSpans = Span < kColumns ? kColumns / Span : 1;

  __device__ Step(const ExqWeights& weights, Tile tile)
      : weights_(weights), codes_(tile.codes(weights)), scale_rows_(tile.scale_rows(weights)) {}

  __device__ __forceinline__ void fetch(unsigned column) {
    const char* codes = codes_ + (column * (kTile * Bits / 8) + 16 * lane_index());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) read_once(runs_[run].at, codes + run * kRunBytes);
    const char* row = scale_row(column, lane_index() % kSpans);
    scales_ = read_16_bit_scales(row);
    zeros_ = read_zeros<Bits>(weights_, row);
  }

  template <class T>
  __device__ __forceinline__ void add_to(Sums<T, Bits, 1>& sums, unsigned column, const uint4 (&x)[kChunks]) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      auto of_span = [&](uint32_t held) { return kSpans == 1 ? held : __shfl_sync(kAllLanes, held, lane_index() / 4 * 4 + span); };
      auto scales = [&] {
        if (weights_.scale_dtype == EXQ_F32) return read_scales(weights_, scale_row(column, span));  // rare, so not held
        return widen_scales(weights_, {of_span(scales_.x), of_span(scales_.y)});
      };
      sums.template add_span<kChunks / kSpans>(
          span * (kChunks / kSpans), of_span(zeros_), [&](int run) { return runs_[run]; }, [&](int chunk, int) { return x[chunk]; },
          scales);
    }
  }

 private:
  __device__ const char* scale_row(unsigned column, int span) const {
    return scale_rows_ + (column / Span + span) * weights_.scale_row_bytes;
  }

  const ExqWeights& weights_;
  const char *const codes_, *const scale_rows_;
  Run runs_[kRuns];
  uint2 scales_;
  uint32_t zeros_;
};

// Waits for the previous kernel and returns the activations, normalised into `staged` if there is a norm.
template <class T>
__device__ const T* await_activations(const ExqMatmul& args, T* staged) {
  const T* x = static_cast<const T*>(args.x);
  if (!args.norm) {
    wait_for_previous_kernel();
    return x;
  }
  const int first = 8 * threadIdx.x, step = 8 * blockDim.x;
#pragma unroll 1
  for (int i = first; i < args.inputs; i += step) copy_async(staged + i, static_cast<const T*>(args.norm) + i);
  commit_copies();
  wait_for_previous_kernel();
  const float scale = inverse_rms(x, args.inputs, args.norm_eps);
  wait_for_copies(0);
#pragma unroll 1
  for (int i = first; i < args.inputs; i += step) {
    const Vector<T, 8> values = vector_at<8>(x + i);
    vector_at<8>(staged + i) = normalise(values, scale, vector_at<8>(staged + i));
  }
  __syncthreads();
  return staged;
}

template <class T, int Bits, int Span>
__global__ void __launch_bounds__(32 * kMaxWarps, 1) matmul_narrow(const __grid_constant__ ExqMatmul args) {
  using Weights = Step<Bits, Span>;
  let_next_kernel_start();
  const int warp = uniform_warp_index(), rows = args.rows;
  const int tile_warps = args.gated ? args.warps / 2 : args.warps;
  const int half = warp >= tile_warps, tile_warp = warp - half * tile_warps;
  const Tile tile(args.weights, blockIdx.x * tiles_per_unit(args) + half, args.gated);
  const int columns = args.weights.stages * kStage, stride = tile_warps * Weights::kColumns;

  int column = tile_warp * Weights::kColumns;
  Weights step(args.weights, tile);
  if (column < columns) step.fetch(column);
  if (args.slices) Expansion(args, tile, tile_warp, tile_warps).prefetch();

  float* const partials = reinterpret_cast<float*>(dynamic_shared());  // [warp][row][output]
  const int lane_column = 8 * (lane_index() % 4), warp_floats = rows * kTile;
  const T* x = await_activations(args, reinterpret_cast<T*>(partials + args.warps * warp_floats));
  x += min(lane_index() / 4, rows - 1) * args.x_stride + lane_column;

  Sums<T, Bits, 1> sums;
  while (column < columns) {
    uint4 activations[Weights::kChunks];
    if (column + Weights::kColumns <= args.inputs) {
#pragma unroll
      for (int i = 0; i < Weights::kChunks; ++i) activations[i] = *reinterpret_cast<const uint4*>(x + column + i * kChunk);
    } else {
#pragma unroll
      for (int i = 0; i < Weights::kChunks; ++i) {
        const bool present = column + i * kChunk + lane_column < args.inputs;
        activations[i] = present ? *reinterpret_cast<const uint4*>(x + column + i * kChunk) : uint4{};
      }
    }
    step.add_to(sums, column, activations);
    column += stride;
    if (column < columns) step.fetch(column);
  }

  sums.store(partials + warp * warp_floats, kTile, rows);
  if (args.slices) {
    __syncwarp();
    Expansion(args, tile, tile_warp, tile_warps).add_to(partials + warp * warp_floats, 0, rows);
  }
  Outputs<T, 1> outputs;
  if (warp < rows) outputs.prepare(args, blockIdx.x, warp, lane_index());
  __syncthreads();
  outputs.write([&](int half) {
    return add_partials<1>(partials + half * tile_warps * warp_floats + warp * kTile + lane_index(), tile_warps, warp_floats);
  });
}

}  // namespace
}  // namespace exq

int exq_matmul_narrow(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(args->blocks), 32 * args->warps, args->shared_bytes};
  return with_format(*args, [&](auto dtype, auto bits, auto span) {
    return launch<matmul_narrow<decltype(dtype), decltype(bits)::value, decltype(span)::value>>(*queue, grid, *args);
  });
}
