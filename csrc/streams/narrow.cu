// Mixes four streams in two launches, each of which loads its weights while the kernel before it runs.
//
// In `down`, a block adds the branch to one stream, and multiplies the sum by one tile of the low-rank weight. The
// injection's weight is one more tile. The norm's factor comes last, so no warp waits for another until then. In `up`,
// a block adds up the streams' partial sums, and finds a few columns of each stream's gate, and so of the mean.
// Each further 8 rows have blocks of their own.
#include "matmul/step.cuh"
#include "streams/streams.cuh"

namespace exq::streams {
namespace {

constexpr int kStreams = EXQ_NARROW_STREAMS, kRows = 8, kDownWarps = 16, kUpWarps = kRows, kDenseBits = 16;
constexpr int kStreamWarps = kUpWarps / kStreams;
constexpr int kRowGap = 32;  // Staged rows lie this far apart, so that two that are read together use other banks.

// Sixteen outputs of an unquantized, row-major weight. Lane 4q + t holds 8 columns of each chunk, of two outputs.
template <class T>
class DenseTile {
 public:
  static constexpr int kOutputs = 16, kChunks = exq::kChunks, kColumns = kStage;
  struct Sums {
    float at[4] = {};
    __device__ void store(float* to, int stride, int) const {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd)
        vector_at<2>(to + (lane_index() % 4 * 2 + odd) * stride + lane_index() / 4 * 2) = {at[odd], at[2 + odd]};
    }
  };

  __device__ DenseTile(const void* weight, int outputs, int inputs, int tile)
      : outputs_(outputs - tile * kOutputs - lane_index() / 4 * 2),
        inputs_(inputs),
        first_(static_cast<const T*>(weight) + int64_t(outputs - outputs_) * inputs) {}

  __device__ __forceinline__ void fetch(int column) {
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int own = column + i / 2 * kChunk + lane_index() % 4 * 8;
      runs_[i] = {};
      if (i % 2 < outputs_ && own < inputs_) read_once(runs_[i].at, first_ + i % 2 * inputs_ + own);
    }
  }

  __device__ __forceinline__ void add_to(Sums& sums, const uint4 (&x)[1][kChunks]) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t (&even)[4] = runs_[2 * chunk].at, (&odd)[4] = runs_[2 * chunk + 1].at;
      T::mma(sums.at, {even[0], odd[0], even[1], odd[1]}, x[0][chunk].x, x[0][chunk].y);
      T::mma(sums.at, {even[2], odd[2], even[3], odd[3]}, x[0][chunk].z, x[0][chunk].w);
    }
  }

 private:
  int outputs_, inputs_;  // The first counts from the lane's own output on.
  const T* first_;
  Run runs_[2 * kChunks];
};

template <class T, class Format>
class PackedTile {
 public:
  static constexpr int kOutputs = kTile, kChunks = Format::Step::kChunks, kColumns = Format::Step::kColumns;
  using Sums = typename Format::template Sums<T, 1>;

  __device__ PackedTile(const ExqWeights& weights, int tile) : step_(weights, Tile(weights, tile, false), 0) {}

  __device__ __forceinline__ void fetch(int column) {
    step_.move(column_, column - column_), column_ = column;
    step_.fetch();
  }
  __device__ __forceinline__ void add_to(Sums& sums, const uint4 (&x)[1][kChunks]) const {
    step_.template add_to<false>(sums, x);
  }

 private:
  typename Format::Step step_;
  int column_ = 0;
};

struct Dense {};

template <class T, class Format>
using TileOf = std::conditional_t<std::is_same_v<Format, Dense>, DenseTile<T>, PackedTile<T, Format>>;

template <class T, class Format>
__device__ __forceinline__ TileOf<T, Format> tile_of(const ExqWeights& weights, int inputs, int tile) {
  if constexpr (std::is_same_v<Format, Dense>)
    return {weights.parts[0].records, weights.parts[0].outputs, inputs, tile};
  else return {weights, tile};
}

// A row's partial sums for one stream: the low-rank outputs in whole tiles, the injection's, and the norm's factor.
__device__ inline float* partials_of(const ExqStreamsMix& args, int row, int stream) {
  return args.partials + (row * kStreams + stream) * (args.down.tiles + 1) * kTile;
}

// The block's `weights` give `count` outputs, from `first_output` on. A quad of lanes holds a row.
template <class T, class Weights>
__device__ __forceinline__ void multiply_stream(const ExqStreamsMix& mix, Weights weights, int first_output, int count,
                                                Vector<float, kTile> (&sums)[kRows][kDownWarps],
                                                Vector<float, kDownWarps> (&squares)[kRows]) {
  // Without the norm's factor, fp16 could overflow.
  constexpr float kShrink = std::is_same_v<T, F16> ? 1.0f / 16 : 1;
  constexpr int kChunks = Weights::kChunks, kStep = kDownWarps * Weights::kColumns;
  const ExqStreams& args = mix.streams;
  const int warp = uniform_warp_index(), quad = lane_index() / 4, stream = blockIdx.y, first = stream * args.width;
  const int first_row = blockIdx.z * kRows, row = min(first_row + quad, args.rows - 1), in_chunk = lane_index() % 4 * 8;
  const bool writes = blockIdx.x == 0 && args.summed && first_row + quad < args.rows;
  uint4 gains[kChunks];
  auto fetch = [&](int column) {
    weights.fetch(first + column);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) gains[i] = read_words(args.norm, first + column + i * kChunk + in_chunk);
  };
  int column = warp * Weights::kColumns;
  if (column < args.width) fetch(column);
  typename Weights::Sums products;
  float diagonal[4] = {};
  wait_for_previous_kernel();
  while (column < args.width) {
    uint4 x[1][kChunks], branch[kChunks] = {};
    const T logit = args.branch ? static_cast<const T*>(args.logits)[row * kStreams + stream] : T{};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int at = column + i * kChunk + in_chunk;
      x[0][i] = read_words(args.values, row * args.values_stride + first + at);
      if (args.branch) branch[i] = read_words(args.branch, row * args.width + at);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      uint4 sum = with_branch(x[0][i], branch[i], logit, kStreams);
      const int64_t at = row * args.summed_stride + first + column + i * kChunk + in_chunk;
      if (writes) *reinterpret_cast<uint4*>(static_cast<T*>(args.summed) + at) = sum;
      T::mma(diagonal, {sum.x, 0, sum.y, 0}, sum.x, sum.y);
      T::mma(diagonal, {sum.z, 0, sum.w, 0}, sum.z, sum.w);
      if (kShrink != 1) sum = fma<T>(sum, repeated<T>(kShrink), {});
      x[0][i] = fma<T>(sum, gains[i], sum);
    }
    weights.add_to(products, x);
    if ((column += kStep) < args.width) fetch(column);
  }
  products.store(sums[0][warp].at, kDownWarps * kTile, args.rows - first_row);
  if (lane_index() % 4 == quad / 2) squares[quad].at[warp] = quad % 2 ? diagonal[1] : diagonal[0];
  __syncthreads();

  if (warp >= kRows || first_row + warp >= args.rows) return;
  float total = 0, total_squares = 0;
  const Vector<float, kDownWarps> own_squares = squares[warp];
#pragma unroll
  for (int i = 0; i < kDownWarps; ++i) total += sums[warp][i].at[lane_index()], total_squares += own_squares.at[i];
  const float factor = rsqrtf(__fdividef(total_squares, args.width) + args.norm_eps);
  float* const partials = partials_of(mix, first_row + warp, stream);
  if (lane_index() < count) partials[first_output + lane_index()] = total * factor / kShrink;
  if (blockIdx.x == 0 && lane_index() == 0) partials[mix.down.tiles * kTile + kStreams] = factor;
}

template <class T, class Format>
__global__ void __launch_bounds__(32 * kDownWarps) down(const __grid_constant__ ExqStreamsMix args) {
  constexpr int kOutputs = TileOf<T, Format>::kOutputs;
  __shared__ Vector<float, kTile> sums[kRows][kDownWarps];
  __shared__ Vector<float, kDownWarps> squares[kRows];
  let_next_kernel_start();
  const int first = blockIdx.x * kOutputs, inputs = kStreams * args.streams.width;
  const bool injects = first == args.down.tiles * kTile;
  if constexpr (std::is_same_v<Format, Dense>) {
    const DenseTile<T> tile =
        injects ? DenseTile<T>(args.inject, kStreams, inputs, 0) : tile_of<T, Format>(args.down, inputs, blockIdx.x);
    multiply_stream<T>(args, tile, first, injects ? kStreams : kOutputs, sums, squares);
  } else if (injects) {
    multiply_stream<T>(args, DenseTile<T>(args.inject, kStreams, inputs, 0), first, kStreams, sums, squares);
  } else {
    multiply_stream<T>(args, tile_of<T, Format>(args.down, inputs, blockIdx.x), first, kOutputs, sums, squares);
  }
}

__device__ inline Vector<float, 4> over_streams(const ExqStreamsMix& args, int row, int output) {
  Vector<float, 4> sum = {};
#pragma unroll
  for (int stream = 0; stream < kStreams; ++stream) {
    const Vector<float, 4> part = vector_at<4>(partials_of(args, row, stream) + output);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
  }
  return sum;
}

// Two warps multiply for each stream. Before and after that, a warp takes a row.
template <class T, class Format>
__global__ void __launch_bounds__(32 * kUpWarps) up(const __grid_constant__ ExqStreamsMix args) {
  using Weights = TileOf<T, Format>;
  constexpr int kOutputs = Weights::kOutputs, kStep = kStreamWarps * Weights::kColumns;
  __shared__ Vector<float, kTile> sums[kRows][kUpWarps];
  let_next_kernel_start();
  const ExqStreams& streams = args.streams;
  const int warp = uniform_warp_index(), row = blockIdx.y * kRows + warp, rows = streams.rows - blockIdx.y * kRows;
  const int rank = args.down.parts[0].outputs, columns = args.up.stages * kStage, extras = args.down.tiles * kTile;
  const int tiles = streams.width / kOutputs, output = blockIdx.x * kOutputs + lane_index() % kOutputs;
  if (blockIdx.x == tiles) {  // One more block adds up the injection's logits.
    wait_for_previous_kernel();
    if (warp >= rows || lane_index()) return;
    const Vector<float, 4> sum = over_streams(args, row, extras);
    vector_at<4>(static_cast<T*>(args.logits) + row * kStreams) = {from_float<T>(sum.at[0]), from_float<T>(sum.at[1]),
                                                                   from_float<T>(sum.at[2]), from_float<T>(sum.at[3])};
    return;
  }
  Weights weights = tile_of<T, Format>(args.up, rank, warp / kStreamWarps * tiles + blockIdx.x);
  int column = warp % kStreamWarps * Weights::kColumns;
  if (column < columns) weights.fetch(column);
  T gains[kStreams], values[kStreams];
  float factors[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) gains[i] = static_cast<const T*>(streams.norm)[i * streams.width + output];
  T* const staged = reinterpret_cast<T*>(dynamic_shared());
  const T* own = static_cast<const T*>(streams.summed ? streams.summed : streams.values) + output;
  own += row * (streams.summed ? streams.summed_stride : streams.values_stride);

  wait_for_previous_kernel();
  if (warp < rows) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      values[i] = own[i * streams.width], factors[i] = partials_of(args, row, i)[extras + kStreams];
#pragma unroll 1
    for (int at = 8 * lane_index(); at < columns; at += 8 * 32) {
      Vector<float, 4> low[2] = {};
      if (at < rank) low[0] = over_streams(args, row, at), low[1] = over_streams(args, row, at + 4);
      Eight<T> activated;
#pragma unroll
      for (int i = 0; i < 8; ++i) activated.at[i] = from_float<T>(activate(low[i / 4].at[i % 4], kStreams));
      write_eight(staged, warp * (columns + kRowGap) + at, activated);
    }
  }
  __syncthreads();
  typename Weights::Sums products;
  const T* const x = staged + min(lane_index() / 4, rows - 1) * (columns + kRowGap) + lane_index() % 4 * 8;
  while (column < columns) {
    uint4 activations[1][Weights::kChunks];
#pragma unroll
    for (int i = 0; i < Weights::kChunks; ++i) activations[0][i] = read_words(x, column + i * kChunk);
    weights.add_to(products, activations);
    if ((column += kStep) < columns) weights.fetch(column);
  }
  products.store(sums[0][warp].at, kUpWarps * kTile, rows);
  __syncthreads();
  if (warp >= rows || lane_index() >= kOutputs) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    static_assert(kStreamWarps == 2);
    const float gate = sums[warp][2 * i].at[lane_index()] + sums[warp][2 * i + 1].at[lane_index()];
    sum += sigmoid(gate) * to_float(values[i]) * factors[i] * (1 + to_float(gains[i]));
  }
  static_cast<T*>(args.out)[row * args.out_stride + output] = from_float<T>(sum / kStreams);
}

template <class T, class Format>
cudaError_t launch_both(const ExqQueue& queue, const ExqStreamsMix& args) {
  constexpr int kOutputs = TileOf<T, Format>::kOutputs;
  const int groups = ceil_div(args.streams.rows, kRows), injects = args.inject != nullptr;
  const dim3 tiles(args.down.tiles * kTile / kOutputs + injects, kStreams, groups);
  if (cudaError_t error = launch<down<T, Format>>(queue, {tiles, 32 * kDownWarps}, args)) return error;
  const int staged_bytes = 2 * kRows * (args.up.stages * kStage + kRowGap);
  const dim3 blocks(args.streams.width / kOutputs + injects, groups);
  return launch<up<T, Format>>(queue, {blocks, 32 * kUpWarps, staged_bytes}, args);
}

}  // namespace
}  // namespace exq::streams

int exq_mix_streams_narrow(const ExqQueue* queue, const ExqStreamsMix* args) {
  using namespace exq;
  using namespace exq::streams;
  auto run = [&](auto type, auto format) { return launch_both<decltype(type), decltype(format)>(*queue, *args); };
  if (args->down.bits != kDenseBits) return IntegerFormats::dispatch(args->streams.dtype, args->down, run);
  return with_dtype(args->streams.dtype, [&](auto type) { return run(type, Dense()); });
}
