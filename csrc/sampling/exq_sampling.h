// The sampler's part of the C ABI.
#pragma once

#include "exq.h"

enum ExqSamplingSize {
  EXQ_MAX_TOP_K = 1024,
};

// Top-k, then top-p, then min-p, then the token with the largest probability / noise.
struct ExqSample {
  const float* scores;   // [rows, vocabulary]
  const float* noise;    // of the same shape, contiguous
  uint64_t* candidates;  // scratch, likewise; only for top-k
  int64_t* tokens;
  int32_t* failed;  // set if a row has a NaN, +inf or no finite score
  int64_t scores_stride;
  int32_t rows, vocabulary;
  int32_t top_k;       // 0 for none
  float dropped_mass;  // 1 - top_p
  float min_p;
};

EXQ_API int exq_argmax(const ExqQueue*, const ExqSample*);  // reads scores, writes tokens
EXQ_API int exq_sample(const ExqQueue*, const ExqSample*);
