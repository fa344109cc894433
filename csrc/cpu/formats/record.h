// Reading the weight layout of hf_exq/ops/layout.py, a strip of outputs at a time.
//
// In a chunk of 32 columns, the 16 bytes at 64q + 16t hold outputs 4q..4q+3 at columns 8t..8t+7. At 8 bits they hold
// the first two of those outputs, and the other two lie 512 bytes on. A word has two adjacent outputs. A few shuffles
// give each lane its own two, so that an activation is a scalar and no sum crosses lanes.
#pragma once

#include "cpu/formats/format.h"

namespace exq {

constexpr int kChunk = 32;
constexpr int kTrailerBytes = 128;
constexpr int kQuadBytes = 64;
constexpr int kStripBytes = kStrip / 4 * kQuadBytes;  // of a strip in a run
constexpr int kRunBytes = 512;
constexpr int kPrefetchBytes = 4096;  // the processor's own prefetching stops at the end of a page

template <int Lines>
EXQ_INLINE void prefetch_lines(const char* first) {
#pragma GCC unroll 4
  for (int line = 0; line < Lines; ++line) __builtin_prefetch(first + 64 * line);
}

// Prefetches a quarter of the strip's codes in a chunk.
template <int Bits>
EXQ_INLINE void prefetch(const char* codes, int quarter) {
#pragma GCC unroll 2
  for (int run = 0; run < Bits / 4; ++run)
#pragma GCC unroll 2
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

// Calls `use(column, words)` for `count` runs of eight columns, from run `first` on. `column` counts from that one.
// `Together` runs are unrolled, and both `first` and `count` are multiples of it.
template <int Bits, int Together, class Use>
EXQ_INLINE void for_each_eight(const char* codes, unsigned first, unsigned count, Use use) {
#pragma GCC unroll 1
  for (unsigned eight = 0; eight < count; eight += Together) {
    const unsigned place = first + eight;
    const char* chunk = codes + size_t(place / 4) * (kTile * kChunk * Bits / 8);
#pragma GCC unroll 4
    for (unsigned i = 0; i < Together; ++i) {
      const unsigned quarter = Together == 4 ? i : place % 4 + i;
      prefetch<Bits>(chunk + kPrefetchBytes, quarter);
      Words words[Bits / 2];
      read_words<Bits>(chunk + 16 * quarter, words);
      use(8 * (eight + i), words);
    }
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

// A table of levels that are multiples of 1 / Steps, as integers.
template <int Steps>
EXQ_INLINE ShortTable in_steps(const void* levels) {
  int16_t steps[16];
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += kLanes)
    store_shorts(steps + i, Words(to_nearest(load_floats(at(levels, EXQ_F32, i), EXQ_F32) * float(Steps))) & 0xffff);
  return ShortTable(steps);
}

// Does the work of `for_each_pair` for eight columns of 4-bit codes that index a table.
template <class Use>
EXQ_INLINE void look_up_pairs(const ShortTable& table, const Words* words, int first, Use use) {
#pragma GCC unroll 4
  for (int pair = 0; pair < 4; ++pair) {
    const Words codes = words[pair / 2] >> pair % 2 * 8;
    use(first, 2 * pair, PairStrip{table[codes], table[codes >> 4]});
  }
}

}  // namespace exq
