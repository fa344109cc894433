// Reading the weight layout of hf_exq/ops/layout.py, a strip of outputs at a time.
//
// In a chunk of 32 columns, the 16 bytes at 64q + 16t hold outputs 4q..4q+3 at columns 8t..8t+7. At 8 bits they hold
// the first two of those outputs, and the other two lie 512 bytes on. A word has two adjacent outputs. A few shuffles
// give each lane its own two, so that an activation is a scalar and no sum crosses lanes.
#pragma once

#include "strip.h"

namespace exq {

constexpr int kTile = 32;
constexpr int kStage = 128;
constexpr int kChunk = 32;
constexpr int kStrips = kTile / kStrip;
constexpr int kQuadBytes = 64;
constexpr int kRunBytes = 512;
constexpr int kPrefetchBytes = 4096;  // the processor's own prefetching stops at the end of a page

// Prefetches a quarter of the strip's codes in a chunk.
template <int Bits>
EXQ_INLINE void prefetch(const char* codes, int quarter) {
  for (int run = 0; run < Bits / 4; ++run)
    for (int quad = 0; quad < kStrip / 4; quad += 4)
      __builtin_prefetch(codes + run * kRunBytes + (quad + quarter) * kQuadBytes);
}

// Reads the codes of eight columns, in the columns' order.
template <int Bits>
EXQ_INLINE void read_words(const char* codes, Words (&words)[Bits / 2]) {
  const Words even_quads = load_pieces(codes, 2 * kQuadBytes);
  const Words odd_quads = load_pieces(codes + kQuadBytes, 2 * kQuadBytes);
  if constexpr (Bits == 4) {
    words[0] = alternate<0>(even_quads, odd_quads);
    words[1] = alternate<1>(even_quads, odd_quads);
  } else {
    const Words even_rest = load_pieces(codes + kRunBytes, 2 * kQuadBytes);
    const Words odd_rest = load_pieces(codes + kRunBytes + kQuadBytes, 2 * kQuadBytes);
    const Words a = alternate<0>(even_quads, even_rest), b = alternate<0>(odd_quads, odd_rest);
    const Words c = alternate<1>(even_quads, even_rest), d = alternate<1>(odd_quads, odd_rest);
    words[0] = alternate<0>(a, b);
    words[1] = alternate<0>(c, d);
    words[2] = alternate<1>(a, b);
    words[3] = alternate<1>(c, d);
  }
}

// Turns codes into code - zero, exactly. The low half of a word holds fields of `FieldBits`, with a code in each.
template <int FieldBits, int Bits = FieldBits>
class FieldSteps {
  // The float whose mantissa counts in ones from the field's lowest bit on.
  static constexpr uint32_t base(int field) { return uint32_t(127 + 23 - field * FieldBits) << 23; }

 public:
  static constexpr int kFields = 16 / FieldBits;

  // Byte 0 of `zeros` is the even fields' zero point, and byte 1 the odd fields'.
  EXQ_INLINE explicit FieldSteps(Words zeros) {
    asm("" : "+r"(exponent_));  // Otherwise the compiler folds it into each mask, at twice the instructions.
#pragma GCC unroll 4
    for (int field = 0; field < kFields; ++field)
      zeros_[field] = Floats((field % 2 ? zeros >> 8 : zeros & 0xff) << field * FieldBits | base(field));
  }

  // With all exponent bits set beforehand, one mask leaves base + code, and the zero points hold base + zero.
  EXQ_INLINE Floats operator()(Words half_word, int field) const {
    return Floats((half_word | exponent_) & (base(field) | ((1u << Bits) - 1) << field * FieldBits)) - zeros_[field];
  }

 private:
  uint32_t exponent_ = 0x7f800000;
  Floats zeros_[kFields];
};

// One strip of a tile, over one span of columns, which share their scales and zero points.
template <int Bits>
class Span {
  static constexpr int kFields = FieldSteps<Bits>::kFields;  // They belong to the even and the odd output in turn.
  static constexpr int kChunkBytes = kTile * kChunk * Bits / 8;

 public:
  static constexpr bool kMayHaveOffsets = false;

  EXQ_INLINE Span(const ExqCpuLayout& layout, const char* tile, int strip, int64_t index)
      : codes_(tile + index * layout.span * (kChunkBytes / kChunk) + strip * (kStrip / 4 * kQuadBytes)),
        row_(tile + layout.code_bytes + index * layout.scale_row_bytes),
        scales_(row_ + strip * kStrip * size_of(layout.scale_dtype)),
        chunks_(layout.span / kChunk),
        scale_dtype_(layout.scale_dtype),
        steps_(layout.has_zeros ? load_shorts(row_ + layout.scale_row_bytes - kTile + strip * kStrip)
                                : Words{} + (0x0101 << (Bits - 1))) {
    __builtin_prefetch(row_ + layout.tile_bytes + 64 * strip);  // the next tile's scale row
  }

  EXQ_INLINE Strip scales() const { return load_strip(scales_, scale_dtype_); }

  // Calls `use(first, offset, steps)` for each column first + offset of the span, where `steps` is code - zero,
  // exactly. `first` is a multiple of 8, and `offset` is a constant once this is inlined.
  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
#pragma GCC unroll 1
      for (int t = 0; t < 4; ++t) {
        const char* codes = codes_ + chunk * kChunkBytes + 16 * t;
        prefetch<Bits>(codes_ + chunk * kChunkBytes + kPrefetchBytes, t);
        Words words[Bits / 2];
        read_words<Bits>(codes, words);
#pragma GCC unroll 8
        for (int i = 0; i < Bits; ++i) {
          const Words half_word = i % 2 ? words[i / 2] >> 16 : words[i / 2];
#pragma GCC unroll 2
          for (int field = 0; field < kFields; field += 2)
            use(chunk * kChunk + 8 * t, i / 2 * kFields + field + i % 2,
                Strip{steps_(half_word, field), steps_(half_word, field + 1)});
        }
      }
    }
  }

 private:
  const char *codes_, *row_, *scales_;
  int chunks_, scale_dtype_;
  FieldSteps<Bits> steps_;
};

}  // namespace exq
