// Divides the Hopper matmul into output tiles, and feeds it through a ring of shared-memory buffers, one stage in each.
#pragma once

#include "common/hopper.cuh"
#include "matmul/hopper_transposed.cuh"

namespace exq {

constexpr int kWarpgroupTiles = EXQ_WARPGROUP_TILES;
constexpr int kMostBuffers = EXQ_RING_BUFFERS;
constexpr int kUpdateRanks = 32;  // An update takes one more buffer for each of these.

// One piece of a block's work: some rows, some stages, and two weight tiles for each warpgroup that has work. Wider
// output tiles come first, so that blocks that take them in turn end together. Those that run at once form a rectangle,
// so that L2 can hold their rows and weights.
template <int Rows>
struct OutputTile {
  int row, first_tile, tiles, split, first_stage, stages;

  static __device__ unsigned count(const ExqMatmul& args) { return row_blocks(args) * args.blocks * args.splits; }

  __device__ OutputTile(const ExqMatmul& args, unsigned number) {
    constexpr unsigned kBand = 2048 / Rows;
    const unsigned splits = args.splits, blocks = args.blocks, all_stages = args.weights.stages;
    split = number % splits, number /= splits;
    first_stage = all_stages * split / splits, stages = all_stages * (split + 1) / splits - first_stage;

    const unsigned band = number / (kBand * blocks) * kBand, in_band = number - band * blocks;
    const unsigned height = min(kBand, row_blocks(args) - band), block = in_band / height;
    row = (band + in_band % height) * Rows;

    const unsigned warpgroups = ceil_div(args.weights.tiles, kWarpgroupTiles), each = warpgroups / blocks,
                   wide = warpgroups % blocks;
    first_tile = kWarpgroupTiles * (block * each + min(block, wide));
    tiles = min(int(kWarpgroupTiles * (each + (block < wide))), args.weights.tiles - first_tile);
  }

  __device__ Tile place(const ExqMatmul& args, int tile) const {
    return Tile(args.weights, first_tile + min(tile, tiles - 1), args.gated);
  }

 private:
  static __device__ unsigned row_blocks(const ExqMatmul& args) { return unsigned(args.rows + Rows - 1) / Rows; }
};

struct RingBarriers {
  Barrier filled[kMostBuffers], emptied[kMostBuffers];
};

// A warp's position in the ring. Shared memory holds every buffer's activations, then every buffer's weights, then the
// staged outputs and the barriers. A tile's stage is its codes and then its scale rows.
template <int Bits, int Rows, class Arguments = ExqMatmul>
class Ring {
  static constexpr int kTmaBytes = 2 * Rows * kTmaColumns;
  static constexpr int kActivationBytes = 2 * Rows * kStage;
  static constexpr int kCodeBytes = kTile * kStage * Bits / 8;

 public:
  __device__ explicit Ring(const Arguments& args)
      : args_(args),
        tile_bytes_(args.weights.stage_bytes),
        buffer_bytes_(args.warps / 2 * tile_bytes_),
        activations_(swizzle_aligned_shared()),
        weights_(activations_ + args.depth * kActivationBytes),
        barriers_(reinterpret_cast<RingBarriers*>(activations_ + args.shared_bytes)[-1]) {}

  // Initialises the barriers. A __syncthreads() must follow.
  __device__ void reset() const {
    if (threadIdx.x < kMostBuffers)
      barriers_.filled[threadIdx.x].reset(4), barriers_.emptied[threadIdx.x].reset(32 * args_.warps);
  }

  __device__ char* weights(int tile) const { return weights_ + tile * tile_bytes_ + buffer_ * buffer_bytes_; }
  __device__ char* end() const { return weights_ + args_.depth * buffer_bytes_; }

  __device__ TmaColumns columns(int first) const {
    return TmaColumns(activations()) + (first / kTmaColumns * kTmaBytes + 2 * (first % kTmaColumns));
  }

  // Waits until the current buffer is filled, and returns its number.
  __device__ int enter() const { return barriers_.filled[buffer_].wait(parity_), buffer_; }

  // Frees a buffer, unless it is negative. Every thread calls this, which costs no more than one for each warp.
  __device__ void leave(int buffer) const {
    if (buffer >= 0) barriers_.emptied[buffer].arrive();
  }

  __device__ void move_on() {
    if (++buffer_ == args_.depth) buffer_ = 0, parity_ ^= 1;
  }

  // Passes over `stages` buffers, for a warpgroup that has no share of an output tile.
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, move_on()) leave(enter());
  }

  // Copies `rows` rows of each stage, in TMA tiles of `TmaRows`. One lane calls this.
  template <int TmaRows = Rows, class Work>
  __device__ __forceinline__ void fetch_activations(const TmaMatrix& x, Work output_tile, int rows = Rows) {
#pragma unroll 1
    for (int stage = 0; stage < output_tile.stages; ++stage, move_on()) {
      Barrier& filled = claim();
      filled.arrive_and_announce(2 * rows * kStage);
#pragma unroll 1
      for (int row = 0; row < rows; row += TmaRows) {
#pragma unroll
        for (int tma_tile = 0; tma_tile < kStage / kTmaColumns; ++tma_tile)
          copy_tma_tile(activations() + tma_tile * kTmaBytes + 2 * row * kTmaColumns, x, output_tile.row + row,
                        (output_tile.first_stage + stage) * kStage + tma_tile * kTmaColumns, filled);
      }
    }
  }

  // Copies each stage's weights. Three warps call this, and a lane takes either a tile's codes or its scale rows.
  template <class Work>
  __device__ __forceinline__ void fetch_weights(int warp, Work output_tile) {
    const int tile = warp + lane_index() / 2 * 3, scales = lane_index() % 2;
    const auto place = output_tile.place(args_, tile);
    const int bytes = scales ? tile_bytes_ - kCodeBytes : kCodeBytes;
    const char* from =
        (scales ? place.scale_rows(args_.weights) : place.codes(args_.weights)) + output_tile.first_stage * bytes;
#pragma unroll 1
    for (int stage = 0; stage < output_tile.stages; ++stage, from += bytes, move_on()) {
      Barrier& filled = claim();
      if (lane_index() == 0) filled.arrive_and_announce((output_tile.tiles + 2 - warp) / 3 * tile_bytes_);
      if (tile < output_tile.tiles) copy_bytes(weights(tile) + scales * kCodeBytes, from, bytes, filled);
      __syncwarp();
    }
  }

  // Copies each stage's weights as hopper_transposed.cuh lays them out. Three warps call this, and two have work.
  template <class Work>
  __device__ __forceinline__ void fetch_transposed(int warp, Work output_tile, const ExqWeights& stored, int expert) {
    const int quarter = 2 * warp + lane_index() / 2, scales = lane_index() % 2;
    const int first_row = output_tile.first_tile * kChunk / stored.span;
    const int rows = (output_tile.first_tile + output_tile.tiles - 1) * kChunk / stored.span + 1 - first_row;
    const int code_bytes = output_tile.tiles * kTransposedChunkBytes, scale_bytes = rows * stored.scale_row_bytes;
    const int from = scales ? stored.code_bytes + first_row * stored.scale_row_bytes
                            : output_tile.first_tile * kTransposedChunkBytes;
    const int to = quarter * buffer_bytes_ / 4 + scales * args_.warps / 2 * kTransposedChunkBytes;
    const int announced = warp < 2 ? 2 * (code_bytes + scale_bytes) : 0, bytes = scales ? scale_bytes : code_bytes;
    int number = 4 * output_tile.first_stage + quarter;
#pragma unroll 1
    for (int left = output_tile.stages; left > 0; --left, number += 4, move_on()) {
      Tile tile(stored, min(number, stored.tiles - 1), false);  // Past the last tile, the activations are zeros.
      tile.index += expert * stored.parts[1].first_tile;
      Barrier& filled = claim();
      if (lane_index() == 0) filled.arrive_and_announce(announced);
      if (announced && lane_index() < 4) copy_bytes(weights(0) + to, tile.codes(stored) + from, bytes, filled);
      __syncwarp();
    }
  }

  // Copies an update's `low` as `fetch_activations` would. Warp 3's lane does that, and the other three only keep step.
  template <int TmaRows = Rows>
  __device__ __forceinline__ void fetch_update(int warp, const TmaMatrix& low, int ranks, int first, int rows = Rows) {
#pragma unroll 1
    for (int rank = 0; rank < ranks; rank += kUpdateRanks, move_on()) {
      Barrier& filled = claim();
      if (lane_index() == 0) filled.arrive_and_announce(warp == 3 ? 2 * rows * kTmaColumns : 0);
      if (warp < 3) __syncwarp();
#pragma unroll 1
      for (int row = 0; warp == 3 && row < rows; row += TmaRows)
        copy_tma_tile(activations() + 2 * row * kTmaColumns, low, first + row, rank, filled);
    }
  }

 private:
  __device__ char* activations() const { return activations_ + buffer_ * kActivationBytes; }
  __device__ Barrier& claim() const { return barriers_.emptied[buffer_].wait(parity_ ^ 1), barriers_.filled[buffer_]; }

  const Arguments& args_;
  const int tile_bytes_, buffer_bytes_;
  char *const activations_, *const weights_;
  RingBarriers& barriers_;
  int buffer_ = 0, parity_ = 0;
};

}  // namespace exq
