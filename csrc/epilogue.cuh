// From fp32 sums to the output: bias, gate and residual.
#pragma once

#include "record.cuh"

namespace exq {

// A unit is the tiles that make 32 outputs: two if gated, else one.
__host__ __device__ inline int tiles_per_unit(const ExqMatmul& args) { return args.gated ? 2 : 1; }

// `first[0]`, `first[stride]`, ..., in that order, so that results repeat bit for bit.
template <class Stride>
__device__ Vector<float, 4> add_partials(const float* first, int count, Stride stride) {
  Vector<float, 4> sum = {};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const Vector<float, 4> part = vector_at<4>(first + i * stride);
#pragma unroll
    for (int j = 0; j < 4; ++j) sum.at[j] += part.at[j];
  }
  return sum;
}

// Writes outputs 4 * quad..4 * quad + 3 of a unit for one row. `sums_of(i)` gives them for the unit's tile i.
template <class T, class SumsOf>
__device__ __forceinline__ void write_outputs(const ExqMatmul& args, int unit, int64_t row, int quad, SumsOf sums_of) {
  const Tile tile(args.weights, unit * tiles_per_unit(args), args.gated);
  const int output = tile.index * kTile + 4 * quad;
  const int count = args.weights.parts[tile.part].outputs - output;
  const int64_t offset = row * args.out_stride + tile.part_offset + output;

  // Scalar reads, as a bias or a row may start anywhere.
  auto read = [&](const void* base, int64_t first) {
    Vector<T, 4> values = {};
    if (base) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) values.at[i] = static_cast<const T*>(base)[first + i];
      }
    }
    return values;
  };
  const Vector<T, 4> residual = read(args.residual, offset);

  Vector<float, 4> values;
#pragma unroll 1
  for (int half = 0; half < tiles_per_unit(args); ++half) {
    const Vector<T, 4> bias = read(args.weights.parts[tile.part + half].bias, output);
    const Vector<float, 4> sums = sums_of(half);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = rounded<T>(sums.at[i] + to_float(bias.at[i]));
      values.at[i] = half == 0 ? value : silu_gate<T>(values.at[i], value);
    }
  }

  Vector<T, 4> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) result.at[i] = from_float<T>(values.at[i] + to_float(residual.at[i]));
  T* out = static_cast<T*>(args.out) + offset;
  if (count >= 4 && reinterpret_cast<uintptr_t>(out) % sizeof(result) == 0) {
    vector_at<4>(out) = result;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) out[i] = result.at[i];
    }
  }
}

}  // namespace exq
