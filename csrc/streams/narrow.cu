// Mixes the streams of a few rows in two launches, each of which loads its weights while the kernel before it runs.
//
// In `down`, a block adds the branch to one stream, normalises it, and multiplies it by one tile of the low-rank
// weight. The injection's weight is one more tile. In `up`, a block adds up the streams' partial sums, and finds 32
// columns of each stream's gate, and so of the mean. Each further `block_rows` rows have blocks of their own.
#include "matmul/step.cuh"
#include "streams/streams.cuh"

namespace exq::streams {
namespace {

constexpr int kDownWarps = 16, kUpWarps = EXQ_STREAM_ROWS, kAtOnce = 4, kDenseBits = 16;
constexpr int kRowGap = 32;  // Staged rows lie this far apart, so that two that are read together use other banks.

// A tile of an unquantized, row-major weight, read in steps as a packed one is.
template <class T>
class DenseTile : TileSums<T, 1> {
 public:
  static constexpr int kChunks = 2, kColumns = kChunks * kChunk;

  __device__ DenseTile(const void* weight, int outputs, int inputs, int tile)
      : first_(tile * kTile + lane_index() / 4 * 4), outputs_(outputs), inputs_(inputs), weight_(weight) {}

  __device__ __forceinline__ void fetch(int column, int next_column) {
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int output = first_ + i % 4, own = i / 4 * kChunk + lane_index() % 4 * 8;
      const T* row = static_cast<const T*>(weight_) + int64_t(output) * inputs_ + own;
      runs_[i] = {};
      if (output < outputs_ && column + own < inputs_) read_once(runs_[i].at, row + column);
      if (output < outputs_ && next_column + own < inputs_) prefetch_to_l2(row + next_column);
    }
  }

  __device__ __forceinline__ void add(const uint4 (&x)[1][kChunks]) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragments weights;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights.at[i / 8][i / 4 % 2][i % 4] = runs_[4 * chunk + i / 8 * 2 + i % 2].at[i / 2 % 4];
      this->add_chunk(chunk, weights, [&](int, int) { return x[0][chunk]; });
    }
  }

  __device__ void store(float* to, int stride, int rows) const { this->store_times({1, 1, 1, 1}, to, stride, rows); }

 private:
  int first_, outputs_, inputs_;
  const void* weight_;
  Run runs_[4 * kChunks];
};

template <class T, class Format>
class PackedTile {
 public:
  static constexpr int kChunks = Format::Step::kChunks, kColumns = Format::Step::kColumns;

  __device__ PackedTile(const ExqWeights& weights, int tile) : step_(weights, Tile(weights, tile, false), 0) {}

  __device__ __forceinline__ void fetch(int column, int) {
    step_.move(column_, column - column_), column_ = column;
    step_.fetch();
  }
  __device__ __forceinline__ void add(const uint4 (&x)[1][kChunks]) { step_.template add_to<true>(sums_, x); }
  __device__ void store(float* to, int stride, int rows) const { sums_.store(to, stride, rows); }

 private:
  typename Format::Step step_;
  typename Format::template Sums<T, 1> sums_;
  int column_ = 0;
};

struct Dense {};

template <class T, class Format>
__device__ __forceinline__ auto tile_of(const ExqWeights& weights, int inputs, int tile) {
  if constexpr (std::is_same_v<Format, Dense>)
    return DenseTile<T>(weights.parts[0].records, weights.parts[0].outputs, inputs, tile);
  else return PackedTile<T, Format>(weights, tile);
}

// Which columns of a tile a warp multiplies: it is one of `warps`, which interleave over [first, first + count).
struct Share {
  int first, count, warp, warps;
};

// `stage` waits for the previous kernel, and fills `x`. The warp's sums go to `sums`, as [row][warp][output].
template <class T, class Weights, class Stage>
__device__ __forceinline__ void multiply(Weights weights, Share share, const T* x, int rows, float* sums, Stage stage) {
  const int step = share.warps * Weights::kColumns;
  int column = share.warp * Weights::kColumns;
  if (column < share.count) weights.fetch(share.first + column, share.first + column + step);
  stage();
  x += min(lane_index() / 4, rows - 1) * (share.count + kRowGap) + lane_index() % 4 * 8;
  while (column < share.count) {
    uint4 activations[1][Weights::kChunks];
#pragma unroll
    for (int i = 0; i < Weights::kChunks; ++i)
      activations[0][i] = *reinterpret_cast<const uint4*>(x + column + i * kChunk);
    weights.add(activations);
    if ((column += step) < share.count) weights.fetch(share.first + column, share.first + column + step);
  }
  weights.store(sums + warp_index() * kTile, blockDim.x, rows);
  __syncthreads();
}

__device__ inline float total(const float* sums, int row, int first_warp, int warps) {
  float sum = 0;
#pragma unroll 4
  for (int warp = first_warp; warp < first_warp + warps; ++warp)
    sum += sums[row * blockDim.x + warp * kTile + lane_index()];
  return sum;
}

// Stages a stream's rows, summed and normalised, with an equal number of warps for each. The norm's weights wait in one
// more row. One block for each stream also writes the sums and their norms out.
template <class T>
__device__ __forceinline__ void stage_stream(const ExqStreams& args, int first_row, int rows, int stream, T* staged) {
  __shared__ float of_warps[kDownWarps];
  const int first = stream * args.width, warps = kDownWarps / rows, own_row = warp_index() / warps;
  const int start = own_row < rows ? 8 * (threadIdx.x - 32 * warps * own_row) : args.width, step = 8 * 32 * warps;
  const int64_t row = first_row + own_row;
  T *const weights = staged + rows * (args.width + kRowGap), *const own = staged + own_row * (args.width + kRowGap);
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x)
    copy_async(weights + column, static_cast<const T*>(args.norm) + first + column);
  commit_copies();
  wait_for_previous_kernel();
  float squares = 0;
#pragma unroll 1
  for (int column = start; column < args.width; column += kAtOnce * step) {
    Eight<T> values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (column + i * step < args.width) values[i] = summed<T>(args, row, stream, column + i * step);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = column + i * step;
      if (at >= args.width) break;
      write_eight(own, at, values[i]);
      squares += sum_of_squares(values[i]);
      if (blockIdx.x == 0 && args.summed) write_eight(args.summed, row * args.summed_stride + first + at, values[i]);
    }
  }
  squares = warp_reduce(squares, Add());
  if (lane_index() == 0) of_warps[warp_index()] = squares;
  wait_for_copies(0);
  __syncthreads();
  squares = warp_reduce<kDownWarps>(
      lane_index() % kDownWarps / warps == own_row ? of_warps[lane_index() % kDownWarps] : 0, Add());
  const float scale = rsqrtf(squares / args.width + args.norm_eps);
#pragma unroll 2
  for (int column = start; column < args.width; column += step) {
    const Eight<T> values = normed(read_eight<T>(own, column), scale, read_eight<T>(weights, column));
    write_eight(own, column, values);
    if (blockIdx.x == 0) write_eight(args.normed, row * args.count * args.width + first + column, values);
  }
  __syncthreads();
}

template <class T, class Format>
__global__ void __launch_bounds__(32 * kDownWarps) down(const __grid_constant__ ExqStreamsMix args) {
  let_next_kernel_start();
  const ExqStreams& streams = args.streams;
  const int tile = blockIdx.x, stream = blockIdx.y, first_row = blockIdx.z * args.block_rows;
  const int rows = min(args.block_rows, streams.rows - first_row), inputs = streams.count * streams.width;
  float* const sums = reinterpret_cast<float*>(dynamic_shared());
  T* const staged = reinterpret_cast<T*>(sums + args.block_rows * blockDim.x);
  const Share share{stream * streams.width, streams.width, uniform_warp_index(), kDownWarps};
  auto stage = [&] { stage_stream(streams, first_row, rows, stream, staged); };
  if (tile < args.down.tiles) multiply(tile_of<T, Format>(args.down, inputs, tile), share, staged, rows, sums, stage);
  else multiply(DenseTile<T>(args.inject, streams.count, inputs, 0), share, staged, rows, sums, stage);
  if (const int row = warp_index(); row < rows) {
    const int tiles = args.down.tiles + 1;
    args.partials[(((first_row + row) * streams.count + stream) * tiles + tile) * kTile + lane_index()] =
        total(sums, row, 0, kDownWarps);
  }
}

template <class T, class Format>
__global__ void __launch_bounds__(32 * kUpWarps) up(const __grid_constant__ ExqStreamsMix args) {
  let_next_kernel_start();
  const int count = args.streams.count, width = args.streams.width, first_row = blockIdx.y * args.block_rows;
  const int rows = min(args.block_rows, args.streams.rows - first_row), rank = args.down.parts[0].outputs;
  const int warp = uniform_warp_index(), stream_warps = kUpWarps / count, columns = args.up.stages * kStage;
  const int partial_floats = (args.down.tiles + 1) * kTile, column = blockIdx.x * kTile + lane_index();
  float* const sums = reinterpret_cast<float*>(dynamic_shared());
  T* const staged = reinterpret_cast<T*>(sums + args.block_rows * blockDim.x);
  auto over_streams = [&](int row, int output) {
    Vector<float, 4> sum = {};
#pragma unroll 4
    for (int stream = 0; stream < count; ++stream) {
      const float* own = args.partials + ((first_row + row) * count + stream) * partial_floats + output;
      const Vector<float, 4> part = vector_at<4>(own);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
    }
    return sum;
  };

  T values[EXQ_MAX_STREAMS];  // In the end, a warp takes a row.
  auto stage = [&] {
    wait_for_previous_kernel();
    const T* own = static_cast<const T*>(args.streams.normed) + int64_t(first_row + warp) * count * width + column;
#pragma unroll
    for (int stream = 0; stream < EXQ_MAX_STREAMS; ++stream) {
      if (warp < rows && stream < count) values[stream] = own[stream * width];
    }
#pragma unroll 2
    for (int at = 4 * threadIdx.x; at < rows * columns; at += 4 * blockDim.x) {
      const int row = at / columns, output = at % columns;
      const Vector<float, 4> low = output < rank ? over_streams(row, output) : Vector<float, 4>{};
      Vector<T, 4> activated;
#pragma unroll
      for (int i = 0; i < 4; ++i) activated.at[i] = from_float<T>(activate(low.at[i], count));
      vector_at<4>(staged + row * (columns + kRowGap) + output) = activated;
    }
    __syncthreads();
  };
  if (blockIdx.x == width / kTile) {  // One more block adds up the injection's logits.
    wait_for_previous_kernel();
    if (const int stream = lane_index(); warp < rows && stream < count) {
      static_cast<T*>(args.logits)[(first_row + warp) * count + stream] =
          from_float<T>(over_streams(warp, partial_floats - kTile + stream / 4 * 4).at[stream % 4]);
    }
    return;
  }
  const int stream = warp / stream_warps, tile = min(stream, count - 1) * (width / kTile) + blockIdx.x;
  multiply(tile_of<T, Format>(args.up, rank, tile), {0, columns, warp % stream_warps, stream_warps}, staged, rows, sums,
           stage);
  if (warp >= rows) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < EXQ_MAX_STREAMS; ++i) {
    if (i < count) sum += sigmoid(total(sums, warp, i * stream_warps, stream_warps)) * to_float(values[i]);
  }
  static_cast<T*>(args.out)[(first_row + warp) * args.out_stride + column] = from_float<T>(sum / count);
}

template <class T, class Format>
cudaError_t launch_both(const ExqQueue& queue, const ExqStreamsMix& args) {
  const int groups = ceil_div(args.streams.rows, args.block_rows), injects = args.inject != nullptr;
  auto grid = [&](dim3 blocks, int warps, int staged_rows, int columns) {
    return Grid{blocks, 32 * warps, args.block_rows * 4 * 32 * warps + staged_rows * 2 * (columns + kRowGap)};
  };
  const dim3 tiles(args.down.tiles + injects, args.streams.count, groups);
  if (cudaError_t error =
          launch<down<T, Format>>(queue, grid(tiles, kDownWarps, args.block_rows + 1, args.streams.width), args))
    return error;
  const dim3 blocks(args.streams.width / kTile + injects, groups);
  return launch<up<T, Format>>(queue, grid(blocks, kUpWarps, args.block_rows, args.up.stages * kStage), args);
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
