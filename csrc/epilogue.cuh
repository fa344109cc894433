// From fp32 sums to the output: DoRA's scale, bias, gate and residual.
#pragma once

#include "record.cuh"

namespace exq {

// A unit is the tiles that make 32 outputs: two if gated, else one.
__host__ __device__ inline int tiles_per_unit(const ExqMatmul& args) { return args.gated ? 2 : 1; }

// `first[0]`, `first[stride]`, ..., in that order, so that results repeat bit for bit.
template <int Width, class Stride>
__device__ Vector<float, Width> add_partials(const float* first, int count, Stride stride) {
  Vector<float, Width> sum = {};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const Vector<float, Width> part = vector_at<Width>(first + i * stride);
#pragma unroll
    for (int j = 0; j < Width; ++j) sum.at[j] += part.at[j];
  }
  return sum;
}

// Four outputs of a tile, from a tiled matmul's partial sums.
__device__ inline Vector<float, 4> add_splits_at(const ExqMatmul& args, int tile, int64_t row, int first) {
  const int tiles = args.weights.tiles;
  return add_partials<4>(args.partials + (row * tiles + tile) * kTile + first, args.splits, args.rows * tiles * kTile);
}

// `Width` adjacent outputs of one row.
template <class T, int Width, bool Adapted = false>
class Outputs {
 public:
  // Reads what they need, which can then arrive while the sums do. `tile` is the unit's first.
  __device__ __forceinline__ void prepare(const ExqMatmul& args, Tile tile, int64_t row, int first) {
    gated_ = args.gated;
    const unsigned output = tile.index * kTile + first;
    const int64_t offset = row * args.out_stride + (args.weights.parts[tile.part].first_output + output);
    count_ = args.weights.parts[tile.part].outputs - output;
    out_ = static_cast<T*>(args.out) + offset;
    residual_ = read<T>(args.residual, offset, {});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && !gated_) break;
      const unsigned part = half ? 1 : tile.part;
      bias_[half] = read<T>(args.weights.parts[part].bias, output, {});
      scale_[half] = read<float>(Adapted ? args.low_rank.parts[part].output_scale : nullptr, output, 1);
    }
  }

  // `sums_of(i)` gives the sums of the unit's tile i.
  template <class SumsOf>
  __device__ __forceinline__ void write(SumsOf sums_of) const {
    if (count_ <= 0) return;
    Vector<float, Width> values;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half && !gated_) break;
      const Vector<float, Width> sums = sums_of(half);
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        const float value = rounded<T>(sums.at[i] * scale_[half].at[i] + to_float(bias_[half].at[i]));
        values.at[i] = half == 0 ? value : silu_gate<T>(values.at[i], value);
      }
    }
    Vector<T, Width> result;
#pragma unroll
    for (int i = 0; i < Width; ++i) result.at[i] = from_float<T>(values.at[i] + to_float(residual_.at[i]));
    if (Width == 1 || (count_ >= Width && reinterpret_cast<uintptr_t>(out_) % sizeof(result) == 0)) {
      vector_at<Width>(out_) = result;
    } else {
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        if (i < count_) out_[i] = result.at[i];
      }
    }
  }

 private:
  // One at a time, as a bias or a row may start anywhere.
  template <class V>
  __device__ __forceinline__ Vector<V, Width> read(const void* base, int64_t first, V absent) const {
    Vector<V, Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values.at[i] = base && i < count_ ? static_cast<const V*>(base)[first + i] : absent;
    return values;
  }

  bool gated_;
  int count_ = 0;
  T* out_;
  Vector<T, Width> residual_, bias_[2];
  Vector<float, Width> scale_[2];
};

}  // namespace exq
