// The main loop of the tiled matmuls. Each warp multiplies one tile, and a block's warps share the activations. Both
// arrive a stage at a time, through a ring of buffers in shared memory.
#pragma once

#include "matmul/record.cuh"

namespace exq {

constexpr int kTiledWarps = 4;  // the most in a block
constexpr int kRowVectors = kStage / 8;

// How many blocks share a multiprocessor's registers. The shared memory of sm_120 holds only two anyway.
constexpr int resident_tiled_blocks(int rows) { return rows <= 32 && kArchitecture < 120 ? 4 : 2; }

// The stages that one block multiplies, and the sizes that it needs for them.
struct Stages {
  int first, count;
  int warps, depth;  // `depth` stages are in shared memory at once
  int rows, inputs;
};

// Odd rows swap neighbouring chunks, so that the two rows read together lie in different banks.
__device__ inline int swizzled(int row, int vector) { return row * kRowVectors + (vector ^ (row % 2 * 4)); }

// Starts to copy a stage of activations. Rows past the last keep stale values, which reach only sums that are never
// stored.
template <class RowAt>
__device__ __forceinline__ void copy_activations(uint4* to, const Stages& stages, int stage, RowAt row_at) {
  const int vector = threadIdx.x % kRowVectors, column = stage * kStage + 8 * vector, step = blockDim.x / kRowVectors;
  const bool present = column < stages.inputs;
  int row = threadIdx.x / kRowVectors;
  to += swizzled(row, vector);
#pragma unroll 1
  for (; row < stages.rows; row += step, to += blockDim.x)
    copy_async(to, row_at(row) + (present ? column : 0), present);
}

// Returns the warp's sums, with shared memory free again. A warp that is not `active` only helps to copy activations.
template <class T, class Format, int Rows, class RowAt>
__device__ __forceinline__ auto multiply_stages(const ExqWeights& weights, const char* record, bool active,
                                                const Stages stages, RowAt row_at) {
  // A buffer holds a stage of activations, then each warp's codes, then each warp's scale rows.
  constexpr int kActivationBytes = Rows * kStage * sizeof(T), kCodeBytes = kTile * kStage * Format::kBits / 8;
  const int warp = uniform_warp_index(), scale_bytes = weights.stage_bytes - kCodeBytes;
  const int buffer_bytes = kActivationBytes + stages.warps * (kCodeBytes + scale_bytes);
  char* const shared = dynamic_shared();
  auto activations_in = [&](int buffer) { return reinterpret_cast<uint4*>(shared + buffer * buffer_bytes); };
  auto codes_in = [&](int buffer) { return shared + buffer * buffer_bytes + kActivationBytes + warp * kCodeBytes; };
  auto scales_in = [&](int buffer) {
    return shared + buffer * buffer_bytes + kActivationBytes + stages.warps * kCodeBytes + warp * scale_bytes;
  };

  const int lane_bytes = 16 * lane_index();
  const char* next_codes = record + stages.first * kCodeBytes + lane_bytes;
  const char* next_scales = record + weights.code_bytes + stages.first * scale_bytes + lane_bytes;
  auto fetch_weights = [&](int stage, int buffer) {
    if (stage >= stages.count || !active) return;
#pragma unroll
    for (int at = 0; at < kCodeBytes; at += kRunBytes) copy_async(codes_in(buffer) + at + lane_bytes, next_codes + at);
#pragma unroll
    for (int at = 0; at < (Format::kSpan == kChunk ? 2 : 1) * kRunBytes; at += kRunBytes) {
      if (at + lane_bytes < scale_bytes) copy_async(scales_in(buffer) + at + lane_bytes, next_scales + at);
    }
    next_codes += kCodeBytes, next_scales += scale_bytes;
  };
  auto fetch_activations = [&](int stage, int buffer) {
    if (stage < stages.count) copy_activations(activations_in(buffer), stages, stages.first + stage, row_at);
    commit_copies();
  };

  const int ahead = stages.depth - 1;
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_weights(stage, stage);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) fetch_activations(stage, stage);

  typename Format::template Sums<T, Rows / 8> sums(weights, record);
#pragma unroll 1
  for (int stage = 0, buffer = 0, free_buffer = ahead; stage < stages.count; ++stage) {
    wait_for_copies(ahead - 1);
    __syncthreads();
    fetch_weights(stage + ahead, free_buffer);
    fetch_activations(stage + ahead, free_buffer);
    if (active) {
      auto run_at = [&](int run) { return read_run(codes_in(buffer), run); };
      auto x_at = [&](int chunk, int row_tile) {
        return activations_in(
            buffer)[8 * row_tile * kRowVectors + swizzled(lane_index() / 4, 4 * chunk + lane_index() % 4)];
      };
      sums.template add_stage<Format::kSpan>(weights, [&] { return scales_in(buffer); }, run_at, x_at);
    }
    free_buffer = buffer;
    buffer = buffer == ahead ? 0 : buffer + 1;
  }
  __syncthreads();
  return sums;
}

}  // namespace exq
