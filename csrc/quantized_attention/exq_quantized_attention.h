// exq_decode, for a cache of 8 or 4 bits.
#pragma once

#include "attention/exq_attention.h"

EXQ_API int exq_decode_quantized(const ExqQueue*, const ExqAttention*);
