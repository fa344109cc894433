// x @ weight.T + bias and weight[ids] on the CPU, from the same records as on a GPU (see record.h).
//
// A task is one tile of 32 outputs for up to 96 rows. One thread computes all of an output, in a fixed order, so the
// number of threads changes no bit of the result.
#include <stdlib.h>

#include "blocks.h"
#include "floats.h"
#include "record.h"
#include "team.h"

namespace exq {
namespace {

constexpr int kNarrowRows = 4;
constexpr int kRegisterRows = kRegisters * 3 / 8;  // their sums fill three quarters of the registers
constexpr int kBlockRows = 96;                     // rows that share one unpacking of a tile
constexpr int kSlabRows = 4 * kBlockRows;          // rows staged at a time, which bounds the scratch
constexpr int kLineFloats = 16;
// Less work than this takes a few microseconds, and is not shared.
constexpr int64_t kSmallProduct = 1 << 16, kSmallStaging = 1 << 15;

int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }

// Up to kBlockRows rows of activations in fp32, in the weight's order of columns: [stage][row][kStage].
struct Block {
  float* values;
  int64_t first_row;
  int rows;
  float* span_sums;  // [span][row], which offsets multiply. Only a narrow block has them.

  float* at(int64_t column, int row = 0) const {
    return values + (column / kStage * rows + row) * kStage + column % kStage;
  }
};

using Sums = Strip[kStrips];  // the sums of one row and one tile

template <class Element>
void stage_row(const ExqCpuMatmul& args, const Block& block, int row) {
  const int64_t inputs = args.layout.inputs;
  const char* x = args.x + (block.first_row + row) * inputs * sizeof(Element);
  for (int64_t first = 0; first < args.layout.columns; first += kStrip) {
    Element gathered[kStrip];
    const bool in_place = !args.order && first + kStrip <= inputs;
    for (int i = 0; i < kStrip && !in_place; ++i) {
      const int64_t input = args.order ? args.order[first + i] : first + i;
      gathered[i] = input >= 0 && input < inputs ? load<Element>(x + input * sizeof(Element)) : 0;
    }
    const char* from = in_place ? x + first * sizeof(Element) : reinterpret_cast<const char*>(gathered);
    char* to = reinterpret_cast<char*>(block.at(first, row));
    if constexpr (sizeof(Element) == sizeof(float)) memcpy(to, from, sizeof gathered);
    else store_strip(to, load_strip(from, args.dtype), EXQ_CPU_F32);
  }
  if (!args.layout.offset_sign || block.rows > kNarrowRows) return;
  for (int64_t width = args.layout.span, span = 0; span * width < args.layout.columns; ++span) {
    const float* values = block.at(span * width, row);
    float sum = 0;
    for (int i = 0; i < width; ++i) sum += values[i];
    block.span_sums[span * block.rows + row] = args.layout.offset_sign * sum;
  }
}

// Counts the spans, without those that only pad the last stage.
int64_t spans_in_use(const ExqCpuMatmul& args) {
  return ceil_div(args.order ? args.layout.columns : args.layout.inputs, args.layout.span);
}

// Multiplies a few rows. Weights go from memory through registers, and scales multiply each span's sum.
template <class Span, int Rows = kNarrowRows>
void add_narrow(const ExqCpuMatmul& args, const char* tile, const Block& block, Sums* sums) {
  if constexpr (Rows > 1)
    if (block.rows < Rows) return add_narrow<Span, Rows - 1>(args, tile, block, sums);
  constexpr int kChains = Rows == 1 ? 2 : 1;  // With one chain, a lone row would wait for its own last fma.
  for (int64_t index = 0, spans = spans_in_use(args); index < spans; ++index) {
    const float* x = block.at(index * args.layout.span);
    for (int strip = 0; strip < kStrips; ++strip) {
      const Span span(args.layout, tile, strip, index);
      Strip unscaled[Rows * kChains] = {};
      span.for_each_column([&](int first, int offset, const Strip& steps) __attribute__((always_inline)) {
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
        if (!args.layout.offset_sign) continue;
        const Strip offsets = span.offsets();
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row)
          add_product(sums[row][strip], offsets, block.span_sums[index * Rows + row]);
      }
    }
  }
}

// Adds the product of `rows` rows of one stage and a strip's dense weights.
template <int Rows = kRegisterRows>
void add_dense(const Strip* weights, int columns, const float* x, int rows, Sums* sums, int strip) {
  for (; rows >= Rows; rows -= Rows, x += Rows * kStage, sums += Rows) {
    Strip products[Rows] = {};
    for (int pair = 0; pair < columns; pair += 2) {
      const float* next_rows = x + Rows * kStage;
      for (int i = 0; i < 2 * Rows; i += kLineFloats) __builtin_prefetch(next_rows + pair * Rows + i);
#pragma GCC unroll 2
      for (int column = pair; column < pair + 2; ++column) {
        const Strip column_weights = weights[column];
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) add_product(products[row], column_weights, x[row * kStage + column]);
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      sums[row][strip].even += products[row].even;
      sums[row][strip].odd += products[row].odd;
    }
  }
  if constexpr (Rows > 1)
    if (rows) add_dense<Rows - 1>(weights, columns, x, rows, sums, strip);
}

// Dequantizes one strip of the stage that starts at `first_column`, and returns how many columns are in use.
template <class Span>
int unpack_stage(const ExqCpuMatmul& args, const char* tile, int strip, int64_t first_column, Strip* weights) {
  const int width = args.layout.span;
  const int64_t first_span = first_column / width;
  const int count = std::min<int64_t>(kStage / width, spans_in_use(args) - first_span);
  for (int i = 0; i < count; ++i) {
    const Span span(args.layout, tile, strip, first_span + i);
    const Strip scales = span.scales();
    Strip offsets = {-Floats{}, -Floats{}};  // Adding -0 changes no value, not even a zero's sign.
    if constexpr (Span::kMayHaveOffsets)
      if (args.layout.offset_sign) add_product(offsets, span.offsets(), args.layout.offset_sign);
    span.for_each_column([&](int first, int offset, const Strip& steps) __attribute__((always_inline)) {
      (weights + i * width + first)[offset] = {fma(steps.even, scales.even, offsets.even),
                                               fma(steps.odd, scales.odd, offsets.odd)};
    });
  }
  return count * width;
}

// The two functions that depend on the encoding.
struct Format {
  void (*add_narrow)(const ExqCpuMatmul&, const char* tile, const Block&, Sums*);
  int (*unpack_stage)(const ExqCpuMatmul&, const char* tile, int strip, int64_t first_column, Strip*);
};

template <class Span>
constexpr Format kFormat = {add_narrow<Span>, unpack_stage<Span>};

Format format_of(const ExqCpuLayout& layout) {
  if (layout.encoding == EXQ_CPU_INTEGER) return layout.bits == 4 ? kFormat<Span<4>> : kFormat<Span<8>>;
  if (layout.encoding <= EXQ_CPU_FP8) return layout.bits == 4 ? kFormat<FloatSpan<4>> : kFormat<FloatSpan<8>>;
  if (layout.has_table) return layout.span == 16 ? kFormat<BlockSpan<4, 16, true>> : kFormat<BlockSpan<4, 32, true>>;
  switch (layout.bits) {
    case 2: return kFormat<BlockSpan<2, 16>>;
    case 3: return kFormat<BlockSpan<3, 16>>;
    case 4: return kFormat<BlockSpan<4, 32>>;
    case 5: return kFormat<BlockSpan<5, 32>>;
    default: return kFormat<BlockSpan<6, 16>>;
  }
}

// Multiplies more rows. A stage's weights are dequantized once, into the first-level cache.
void add_wide(const ExqCpuMatmul& args, Format format, const char* tile, const Block& block, Sums* sums) {
  for (int64_t first = 0; first < args.layout.columns; first += kStage) {
    for (int strip = 0; strip < kStrips; ++strip) {
      Strip weights[kStage];
      const int columns = format.unpack_stage(args, tile, strip, first, weights);
      add_dense(weights, columns, block.at(first), block.rows, sums, strip);
    }
  }
}

void multiply_tile(const ExqCpuMatmul& args, Format format, const Block& block, int64_t tile) {
  const int size = size_of(args.dtype);
  const int64_t outputs = args.layout.outputs, first = tile * kTile;
  const int bytes = std::min<int64_t>(kTile, outputs - first) * size;
  char edge[kTile * sizeof(float)] = {};  // stands in for a tile that runs past the last output

  Sums sums[kBlockRows];
  if (args.bias) memcpy(edge, args.bias + first * size, bytes);
  for (int strip = 0; strip < kStrips; ++strip) {
    const Strip bias = load_strip(edge + strip * kStrip * size, args.dtype);
    for (int row = 0; row < block.rows; ++row) sums[row][strip] = bias;
  }

  const char* record = args.records + tile * args.layout.tile_bytes;
  if (block.rows <= kNarrowRows) format.add_narrow(args, record, block, sums);
  else add_wide(args, format, record, block, sums);

  for (int row = 0; row < block.rows; ++row) {
    char* out = args.out + ((block.first_row + row) * outputs + first) * size;
    char* to = bytes == kTile * size ? out : edge;
    for (int strip = 0; strip < kStrips; ++strip) store_strip(to + strip * kStrip * size, sums[row][strip], args.dtype);
    if (to == edge) memcpy(out, edge, bytes);
  }
}

void multiply_slab(const ExqCpuMatmul& args, int64_t first_row, int rows, float* scratch) {
  const int64_t columns = args.layout.columns, tiles = ceil_div(args.layout.outputs, kTile);
  const auto block = [&](int64_t index) {
    const int before = index * kBlockRows;
    float* span_sums = scratch + rows * columns;  // Only the last block can be narrow.
    return Block{scratch + before * columns, first_row + before, std::min(kBlockRows, rows - before), span_sums};
  };
  const auto stage = args.dtype == EXQ_CPU_F32 ? stage_row<float> : stage_row<uint16_t>;
  const Format format = format_of(args.layout);
  share(args, rows, rows * columns < kSmallStaging,
        [&](int64_t row) { stage(args, block(row / kBlockRows), row % kBlockRows); });
  share(args, ceil_div(rows, kBlockRows) * tiles, rows * columns * tiles * kTile < kSmallProduct,
        [&](int64_t task) { multiply_tile(args, format, block(task / tiles), task % tiles); });
}

// Writes `count` rows of the weight, from `first_id` on, to the output's rows from `row` on. They share a strip.
void write_rows(const ExqCpuMatmul& args, Format format, int64_t first_id, int count, int64_t row) {
  const char* tile = args.records + first_id / kTile * args.layout.tile_bytes;
  const int64_t inputs = args.layout.inputs;
  const int size = size_of(args.dtype);
  for (int64_t first = 0; first < args.layout.columns; first += kStage) {
    Strip weights[kStage];
    const int columns = format.unpack_stage(args, tile, first_id % kTile / kStrip, first, weights);
    for (int index = 0; index < count; ++index) {
      const int place = first_id % kStrip + index, lane = place % 2 * kLanes + place / 2;
      float own[kStage] = {};
      char rounded[sizeof own], *out = args.out + (row + index) * inputs * size;
      for (int i = 0; i < columns; ++i) own[i] = load<float>(reinterpret_cast<char*>(weights + i) + 4 * lane);
      for (int i = 0; i < kStage; i += kStrip)
        store_strip(rounded + i * size, load_strip(reinterpret_cast<char*>(own + i), EXQ_CPU_F32), args.dtype);
      if (!args.order) memcpy(out + first * size, rounded, std::min<int64_t>(kStage, inputs - first) * size);
      for (int i = 0; args.order && i < kStage; ++i)
        if (const int64_t input = args.order[first + i]; input >= 0 && input < inputs)
          memcpy(out + input * size, rounded + i * size, size);
    }
  }
}

}  // namespace
}  // namespace exq

int64_t exq_cpu_matmul(const ExqCpuMatmul* unaligned_args) {
  using namespace exq;
  const auto args = load<ExqCpuMatmul>(unaligned_args);
  // One more row holds the span sums.
  const int64_t bytes = (std::min<int64_t>(args.rows, kSlabRows) + 1) * args.layout.columns * sizeof(float);
  float* scratch = static_cast<float*>(aligned_alloc(64, bytes));
  if (!scratch) return bytes;
  for (int64_t first = 0; first < args.rows; first += kSlabRows)
    multiply_slab(args, first, std::min<int64_t>(kSlabRows, args.rows - first), scratch);
  free(scratch);
  return 0;
}

void exq_cpu_embed(const ExqCpuMatmul* unaligned_args) {
  using namespace exq;
  const auto args = load<ExqCpuMatmul>(unaligned_args);
  const Format format = format_of(args.layout);
  const int64_t tasks = args.x ? args.rows : ceil_div(args.rows, kStrip);
  share(args, tasks, tasks * args.layout.columns * kStrip < kSmallProduct, [&](int64_t task) {
    if (args.x) return write_rows(args, format, load<int64_t>(args.x + task * sizeof(int64_t)), 1, task);
    write_rows(args, format, task * kStrip, std::min<int64_t>(kStrip, args.rows - task * kStrip), task * kStrip);
  });
}
