// One value of a stored row. A row has too few values for anything but plain code to pay.
#pragma once

#include "common/numeric.cuh"
#include "mapped/exq_mapped.h"

namespace exq {

template <class T>
__device__ float value_at(const uint8_t* bytes, int index = 0) {
  return to_float(reinterpret_cast<const T*>(bytes)[index]);
}

// A block's first 16 values are the low nibbles of its 16 bytes, and the others are the high ones.
__device__ inline int nibble(const uint8_t* codes, int at) { return codes[at % 16] >> (at / 16 * 4) & 15; }

// Four bytes of fifth bits come before the nibbles.
__device__ inline int five_bits(const uint8_t* codes, int at) {
  return nibble(codes + 4, at) | (codes[at / 8] >> at % 8 & 1) << 4;
}

__device__ inline float row_value(const uint8_t* row, int format, int column) {
  const int at = column % 32;
  auto block = [&](int bytes) { return row + column / 32 * bytes; };
  auto scale = [&](int bytes) { return value_at<F16>(block(bytes)); };
  const float nan = __uint_as_float(0x7fffffff);
  switch (format) {
    case EXQ_ROW_F16:
      return value_at<F16>(row, column);
    case EXQ_ROW_BF16:
      return value_at<BF16>(row, column);
    case EXQ_ROW_F32:
      return value_at<float>(row, column);
    case EXQ_ROW_FP8: {  // In fp16's places, E4M3's bits are worth 1/256 as much.
      const int code = row[column];
      return (code & 127) == 127 ? nan : 256 * F16::widen((code & 128) << 8 | (code & 127) << 7).x;
    }
    case EXQ_ROW_Q8_0:
      return scale(34) * int8_t(block(34)[2 + at]);
    case EXQ_ROW_Q4_0:
      return scale(18) * (nibble(block(18) + 2, at) - 8);
    case EXQ_ROW_Q4_1:
      return scale(20) * nibble(block(20) + 4, at) + value_at<F16>(block(20), 1);
    case EXQ_ROW_Q5_0:
      return scale(22) * (five_bits(block(22) + 2, at) - 16);
    case EXQ_ROW_Q5_1:
      return scale(24) * five_bits(block(24) + 4, at) + value_at<F16>(block(24), 1);
    case EXQ_ROW_IQ4_NL: {  // The constants are the 16 levels, as signed bytes.
      const int code = nibble(block(18) + 2, at);
      return scale(18) * int8_t((code < 8 ? 0xf6eaddcfbfad9881 : 0x7159453526190d01) >> code % 8 * 8);
    }
    default: {  // MXFP4. The constant is twice the eight magnitudes, as nibbles.
      const int code = nibble(block(17) + 1, at), exponent = block(17)[0];
      const float magnitude = ldexpf(0xc8643210u >> code % 8 * 4 & 15, exponent - 128);
      return exponent == 255 ? nan : code < 8 ? magnitude : -magnitude;
    }
  }
}

}  // namespace exq
