// The narrow matmul for all that its plain variant refuses: adapters, inputs that end within a stage, integers with
// fp32 scales, and floats with fp32 scales in spans of 32. These take longest to build.
#pragma once

#include "matmul/exq_matmul.h"

EXQ_API int exq_matmul_general(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_general_floats(const ExqQueue*, const ExqMatmul*);
