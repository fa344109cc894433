// The fp32 matrices of the delta net and of Mamba-2. A column belongs to one value, and is independent of the others.
#pragma once

#include "cpu/runtime/launch.h"

namespace exq {

constexpr int kColumnSize = 128;

inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// A decay that leaves next to nothing becomes zero, as products that are subnormal are a hundred times slower.
inline float decay_of(float speed, float time) { return speed * time > 60 ? 0 : expf(-speed * time); }

// A sequence's rows in a step, by the ABI's list of segments.
struct Segment {
  int first, end;

  Segment(const int32_t* segments, int index) : first(segments[1 + 2 * index]), end(first + segments[2 + 2 * index]) {}
};

// Adjacent columns of a matrix S, which one task takes through all of a segment's tokens. They fit the first cache.
// A token reads them where the last one left them, and writes them straight to its state if that is kept.
class Columns {
 public:
  static constexpr int kCount = 32, kAtOnce = 4;

  // `place` is the first column's offset in a state. A null state holds zeros.
  Columns(const char* state, int64_t place) : place_(place) {
    to_ = state ? reinterpret_cast<float*>(const_cast<char*>(state) + place) : own_;
    if (!state) memset(own_, 0, sizeof own_);
  }

  // Writes S'vector for all columns.
  void times(const float* vector, float* out) const {
    for (int first = 0; first < kCount; first += kAtOnce) {
      Floats sums[kAtOnce] = {};
      for (int i = 0; i < kColumnSize; i += kLanes) {
#pragma GCC unroll 4
        for (int j = 0; j < kAtOnce; ++j)
          sums[j] = fma(load<Floats>(to_ + (first + j) * kColumnSize + i), load<Floats>(vector + i), sums[j]);
      }
#pragma GCC unroll 4
      for (int j = 0; j < kAtOnce; ++j) out[first + j] = sum(sums[j]);
    }
  }

  // `update` must then be called for all columns.
  void start_token(char* later) { from_ = to_, to_ = later ? reinterpret_cast<float*>(later + place_) : own_; }

  // Applies S = decay S + key change' to kAtOnce columns from `first` on. In the same pass it multiplies the new S' by
  // each of `vectors`, and writes that to `products`. Those and `change` are indexed by column.
  template <int Vectors>
  EXQ_INLINE void update(int first, float decay, const float* key, const float* change,
                         const float* const (&vectors)[Vectors], float* const (&products)[Vectors]) {
    const float* const from = from_ + first * kColumnSize;
    float* const to = to_ + first * kColumnSize;
    Floats sums[Vectors][kAtOnce] = {}, changes[kAtOnce];
#pragma GCC unroll 4
    for (int j = 0; j < kAtOnce; ++j) changes[j] = splat(change[first + j]);
    for (int i = 0; i < kColumnSize; i += kLanes) {
      const Floats keys = load<Floats>(key + i);
#pragma GCC unroll 4
      for (int j = 0; j < kAtOnce; ++j) {
        const Floats values = fma(keys, changes[j], load<Floats>(from + j * kColumnSize + i) * decay);
        store(to + j * kColumnSize + i, values);
#pragma GCC unroll 2
        for (int v = 0; v < Vectors; ++v) sums[v][j] = fma(values, load<Floats>(vectors[v] + i), sums[v][j]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Vectors * kAtOnce; ++i)
      products[i / kAtOnce][first + i % kAtOnce] = sum(sums[i / kAtOnce][i % kAtOnce]);
  }

 private:
  alignas(64) float own_[kCount * kColumnSize];
  const int64_t place_;
  const float* from_ = nullptr;
  float* to_;
};

}  // namespace exq
