// Writes a warpgroup's sums in the Hopper matmul to the output.
// In lane 4q + t, sum 4i + r belongs to the lane's output r / 2 and to row 8i + 2t + r % 2.
#pragma once

#include "matmul/hopper_ring.cuh"
#include "matmul/hopper_weights.cuh"

namespace exq {

// Writes fp32 sums for `add_splits` or LoRA's `expand` to finish.
template <int Rows>
__device__ __forceinline__ void write_partials(const ExqMatmul& args, OutputTile<Rows> output_tile, int warp,
                                               const float (&sums)[Rows / 2], float unit) {
  const int stride = args.weights.tiles * kTile, row = output_tile.row + 2 * (lane_index() % 4);
  const int rows = warp / 2 < output_tile.tiles ? args.rows - row : 0;
  float* const to = args.partials + (output_tile.split * args.rows + row) * stride +
                    ((output_tile.first_tile + warp / 2) * kTile + lane_output(warp));
#pragma unroll
  for (int i = 0; i < Rows / 4; ++i) {
    const int below = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    if (below < rows) vector_at<2>(to + int64_t(below) * stride) = {sums[at] / unit, sums[at + 2] / unit};
  }
}

// A warpgroup's outputs pass through shared memory, so that a thread can read adjacent outputs, and a gate with its up.
constexpr int kStagedStride = kWarpgroupTiles * kTile + 8;  // The padding puts rows in different banks.

// Adds a bias to each of the lane's two outputs, and writes them rounded to `staged`.
template <class T, int Count>
__device__ __forceinline__ void stage_sums(const float (&sums)[Count], int warp, float unit, float2 bias, T* staged) {
  T* const to =
      staged + 2 * (lane_index() % 4) * kStagedStride + warp / 2 % kWarpgroupTiles * kTile + lane_output(warp);
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const int below = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    *reinterpret_cast<uint32_t*>(to + below * kStagedStride) =
        T::narrow(fmaf(sums[at], 1 / unit, bias.x), fmaf(sums[at + 2], 1 / unit, bias.y));
  }
}

template <class T, int Rows>
__device__ __forceinline__ void stage_outputs(const ExqMatmul& args, OutputTile<Rows> output_tile, int warp,
                                              const float (&sums)[Rows / 2], float unit, T* staged) {
  const Tile tile = output_tile.place(args, warp / 2);
  const ExqWeight& part = args.weights.parts[tile.part];
  const int output = tile.index * kTile + lane_output(warp);
  auto bias = [&](int at) {
    return part.bias && at < part.outputs ? to_float(static_cast<const T*>(part.bias)[at]) : 0;
  };
  stage_sums(sums, warp, unit, {bias(output), bias(output + 1)}, staged);
}

// Applies the gate and the residual, rounding as epilogue.cuh does, and writes. A thread takes 8 outputs of some rows.
template <class T>
__device__ __forceinline__ void write_staged(const ExqMatmul& args, const T* staged, int first_tile, int first_row,
                                             int rows) {
  constexpr int kAtOnce = 4;
  const int thread = threadIdx.x % kWarpgroupThreads, sharing = args.gated ? 4 : 8, step = kWarpgroupThreads / sharing;
  const int column = 8 * (thread & (sharing - 1)), tile_number = first_tile + column / kTile;
  if (tile_number >= args.weights.tiles) return;
  const Tile tile(args.weights, tile_number, args.gated);
  const int first = tile.index * kTile + column % kTile, count = args.weights.parts[tile.part].outputs - first;
  const int64_t offset = first_row * args.out_stride + (args.weights.parts[tile.part].first_output + first);
  T* const out = static_cast<T*>(args.out) + offset;
  const T* const residual = args.residual ? static_cast<const T*>(args.residual) + offset : nullptr;
  auto finished = [&](int row, int i) {
    const T* from = staged + row * kStagedStride + column + i;
    return args.gated ? apply_gate<T>(args.activation, to_float(from[0]), to_float(from[kTile])) : to_float(from[0]);
  };

  int row = args.gated ? thread / 4 : thread / 8;
  if (count < 8 || (uintptr_t(out) | uintptr_t(residual) | 2 * args.out_stride) % 16) {
#pragma unroll 1
    for (; row < rows; row += step) {
#pragma unroll 1
      for (int i = 0; i < min(count, 8); ++i) {
        const int64_t at = row * args.out_stride + i;
        out[at] = from_float<T>(finished(row, i) + (residual ? to_float(residual[at]) : 0));
      }
    }
    return;
  }
  using Pairs = Vector<uint32_t, 4>;
  auto pairs_at = [](const T* from) { return *reinterpret_cast<const Pairs*>(from); };
#pragma unroll 1
  for (; row < rows; row += kAtOnce * step) {
    Pairs old[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (residual && row + n * step < rows) old[n] = pairs_at(residual + (row + n * step) * args.out_stride);
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (row + n * step >= rows) break;
      const T* from = staged + (row + n * step) * kStagedStride + column;
      Pairs values = pairs_at(from);
      if (args.gated) {
        const Pairs ups = pairs_at(from + kTile);
        if (const int64_t outputs = args.weights.parts[0].outputs; args.ungated) {
          T* const gates = static_cast<T*>(args.ungated) + (first_row + row + n * step) * 2 * outputs + first;
          *reinterpret_cast<Pairs*>(gates) = values, *reinterpret_cast<Pairs*>(gates + outputs) = ups;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 gate = T::widen(values.at[i]), up = T::widen(ups.at[i]);
          values.at[i] =
              T::narrow(apply_gate<T>(args.activation, gate.x, up.x), apply_gate<T>(args.activation, gate.y, up.y));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) values.at[i] = T::fma(values.at[i], T::narrow(1, 1), old[n].at[i]);
      *reinterpret_cast<Pairs*>(out + (row + n * step) * args.out_stride) = values;
    }
  }
}

}  // namespace exq
