// The C ABI for weights whose codes are not integers. The bit width and the scales' type tell the encodings apart.
#pragma once

#include "matmul/exq_matmul.h"

enum ExqByteScale { EXQ_E4M3 = 3, EXQ_E8M0 = 4, EXQ_INT8 = 5 };  // further values of `scale_dtype`

enum ExqFloatSize {
  EXQ_TRAILER_BYTES = 128,      // the end of a record, with its outputs' scales or its table
  EXQ_PAIR_TABLE_BYTES = 1024,  // shared memory for each warp of the narrow matmul, if the codes index a table
};

EXQ_API int exq_dequantize_floats(const ExqQueue*, const ExqDequantize*);
