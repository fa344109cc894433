// Weights in pinned host memory, which the device reads at the same address.
#pragma once

#include "exq.h"

// A multiple of 16 aligned bytes.
struct ExqFetch {
  const void* from;
  void* to;
  int64_t bytes;
};

// Unlike other kernels, it ends before the next one starts. So that one may read the copy as a weight.
EXQ_API int exq_fetch(const ExqQueue*, const ExqFetch*);

EXQ_API int exq_pin(void** address, int64_t bytes);
EXQ_API int exq_unpin(void* address);
