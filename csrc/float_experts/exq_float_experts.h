// The experts' matmul for weights whose codes are not integers.
#pragma once

#include "experts/exq_experts.h"

EXQ_API int exq_expert_matmul_floats(const ExqQueue*, const ExqExpertMatmul*);
