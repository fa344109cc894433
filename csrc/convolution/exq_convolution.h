// The gated short convolution's part of the C ABI. A layer's state is each channel's last inputs, oldest first.
#pragma once

#include "exq.h"

enum ExqConvolutionSize { EXQ_MAX_SHORT_TAPS = 4 };

// out = output gates * convolution(input gates * values), for each channel over its sequence's tokens.
struct ExqShortConvolution {
  const void* projected;  // [rows, 3 * channels]: the input gates, the output gates, and then the values
  const void* taps;       // [channels, count], oldest first
  const ExqStateToken* tokens;
  void* out;       // [rows, channels]
  int64_t offset;  // this layer's offset in a state, in bytes
  int32_t rows, channels, count, dtype;
};

EXQ_API int exq_short_convolution(const ExqQueue*, const ExqShortConvolution*);
