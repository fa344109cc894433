// Attention's kernels for heads of any size up to EXQ_MAX_HEAD_SIZE, and with any ExqVariant.
#pragma once

#include "attention/exq_attention.h"

EXQ_API int exq_general_decode(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_general_append(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_general_attend_tiles(const ExqQueue*, const ExqAttention*);
