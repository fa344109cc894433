// A strip is two vectors of adjacent values: those at even places, and those at odd places. That is how outputs come
// out of the packed codes, and how 16-bit values come out of words.
#pragma once

#include "exq_cpu.h"
#include "vector.h"

namespace exq {

constexpr int kStrip = 2 * kLanes;

struct Strip {
  Floats even, odd;
};

EXQ_INLINE void add_product(Strip& sum, const Strip& weights, float x) {
  sum.even = fma(weights.even, x, sum.even);
  sum.odd = fma(weights.odd, x, sum.odd);
}

EXQ_INLINE int size_of(int dtype) { return dtype == EXQ_CPU_F32 ? 4 : 2; }

EXQ_INLINE Strip load_strip(const char* from, int dtype) {
  if (dtype == EXQ_CPU_F32) {
    const Words first = load_pieces(from, 32), second = load_pieces(from + 16, 32);
    return {Floats(alternate<0>(first, second)), Floats(alternate<1>(first, second))};
  }
  const Words pairs = load<Words>(from);
  if (dtype == EXQ_CPU_BF16) return {Floats(pairs << 16), Floats(pairs & 0xffff0000)};
  return {from_fp16(pairs & 0xffff), from_fp16(pairs >> 16)};
}

// Rounds to nearest even. A NaN is handled apart, as its rounding could carry into its sign.
EXQ_INLINE Words to_bf16(Floats values) {
  const Words bits = Words(values), is_nan = Words(values != values);
  return ((bits + 0x7fff + (bits >> 16 & 1)) >> 16 & ~is_nan) | (is_nan & 0x7fc0);
}

EXQ_INLINE void store_strip(char* to, const Strip& values, int dtype) {
  if (dtype == EXQ_CPU_BF16) return store(to, to_bf16(values.even) | to_bf16(values.odd) << 16);
  if (dtype == EXQ_CPU_F16) return store(to, to_fp16(values.even) | to_fp16(values.odd) << 16);
  float adjacent[kStrip];
  for (int lane = 0; lane < kLanes; ++lane) {
    adjacent[2 * lane] = values.even[lane];
    adjacent[2 * lane + 1] = values.odd[lane];
  }
  memcpy(to, adjacent, sizeof adjacent);
}

}  // namespace exq
