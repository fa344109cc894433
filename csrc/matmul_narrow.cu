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

  __device__ Step(const ExqWeights& weights, Tile tile, int column)
      : weights_(weights),
        codes_(tile.codes(weights) + column * kColumnBytes + 16 * lane_index()),
        scale_row_(tile.scale_rows(weights) + (column / Span + lane_index() % kSpans) * weights.scale_row_bytes) {}

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) read_once(runs_[run].at, codes_ + run * kRunBytes);
    read_once(scales_, scale_row_ + lane_index() / 4 * sizeof(scales_));
    zeros_ = read_zeros<Bits>(weights_, scale_row_);
  }

  __device__ void move(unsigned from_column, unsigned by) {
    codes_ += by * kColumnBytes;
    scale_row_ +=
        (Span > kColumns ? (from_column + by) / Span - from_column / Span : by / Span) * weights_.scale_row_bytes;
  }

  template <bool General, class T>
  __device__ __forceinline__ void add_to(Sums<T, Bits, 1>& sums, const uint4 (&x)[kChunks]) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      auto of_span = [&](uint32_t held) {
        return kSpans == 1 ? held : __shfl_sync(kAllLanes, held, lane_index() / 4 * 4 + span);
      };
      auto scales = [&] {
        if (!General || weights_.scale_dtype != EXQ_F32)
          return widen_scales(weights_, {of_span(scales_.x), of_span(scales_.y)});
        return read_scales(weights_,
                           scale_row_ + (span - lane_index() % kSpans) * weights_.scale_row_bytes);  // too wide to hold
      };
      sums.template add_span<kChunks / kSpans>(
          span * (kChunks / kSpans), of_span(zeros_), [&](int run) { return runs_[run]; },
          [&](int chunk, int) { return x[chunk]; }, scales);
    }
  }

 private:
  static constexpr int kColumnBytes = kTile * Bits / 8;

  const ExqWeights& weights_;
  const char *codes_, *scale_row_;
  Run runs_[kRuns];
  uint2 scales_;
  uint32_t zeros_;
};

// Waits for the previous kernel, and normalises its one row into `staged`.
template <class T>
__device__ void stage_normalised(const ExqMatmul& args, T* staged) {
  const T* x = static_cast<const T*>(args.x);
  const int first = 8 * threadIdx.x, step = 8 * blockDim.x;
#pragma unroll 1
  for (int i = first; i < args.inputs; i += step) copy_async(staged + i, static_cast<const T*>(args.norm) + i);
  commit_copies();
  wait_for_previous_kernel();
  const float scale = inverse_rms<2>(x, args.inputs, args.norm_eps);
  wait_for_copies(0);
#pragma unroll 1
  for (int i = first; i < args.inputs; i += step)
    vector_at<8>(staged + i) = normalise(vector_at<8>(x + i), scale, vector_at<8>(staged + i));
  __syncthreads();
}

// A warp has only a few steps of work, so the instructions around the loop count too. What is rare is left to the
// `General` variant: adapters, fp32 scales, and inputs that end within a stage.
template <class T, int Bits, int Span, bool General>
__global__ void __launch_bounds__(32 * kMaxWarps, 1) matmul_narrow(const __grid_constant__ ExqMatmul args) {
  using Weights = Step<Bits, Span>;
  let_next_kernel_start();
  const int warp = uniform_warp_index(), rows = args.rows, tile_warps = args.warps >> args.gated;
  const int half = warp >= tile_warps, tile_warp = half ? warp - tile_warps : warp;
  const Tile tile(args.weights, (blockIdx.x << args.gated) + half, args.gated);
  const int columns = args.weights.stages * kStage, stride = tile_warps * Weights::kColumns;
  int column = tile_warp * Weights::kColumns;
  Weights step(args.weights, tile, column);
  step.fetch();

  const Jobs jobs(args, warp);
  Piece piece;
  if constexpr (General) {
    if (jobs.first < jobs.end) piece.read(args, jobs.first);
    prefetch_expansion(args, Expansion(args, tile, tile_warp, tile_warps));
  }

  float* const partials = reinterpret_cast<float*>(dynamic_shared());  // [row][warp][output]
  const int row_floats = args.warps * kTile, lane_column = 8 * (lane_index() % 4);
  T* const staged = reinterpret_cast<T*>(partials + row_floats);
  const T* const x = args.norm ? staged : static_cast<const T*>(args.x);
  if (args.norm) stage_normalised(args, staged);
  else wait_for_previous_kernel();
  if constexpr (General) {
#pragma unroll 1
    for (int job = jobs.first; job < jobs.end; job += jobs.step) {
      if (job > jobs.first) piece.read(args, job);
      piece.publish(args, x, job);
    }
  }

  const uint4* next_x =
      reinterpret_cast<const uint4*>(x + min(lane_index() / 4, rows - 1) * args.x_stride + (column + lane_column));
  Sums<T, Bits, 1> sums;
  for (;;) {
    uint4 activations[Weights::kChunks];
#pragma unroll
    for (int i = 0; i < Weights::kChunks; ++i) {
      activations[i] = !General || column + i * kChunk + lane_column < args.inputs ? next_x[i * kChunk / 8] : uint4{};
    }
    step.template add_to<General>(sums, activations);
    if (column + stride >= columns) break;
    step.move(column, stride);
    step.fetch();
    column += stride, next_x += stride / 8;
  }

  sums.store(partials + warp * kTile, row_floats, rows);
  if constexpr (General) {
    __syncwarp();
    add_adapters(args, x, Expansion(args, tile, tile_warp, tile_warps), partials + warp * kTile, row_floats);
  }

  // Each row's outputs take a warp of the first tile. Its first residual is on its way during the barrier.
  using Output = Outputs<T, 1, General>;
  Output outputs;
  Vector<T, 1> residual = {};
  const bool writes = warp < min(rows, tile_warps);
  if (writes) outputs = Output(args, tile, warp, lane_index()), residual = outputs.read_residual(args);
  __syncthreads();
  if (!writes) return;
#pragma unroll 1
  for (int row = warp;;) {
    outputs.write(args, residual, [&](int half) {
      return add_partials<1>(partials + row * row_floats + half * tile_warps * kTile + lane_index(), tile_warps, kTile);
    });
    if ((row += tile_warps) >= rows) break;
    outputs.move_down(args, tile_warps);
    residual = outputs.read_residual(args);
  }
}

}  // namespace
}  // namespace exq

int exq_matmul_narrow(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(args->blocks), 32 * args->warps, args->shared_bytes};
  const bool general =
      args->low_rank.slices || args->weights.scale_dtype == EXQ_F32 || args->inputs < args->weights.stages * kStage;
  return with_format(*args, [&](auto dtype, auto bits, auto span) {
    using T = decltype(dtype);
    constexpr int kBits = decltype(bits)::value, kSpan = decltype(span)::value;
    if (general) return launch<matmul_narrow<T, kBits, kSpan, true>>(*queue, grid, *args);
    return launch<matmul_narrow<T, kBits, kSpan, false>>(*queue, grid, *args);
  });
}
