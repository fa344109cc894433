// Stages activations, and multiplies them by a tile.
//
// 16-bit activations become int16, with a power of two as the scale of each span of each row. That is exact for bf16
// values down to 1/128 of the span's largest, and for fp16 down to 1/16. Smaller ones move by at most 2^-14 of it. The
// weights' levels are integers too, so a span's sum is exact.
#include "cpu/formats/format.h"

namespace exq {
namespace {

constexpr int kFloatRows = kRegisters * 3 / 8;  // Their sums fill three quarters of the registers.
constexpr int kPairRows = kFloatRows / PairSums::kVectors;

SpanFactors stage_integers(int16_t* to, const float* from, int width, bool as_digits) {
  Floats most_seen = {}, poison = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = load<Floats>(from + i);
    most_seen = max(most_seen, magnitude(values)), poison = fma(values, 0.f, poison);
  }
  const float range = most(largest(most_seen), 0x1p-100f);
  const uint32_t exponent = (load<uint32_t>(&range) + 0x10100) >> 23;  // The addition keeps a high digit below 128.
  const uint32_t scale_bits = (exponent - 14) << 23, factor_bits = (254 + 14 - exponent) << 23;
  const float scale = load<float>(&scale_bits), factor = load<float>(&factor_bits);
  Floats total = poison;  // It is zero, or NaN after a value that is not finite.
  for (int i = 0; i < width; i += kLanes) {
    const Ints integers = to_nearest(load<Floats>(from + i) * factor);
    total += to_floats(integers);
#ifdef EXQ_HAS_QUADS
    if (as_digits) store_digits(to + i, integers);
#endif
    if (!as_digits) store_shorts(to + i, Words(integers) & 0xffff);
  }
  const float steps = sum(total);
  if (steps != steps) return {NAN, 0, NAN};
  return {scale, int32_t(steps), steps * scale};
}

// Adds the product of `rows` rows of one stage and a strip's dequantized weights.
template <int Rows = kFloatRows>
void add_dequantized(const Strip* weights, int columns, const float* x, int rows, StripSums* sums, int strip) {
  for (; rows >= Rows; rows -= Rows, x += Rows * kStage, sums += Rows) {
    Strip products[Rows] = {};
    for (int column = 0; column < columns; ++column) {
      __builtin_prefetch(x + Rows * (kStage + column));
      const Strip column_weights = weights[column];
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) add_product(products[row], column_weights, x[row * kStage + column]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      sums[row][strip].even += products[row].even;
      sums[row][strip].odd += products[row].odd;
    }
  }
  if constexpr (Rows > 1)
    if (rows) add_dequantized<Rows - 1>(weights, columns, x, rows, sums, strip);
}

// The same for a panel, which holds `count` spans from `first_span` on.
template <int Rows = kPairRows>
void add_panel(const Panel& panel, const Block& block, int first_span, int count, int row, StripSums* sums, int strip) {
  const int width = block.weights.span, rows = block.rows;
  const bool has_offsets = block.format.offset_sign;
  const int16_t* const values = values_at<int16_t>(block, first_span * width);
  const SpanFactors* const stage_factors = factors_at(block, first_span);
  for (; row + Rows <= rows; row += Rows) {
    const int16_t *x = values + row * kStage, *upcoming = x + 2 * Rows * kStage;
    const PairStrip* pairs = panel.pairs;
    for (int span = 0; span < count; ++span) {
      PairSums even[Rows], odd[Rows];
      for (const PairStrip* const end = pairs + width / 2; pairs != end; ++pairs, x += 2, upcoming += 2 * Rows) {
        __builtin_prefetch(upcoming);
        const PairStrip levels = *pairs;
#pragma GCC unroll 16
        for (int i = 0; i < Rows; ++i) {
          const Words pair = Words{} + load<uint32_t>(x + i * kStage);
          even[i].add(levels.even, pair), odd[i].add(levels.odd, pair);
        }
      }
      const SpanFactors* factors = stage_factors + span * rows + row;
      const Strip scales = panel.scales[span];
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i)
        add_span(sums[row + i][strip], even[i].total(), odd[i].total(), scales, factors[i].scale);
      if (!has_offsets) continue;
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) add_product(sums[row + i][strip], panel.offsets[span], factors[i].total);
    }
  }
  if constexpr (Rows > 1)
    if (row < rows) add_panel<Rows - 1>(panel, block, first_span, count, row, sums, strip);
}

// Multiplies more rows. A stage's weights are unpacked once, into the first-level cache.
void add_wide(const Record& record, const Block& block, StripSums* sums) {
  const int width = record.weights.span, spans = ceil_div(block.inputs, width), stage_spans = kStage / width;
  for (int first = 0; first < spans; first += stage_spans) {
    const int count = least(stage_spans, spans - first);
    for (int strip = 0; strip < kStrips; ++strip) {
      if (block.is_integer) {
        Panel panel;
        record.format.unpack_pairs(record, strip, first, count, panel);
        add_panel(panel, block, first, count, 0, sums, strip);
      } else {
        Strip weights[kStage];
        record.format.unpack_floats(record, strip, first, count, weights);
        add_dequantized(weights, count * width, values_at<float>(block, first * width), block.rows, sums, strip);
      }
    }
  }
}

}  // namespace

Block::Block(const Format& format, const ExqWeights& weights, int inputs, int dtype, int rows, void* memory)
    : format(format),
      weights(weights),
      inputs(inputs),
      dtype(dtype),
      rows(rows),
      is_integer(format.add_integers && dtype != EXQ_F32),
      memory(static_cast<char*>(memory)) {}

int64_t Block::row_bytes() const {
  return value_bytes(*this) + 64 * ceil_div(weights.stages * (kStage / weights.span) * sizeof(SpanFactors), 64);
}

void Block::stage(int row, float* values) const {
  const int width = weights.span, spans = weights.stages * (kStage / width);
  memset(values + inputs, 0, (spans * width - inputs) * sizeof(float));
  for (int span = 0; span < spans; ++span, values += width) {
    SpanFactors& factors = factors_at(*this, span)[row];
    if (is_integer) {
      factors = stage_integers(values_at<int16_t>(*this, span * width, row), values, width,
                               format.takes_digits && rows <= kNarrowRows);
    } else {
      Floats total = {};
      float* const to = values_at<float>(*this, span * width, row);
      for (int i = 0; i < width; i += kLanes)
        store(to + i, load<Floats>(values + i)), total += load<Floats>(values + i);
      factors = {1, 0, sum(total)};
    }
    factors.total *= format.offset_sign;
  }
}

void Block::multiply(const void* records, int tile, int outputs, TileSums* sums) const {
  if (weights.bits == kDenseBits)
    return multiply_dense(*this, at(records, dtype, int64_t(tile) * kTile * inputs), outputs - tile * kTile, sums);
  StripSums strips[kBlockRows];
  memset(strips, 0, rows * sizeof *strips);
  const Record record(format, weights, records, tile, inputs, (tile + 1) * kTile >= outputs);
  if (rows > kNarrowRows) add_wide(record, *this, strips);
  else (is_integer ? format.add_integers : format.add_floats)(record, *this, strips);
  for (int row = 0; row < rows; ++row)
    for (int strip = 0; strip < kStrips; ++strip) store_strip(sums[row].at + strip * kStrip, strips[row][strip]);
}

void dequantize_outputs(const Format& format, const ExqWeights& weights, const void* records, int first, int count,
                        float* out) {
  const int columns = weights.stages * kStage, stage_spans = kStage / weights.span;
  const Record record(format, weights, records, first / kTile, columns);
  for (int start = first, end; start < first + count; start = end) {
    end = least(first + count, (start / kStrip + 1) * kStrip);
    for (int stage = 0; stage < weights.stages; ++stage) {
      Strip strips[kStage];
      format.unpack_floats(record, start % kTile / kStrip, stage * stage_spans, stage_spans, strips);
      for (int output = start; output < end; ++output) {
        const char* lane = reinterpret_cast<char*>(strips) + 4 * (output % 2 * kLanes + output % kStrip / 2);
        float* const to = out + int64_t(output - first) * columns + stage * kStage;
#pragma GCC unroll 8
        for (int i = 0; i < kStage; ++i) to[i] = load<float>(lane + i * sizeof(Strip));
      }
    }
  }
}

}  // namespace exq
