// The matmuls for weights whose codes are not integers. The width and the scales' type tell the encodings apart.
#pragma once

#include "matmul/exq_matmul.h"

enum ExqByteScale { EXQ_E4M3 = 3, EXQ_E8M0 = 4 };  // further values of `scale_dtype`

enum ExqFloatSize {
  EXQ_TRAILER_BYTES = 128,      // what a record ends in: its outputs' scales, or its table
  EXQ_PAIR_TABLE_BYTES = 1024,  // of shared memory, for each warp of the narrow matmul on a table's indices
};

EXQ_API int exq_matmul_narrow_floats(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_tiled_floats(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_hopper_floats(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_dequantize_floats(const ExqQueue*, const ExqDequantize*);
