// What the matmul needs of a weight format. spans.h makes one from a class that reads the format's records.
#pragma once

#include "cpu/formats/strip.h"
#include "cpu/matmul/product.h"

namespace exq {

constexpr int kStrips = kTile / kStrip;
constexpr int kNarrowRows = 4;  // Up to this many rows, weights go from memory through registers.
constexpr int kMostSpans = 8;   // in a stage

using StripSums = Strip[kStrips];  // of one row and one tile

// How one span of one row was staged.
struct SpanFactors {
  float scale;  // the value of one step of its integers
  int32_t sum;  // of its integers
  float total;  // of its values, times the format's `offset_sign`
};

// A block's memory is its values, [stage][row][kStage] in int16 or fp32, and then its factors, [span][row].
template <class T>
EXQ_INLINE T* values_at(const Block& block, int column, int row = 0) {
  return reinterpret_cast<T*>(block.memory) + (column / kStage * block.rows + row) * kStage + column % kStage;
}

EXQ_INLINE int64_t value_bytes(const Block& block) {
  return block.weights.stages * kStage * (block.is_integer ? 2 : 4);
}

EXQ_INLINE SpanFactors* factors_at(const Block& block, int span) {
  return reinterpret_cast<SpanFactors*>(block.memory + block.rows * value_bytes(block)) + span * block.rows;
}

// How far ahead weights are prefetched. The processor's own prefetching stops at the end of a page.
constexpr int kPrefetchBytes = 8192;
constexpr int kPieceBytes = 4096;  // what a waiting thread prefetches at a time

// Makes the processor look up a later page's address. In a virtual machine that takes longer than reading the page.
EXQ_INLINE void prefetch_page_after(const char* weights) { __builtin_prefetch(weights + 32768); }

// One tile of a weight.
class Record {
 public:
  Record(const Format& format, const ExqWeights& weights, const void* records, int64_t tile, int inputs,
         bool is_last = false)
      : format(format), weights(weights), bytes(static_cast<const char*>(records) + tile * weights.tile_bytes) {
    const int unit = weights.bits % 4 ? kStage : 32;  // Planes mix the columns of a stage.
    const int used = ceil_div(inputs, unit) * unit * (kTile / 8) * weights.bits, rest = kPrefetchBytes % used;
    rows_ahead = (kPrefetchBytes / used + 1) * weights.tile_bytes;
    near_ = rows_ahead - weights.tile_bytes + rest, far_ = rows_ahead + rest - used, turn_ = bytes + used - rest;
    if (is_last) rows_ahead = far_ = 0, near_ = near_ < used ? near_ : 0;
  }

  // Returns the distance to the codes that are read kPrefetchBytes later. It skips scale rows and padding.
  EXQ_INLINE int64_t codes_ahead(const char* codes) const { return codes < turn_ ? near_ : far_; }

  const Format& format;
  const ExqWeights& weights;
  const char* const bytes;
  int rows_ahead;  // the same for a scale row

 private:
  int near_, far_;
  const char* turn_;
};

// One strip of one stage, unpacked into the first-level cache.
struct Panel {
  PairStrip pairs[kStage / 2];  // code - zero
  Strip scales[kMostSpans], offsets[kMostSpans];
};

struct Format {
  // With fp32 activations. `unpack_floats` dequantizes a strip of `count` spans.
  void (*add_floats)(const Record&, const Block&, StripSums*);
  void (*unpack_floats)(const Record&, int strip, int first_span, int count, Strip* weights);
  // With int16 activations. They are null if the format's levels are not small integers.
  void (*add_integers)(const Record&, const Block&, StripSums*);
  void (*unpack_pairs)(const Record&, int strip, int first_span, int count, Panel&);
  bool takes_digits;      // whether `add_integers` needs its rows as `store_digits` writes them
  int zero, offset_sign;  // as hf_exq/formats/encodings.py defines them
};

// Unquantized weights have no spans, and dense.cpp multiplies them.
constexpr int kDenseBits = 16;
void multiply_dense(const Block& block, const char* weights, int outputs, TileSums* sums);

}  // namespace exq
