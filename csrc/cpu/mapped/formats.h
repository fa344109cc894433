// Decodes a stored row of a table, 32 values at a time. A lookup's time goes to its system calls, so this is plain
// code.
#pragma once

#include "cpu/vector/values.h"
#include "mapped/exq_mapped.h"

namespace exq {

constexpr int kRowBlock = 32;

inline float from_e4m3(int code) {
  const uint16_t half = (code & 128) << 8 | (code & 127) << 7;  // In fp16's places, the bits are worth 1/256 as much.
  return (code & 127) == 127 ? NAN : 256 * read_one(&half, EXQ_F16, 0);
}

// Writes the `count` values of a row from `first` on, which lie in one block.
inline void decode_block(float* out, const uint8_t* row, int format, int first, int count) {
  static constexpr int8_t kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  static constexpr float kTwiceFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, -0.f, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int kBlockBytes[] = {34, 18, 20, 22, 24, 18, 17};  // from Q8_0 on
  const auto fill = [&](auto value) {
    for (int i = 0; i < count; ++i) out[i] = value(i);
  };
  if (format <= EXQ_ROW_F32) return convert(out, EXQ_F32, at(row, format, first), format, count);
  if (format == EXQ_ROW_FP8) return fill([&](int i) { return from_e4m3(row[first + i]); });

  // A block ends with its codes. Its first 16 values are their low nibbles, and any fifth bits come before them.
  const int bytes = kBlockBytes[format - EXQ_ROW_Q8_0];
  const uint8_t *block = row + first / kRowBlock * bytes, *codes = block + bytes - 16;
  const auto nibble = [&](int i) { return codes[i % 16] >> (i / 16 * 4) & 15; };
  const auto five_bits = [&](int i) { return nibble(i) | (codes[i / 8 - 4] >> i % 8 & 1) << 4; };
  const float scale = read_one(block, EXQ_F16, 0), lowest = read_one(block, EXQ_F16, 1);
  switch (format) {
    case EXQ_ROW_Q8_0:
      return fill([&](int i) { return scale * int8_t(block[2 + i]); });
    case EXQ_ROW_Q4_0:
      return fill([&](int i) { return scale * (nibble(i) - 8); });
    case EXQ_ROW_Q4_1:
      return fill([&](int i) { return scale * nibble(i) + lowest; });
    case EXQ_ROW_Q5_0:
      return fill([&](int i) { return scale * (five_bits(i) - 16); });
    case EXQ_ROW_Q5_1:
      return fill([&](int i) { return scale * five_bits(i) + lowest; });
    case EXQ_ROW_IQ4_NL:
      return fill([&](int i) { return scale * kIq4Levels[nibble(i)]; });
    default:  // MXFP4
      const float power = block[0] == 255 ? NAN : ldexpf(1, block[0] - 128);
      return fill([&](int i) { return power * kTwiceFp4[nibble(i)]; });
  }
}

}  // namespace exq
