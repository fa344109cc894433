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

template <int Lines>
EXQ_INLINE void prefetch_lines(const char* first) {
#pragma GCC unroll 4
  for (int line = 0; line < Lines; ++line) __builtin_prefetch(first + 64 * line);
}

// A strip's codes in one run. If it `ReadsAll` four quarters, the widest vectors load them in fewer instructions.
template <bool ReadsAll>
class Run {
  static constexpr bool kIsWhole = ReadsAll && kLanes == 16;

 public:
  EXQ_INLINE Run(const char* codes, int64_t ahead) : codes_(codes), upcoming_(codes + ahead) {
    asm("" : "+r"(upcoming_));  // Otherwise GCC keeps each line's offset in a register of its own.
    if constexpr (kIsWhole)
      load_quarters(codes, 2 * kQuadBytes, even_), load_quarters(codes + kQuadBytes, 2 * kQuadBytes, odd_);
  }

  // Reads the pieces of the even quads and of the odd ones, for eight columns.
  EXQ_INLINE void read(unsigned quarter, Words& even, Words& odd) const {
    if (kStripBytes >= 256 || quarter % 2 == 0)
      prefetch_lines<most(1, kStripBytes / 256)>(upcoming_ + kStripBytes / 4 * quarter);
    even = kIsWhole ? even_[quarter] : load_pieces(codes_ + 16 * quarter, 2 * kQuadBytes);
    odd = kIsWhole ? odd_[quarter] : load_pieces(codes_ + 16 * quarter + kQuadBytes, 2 * kQuadBytes);
  }

  // Reads eight columns of 4-bit codes, in the columns' order.
  EXQ_INLINE void read_words(unsigned quarter, Words* words) const {
    Words even, odd;
    read(quarter, even, odd);
    words[0] = alternate<0>(even, odd), words[1] = alternate<1>(even, odd);
  }

 private:
  const char *codes_, *upcoming_;
  Words even_[4], odd_[4];
};

// Calls `use(column, words)` for `count` runs of eight columns, from run `first` on. `column` counts from that one.
// `Together` runs are unrolled, and both `first` and `count` are multiples of it.
template <int Bits, int Together, class Use>
EXQ_INLINE void for_each_eight(const char* codes, int64_t ahead, unsigned first, unsigned count, Use use) {
#pragma GCC unroll 1
  for (size_t eight = 0; eight < count; eight += Together) {
    const size_t place = first + eight;
    const char* chunk = codes + place / 4 * (kTile * kChunk * Bits / 8);
    const Run<Together == 4> run(chunk, ahead);
    const Run<Together == 4 && Bits == 8> rest(chunk + kRunBytes, ahead);
#pragma GCC unroll 4
    for (unsigned i = 0; i < Together; ++i) {
      const unsigned quarter = Together == 4 ? i : place % 4 + i;
      Words words[Bits / 2];
      if constexpr (Bits == 4) {
        run.read_words(quarter, words);
      } else {
        Words even, odd, even_rest, odd_rest;
        run.read(quarter, even, odd), rest.read(quarter, even_rest, odd_rest);
        const Words a = alternate<0>(even, even_rest), b = alternate<0>(odd, odd_rest);
        const Words c = alternate<1>(even, even_rest), d = alternate<1>(odd, odd_rest);
        words[0] = alternate<0>(a, b), words[1] = alternate<0>(c, d);
        words[2] = alternate<1>(a, b), words[3] = alternate<1>(c, d);
      }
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
