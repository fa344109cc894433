// Makes a Format from a class that reads a span: one strip of a tile, over the columns that share their scales.
//
// Such a class is constructed from a Record, a strip and the span's index, and has:
//   scales(), offsets()    Strips. It needs the second only if kMayHaveOffsets
//   for_each_column(use)   calls use(first, offset, level - zero) for column first + offset, as floats. `first` is a
//                          multiple of 8, and `offset` is a constant once this is inlined
//   for_each_pair(use)     the same for two columns at a time, as int16 levels. It needs this only if kHasPairs
//   zeros(), kPairUnit     what to subtract from those levels if kHasZeros, and the value of one of their steps
#pragma once

#include "cpu/formats/record.h"

namespace exq {

// Scales multiply each span's sum.
template <class Span, int Rows = kNarrowRows>
void add_floats(const Record& record, const Block& block, StripSums* sums) {
  if constexpr (Rows > 1)
    if (block.rows < Rows) return add_floats<Span, Rows - 1>(record, block, sums);
  constexpr int kChains = Rows == 1 ? 2 : 1;  // With one chain, a lone row would wait for its own last fma.
  for (int index = 0, width = record.weights.span; index * width < block.inputs; ++index) {
    const float* x = values_at<float>(block, index * width);
    for (int strip = 0; strip < kStrips; ++strip) {
      const Span span(record, strip, index);
      Strip unscaled[Rows * kChains] = {};
      span.for_each_column([&](int first, int offset, const Strip& steps) EXQ_INLINED {
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row)
          add_product(unscaled[row * kChains + offset % kChains], steps, (x + first)[row * kStage + offset]);
      });
      const Strip scales = span.scales();
#pragma GCC unroll 16
      for (int i = 0; i < Rows * kChains; ++i) {
        Strip& sum = sums[i / kChains][strip];
        sum = {fma(unscaled[i].even, scales.even, sum.even), fma(unscaled[i].odd, scales.odd, sum.odd)};
      }
      if constexpr (Span::kMayHaveOffsets) {
        if (!record.format.offset_sign) continue;
        const Strip offsets = span.offsets();
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row)
          add_product(sums[row][strip], offsets, factors_at(block, index)[row].total);
      }
    }
  }
}

template <class Span>
void unpack_floats(const Record& record, int strip, int first_span, int count, Strip* weights) {
  for (int i = 0; i < count; ++i, weights += record.weights.span) {
    const Span span(record, strip, first_span + i);
    const Strip scales = span.scales();
    Strip offsets = {-Floats{}, -Floats{}};  // Adding -0 changes no value, not even a zero's sign.
    if constexpr (Span::kMayHaveOffsets)
      if (record.format.offset_sign) add_product(offsets, span.offsets(), record.format.offset_sign);
    span.for_each_column([&](int first, int offset, const Strip& steps) EXQ_INLINED {
      (weights + first)[offset] = {fma(steps.even, scales.even, offsets.even), fma(steps.odd, scales.odd, offsets.odd)};
    });
  }
}

template <class Span>
EXQ_INLINE Strip pair_scales(const Span& span) {
  const Strip scales = span.scales();
  if constexpr (Span::kPairUnit == 1) return scales;
  return {scales.even * Span::kPairUnit, scales.odd * Span::kPairUnit};
}

// It adds the very terms that product.cpp adds for more rows, so a row's result does not depend on their number.
template <class Span, int Rows = kNarrowRows>
__attribute__((noinline)) void add_pairs(const Record& record, const Block& block, StripSums* sums) {
  if constexpr (Rows > 1)
    if (block.rows < Rows) return add_pairs<Span, Rows - 1>(record, block, sums);
  constexpr int kChains = Rows > 1 ? 1 : kLanes == 16 ? 4 : 2;
  const SpanFactors* factors = factors_at(block, 0);
  const int16_t* const values = values_at<int16_t>(block, 0);
  const Record own = record;  // The compiler then knows that no store changes it.
  const unsigned width = own.weights.span, inputs = block.inputs;
  for (unsigned index = 0, column = 0; column < inputs; ++index, column += width, factors += Rows) {
    const int16_t* x = values + column / kStage * (Rows * kStage) + column % kStage;
    for (int strip = 0; strip < kStrips; ++strip) {
      const Span span(own, strip, index);
      PairSums even[Rows][kChains], odd[Rows][kChains];
      span.for_each_pair([&](size_t first, int offset, const PairStrip& levels) EXQ_INLINED {
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          const Words pair = Words{} + load<uint32_t>(x + first + row * kStage + offset);
          even[row][offset / 2 % kChains].add(levels.even, pair), odd[row][offset / 2 % kChains].add(levels.odd, pair);
        }
      });
      const Strip scales = pair_scales(span);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        Ints evens = even[row][0].total(), odds = odd[row][0].total();
#pragma GCC unroll 4
        for (int i = 1; i < kChains; ++i) evens += even[row][i].total(), odds += odd[row][i].total();
        if constexpr (Span::kHasZeros) {
          const PairStrip zeros = span.zeros();
          evens -= Ints(zeros.even) * factors[row].sum, odds -= Ints(zeros.odd) * factors[row].sum;
        }
        add_span(sums[row][strip], evens, odds, scales, factors[row].scale);
        if constexpr (Span::kMayHaveOffsets)
          if (own.format.offset_sign) add_product(sums[row][strip], span.offsets(), factors[row].total);
      }
    }
  }
}

template <class Span>
void unpack_pairs(const Record& record, int strip, int first_span, int count, Panel& panel) {
  for (int i = 0; i < count; ++i) {
    const Span span(record, strip, first_span + i);
    panel.scales[i] = pair_scales(span);
    if constexpr (Span::kMayHaveOffsets)
      if (record.format.offset_sign) panel.offsets[i] = span.offsets();
    PairStrip zeros = {}, *const pairs = panel.pairs + i * record.weights.span / 2;
    if constexpr (Span::kHasZeros) zeros = span.zeros();
    const Shorts even = Shorts(zeros.even | zeros.even << 16), odd = Shorts(zeros.odd | zeros.odd << 16);
    span.for_each_pair([&](int first, int offset, const PairStrip& levels) EXQ_INLINED {
      (pairs + first / 2)[offset / 2] = {Words(Shorts(levels.even) - even), Words(Shorts(levels.odd) - odd)};
    });
  }
}

template <class Span>
constexpr Format format_of(int zero = 0, int offset_sign = 0) {
  if constexpr (Span::kHasPairs)
    return {add_floats<Span>, unpack_floats<Span>, add_pairs<Span>, unpack_pairs<Span>, zero, offset_sign};
  else return {add_floats<Span>, unpack_floats<Span>, nullptr, nullptr, zero, offset_sign};
}

}  // namespace exq
