// The quantizer's part of the C ABI. hf_exq/quantize/compensation.py explains the method.
#pragma once

#include "exq.h"

enum ExqSolverSize { EXQ_SOLVER_BLOCK = 64 };

// Chooses the codes of up to EXQ_SOLVER_BLOCK inputs of each band in turn. All floats are fp32.
struct ExqChooseCodes {
  float* errors;         // [bands, band, outputs]. The block's weights are replaced by their errors
  uint8_t* codes;        // laid out like `errors`
  const float* earlier;  // [bands, count, outputs]: the earlier blocks' errors, times their entries of `upper`
  const float* upper;    // [bands, band, band]
  const float* scales;   // [groups, outputs], like the next
  const float* zeros;
  const int32_t* groups;  // [bands, band]
  int64_t upper_strides[3];
  int32_t bands, band, outputs, first, count, top_code;
};

EXQ_API int exq_choose_codes(const ExqQueue*, const ExqChooseCodes*);
