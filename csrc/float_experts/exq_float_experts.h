// The experts' matmul for weights whose codes are not integers.
#pragma once

#include "experts/exq_experts.h"

EXQ_API int exq_experts_narrow_floats(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_tiled_floats(const ExqQueue*, const ExqExpertMatmul*);
EXQ_API int exq_experts_hopper_floats(const ExqQueue*, const ExqExpertMatmul*);
