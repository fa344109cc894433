// A strip is two vectors of adjacent values: those at even places, and those at odd places. That is how outputs come
// out of the packed codes, and how 16-bit values come out of words.
#pragma once

#include "cpu/vector/values.h"

namespace exq {

constexpr int kStrip = 2 * kLanes;

struct Strip {
  Floats even, odd;
};

// The same outputs at two adjacent columns, as pairs of int16.
struct PairStrip {
  Words even, odd;
};

EXQ_INLINE void add_product(Strip& sum, const Strip& weights, float x) {
  sum.even = fma(weights.even, x, sum.even);
  sum.odd = fma(weights.odd, x, sum.odd);
}

// Adds a span's integer sums, times the weights' scales and the row's.
EXQ_INLINE void add_span(Strip& sum, Ints evens, Ints odds, const Strip& scales, float row_scale) {
  sum.even = fma(to_floats(evens), scales.even * row_scale, sum.even);
  sum.odd = fma(to_floats(odds), scales.odd * row_scale, sum.odd);
}

EXQ_INLINE Strip load_strip(const char* from, int dtype) {
  if (dtype == EXQ_F32) {
    const Words first = load_pieces(from, 32), second = load_pieces(from + 16, 32);
    return {Floats(alternate<0>(first, second)), Floats(alternate<1>(first, second))};
  }
  const Words pairs = load<Words>(from);
  if (dtype == EXQ_BF16) return {Floats(pairs << 16), Floats(pairs & 0xffff0000)};
  return {from_fp16(pairs & 0xffff), from_fp16(pairs >> 16)};
}

EXQ_INLINE void store_strip(float* to, const Strip& values) {
  store(to, interleave<0>(values.even, values.odd));
  store(to + kLanes, interleave<1>(values.even, values.odd));
}

}  // namespace exq
