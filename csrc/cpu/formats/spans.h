// Makes a Format from a class that reads a span: one strip of a tile, over the columns that share their scales.
//
// Such a class is constructed from a Record, a strip and the span's index, and has:
//   scales(), offsets()    Strips. It needs the second only if kMayHaveOffsets
//   for_each_column(use)   calls use(first, offset, level - zero) for column first + offset, as floats. `first` is a
//                          multiple of 8, and `offset` is a constant once this is inlined
//   for_each_pair(use)     the same for two columns at a time, as int16 levels. It needs this only if kHasPairs
//   for_each_quad(use)     calls use(first, offset, even, odd) for four columns, with a byte for each, if kQuadBits
//   is 8.
//                          If that is 4, `even` has both outputs' nibbles. If it is 0, there is no such function
//   kUnrolledSpans         1, or the spans of a stage if they share work that the compiler should do once
//   zeros(), kPairUnit     what to subtract from those levels if kHasZeros, and the value of one of their steps
#pragma once

#include "cpu/formats/record.h"

namespace exq {

// The even and the odd outputs' zero points: vectors, or one number for all.
template <class T>
struct Zeros {
  T even, odd;
};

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

// The sums of a span's levels times each row's integers.
template <int Rows>
struct SpanSums {
  Ints even[Rows], odd[Rows];
};

template <int Rows, class Span>
EXQ_INLINE SpanSums<Rows> sums_by_pairs(const Span& span, const int16_t* x) {
  constexpr int kChains = Rows == 1 ? 2 : 1;
  PairSums even[Rows][kChains], odd[Rows][kChains];
  span.for_each_pair([&](size_t first, int offset, const PairStrip& levels) EXQ_INLINED {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Words pair = Words{} + load<uint32_t>(x + first + row * kStage + offset);
      even[row][offset / 2 % kChains].add(levels.even, pair), odd[row][offset / 2 % kChains].add(levels.odd, pair);
    }
  });
  SpanSums<Rows> sums = {};
#pragma GCC unroll 16
  for (int i = 0; i < Rows * kChains; ++i)
    sums.even[i % Rows] += even[i % Rows][i / Rows].total(), sums.odd[i % Rows] += odd[i % Rows][i / Rows].total();
  return sums;
}

// The same for one row and 4-bit codes. It leaves two of each four nibbles joined, and takes the sums apart instead.
template <class Span>
EXQ_INLINE SpanSums<1> sums_by_nibbles(const Span& span, const int16_t* x) {
  PairSums first_even, first_byte, second_byte, second_odd;  // A byte is even + 16 * odd.
  span.template for_each_quad<true>([&](size_t first, int offset, Words word, Words) EXQ_INLINED {
    const Shorts codes = Shorts(word);
    const Words pair = Words{} + load<uint32_t>(x + first + offset),
                next = Words{} + load<uint32_t>(x + first + offset + 2);
    first_even.add(Words(codes & 15), pair), first_byte.add(Words(codes & 0xff), pair);
    second_byte.add(Words(codes >> 8), next), second_odd.add(Words(codes >> 12), next);
  });
  const Ints even = first_even.total(), odd = second_odd.total();
  return {{even + second_byte.total() - 16 * odd}, {odd + ((first_byte.total() - even) >> 4)}};
}

#ifdef EXQ_HAS_QUADS
constexpr bool kMultipliesQuads = true;

// The same sums, with far fewer instructions to take the codes apart.
template <int Rows, class Span>
EXQ_INLINE SpanSums<Rows> sums_by_quads(const Span& span, const int16_t* x) {
  constexpr int kChains = Rows == 1 && Span::kUnrolledSpans == 1 ? 2 : 1;
  constexpr bool kAreNibbles = Span::kQuadBits == 4;
  QuadSums even[Rows][kChains], odd[Rows][kChains];
  span.template for_each_quad<Rows == 1>([&](size_t first, int offset, Words evens, Words odds) EXQ_INLINED {
    if (kAreNibbles) odds = evens, evens &= 0x0f0f0f0f;  // A whole byte is even + 16 * odd.
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const int16_t* digits = x + first + row * kStage + offset;
      const Words low = Words{} + load<uint32_t>(digits), high = Words{} + load<uint32_t>(digits + 2);
      even[row][offset / 4 % kChains].add(evens, low, high), odd[row][offset / 4 % kChains].add(odds, low, high);
    }
  });
  SpanSums<Rows> sums;
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    if constexpr (kChains > 1) even[row][0].add(even[row][1]), odd[row][0].add(odd[row][1]);
    sums.even[row] = even[row][0].total(), sums.odd[row] = odd[row][0].total();
    if (kAreNibbles) sums.odd[row] = (sums.odd[row] - sums.even[row]) >> 4;
  }
  return sums;
}
#else
constexpr bool kMultipliesQuads = false;

template <int Rows, class Span>
SpanSums<Rows> sums_by_quads(const Span&, const int16_t*);
#endif

// It adds the very terms that product.cpp adds for more rows, so a row's result does not depend on their number.
template <int Rows, class Span>
EXQ_INLINE void add_integer_span(const Record& record, const Span& span, const int16_t* x, const SpanFactors* factors,
                                 Strip* totals) {
  SpanSums<Rows> own;
  if constexpr (kMultipliesQuads && Span::kQuadBits > 0) own = sums_by_quads<Rows>(span, x);
  else if constexpr (Rows == 1 && Span::kQuadBits == 4) own = sums_by_nibbles(span, x);
  else own = sums_by_pairs<Rows>(span, x);
  const Strip scales = pair_scales(span);
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    if constexpr (Span::kHasZeros) {
      const auto zeros = span.zeros();
      own.even[row] -= zeros.even * factors[row].sum, own.odd[row] -= zeros.odd * factors[row].sum;
    }
    add_span(totals[row], own.even[row], own.odd[row], scales, factors[row].scale);
    if constexpr (Span::kMayHaveOffsets)
      if (record.format.offset_sign) add_product(totals[row], span.offsets(), factors[row].total);
  }
}

template <class Span, int Rows = kNarrowRows>
__attribute__((noinline)) void add_integers(const Record& record, const Block& block, StripSums* sums) {
  if constexpr (Rows > 1)
    if (block.rows < Rows) return add_integers<Span, Rows - 1>(record, block, sums);
  constexpr int kTogether = Rows == 1 ? Span::kUnrolledSpans : 1;
  const int16_t* const values = values_at<int16_t>(block, 0);
  const SpanFactors* const all_factors = factors_at(block, 0);
  const size_t width = kTogether > 1 ? kStage / kTogether : record.weights.span, inputs = block.inputs;
  for (size_t group = 0; group * kTogether * width < inputs; ++group) {
    for (int strip = 0; strip < kStrips; ++strip) {
      Strip totals[Rows];
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) totals[row] = sums[row][strip];
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) {
        const size_t index = group * kTogether + i, column = index * width;
        const int16_t* x = values + column / kStage * (Rows * kStage) + column % kStage;
        add_integer_span<Rows>(record, Span(record, strip, index), x, all_factors + index * Rows, totals);
      }
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) sums[row][strip] = totals[row];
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
    PairStrip* const pairs = panel.pairs + i * record.weights.span / 2;
    Shorts even = {}, odd = {};
    if constexpr (Span::kHasZeros) {
      const auto zeros = span.zeros();
      even = Shorts(Ints{} + (zeros.even | zeros.even << 16)), odd = Shorts(Ints{} + (zeros.odd | zeros.odd << 16));
    }
    span.for_each_pair([&](int first, int offset, const PairStrip& levels) EXQ_INLINED {
      (pairs + first / 2)[offset / 2] = {Words(Shorts(levels.even) - even), Words(Shorts(levels.odd) - odd)};
    });
  }
}

template <class Span>
constexpr Format format_of(int zero = 0, int offset_sign = 0) {
  Format format = {add_floats<Span>, unpack_floats<Span>, nullptr, nullptr, false, zero, offset_sign};
  if constexpr (Span::kHasPairs) format.add_integers = add_integers<Span>, format.unpack_pairs = unpack_pairs<Span>;
  format.takes_digits = kMultipliesQuads && Span::kQuadBits > 0;
  return format;
}

}  // namespace exq
