// The C ABI of the cache that keeps pinned experts in the device's own memory.
//
// Each layer has a directory, with an entry for each slot that it could have: as many as it has experts. A slot holds
// one expert's parts, which are its records in each of the layer's stacks, one after another.
#pragma once

#include "experts/exq_experts.h"

enum ExqCacheSize {
  EXQ_CACHED_PARTS = 3,
};

// The host writes `slots` and `sources`, and only between kernels.
struct ExqCacheDirectory {
  const int64_t* slots;    // each slot's address, or 0 while it has no memory
  const int64_t* sources;  // the stacks whose experts the slots hold. A launch with any others bypasses the cache
  int32_t* ages;           // how many brief steps ago each slot's expert was chosen; negative for an empty slot
  int32_t* experts;        // each slot's expert
  int64_t* totals;         // hits, misses, and the bytes that were read from the host
  uint32_t* arrivals;      // zero between launches
};

struct ExqCachedPart {
  const void* records;  // [experts, bytes], in pinned host memory
  void* copy;           // optional: a whole stack on the device, of which the chosen experts are filled in
  int32_t bytes;        // a multiple of 16, and 0 for an unused part
};

// Looks up the chosen experts, and brings missing ones into the slots that have gone unused for longest. A slot that
// these choices use is never replaced. With any `copy`, the kernel ends before the next one starts.
struct ExqCacheVisit {
  ExqChoices choices;  // `sorted` and `batches` are not read
  ExqCacheDirectory directory;
  ExqCachedPart parts[EXQ_CACHED_PARTS];
  int64_t* places;    // without a `copy`: receives each expert's slot, or 0 if the matmul must read it from the host
  int32_t evictions;  // the most experts that may be replaced. Empty slots are always filled
  int32_t is_brief;   // the choices count as a use, and every other expert grows older
  int32_t counts;     // whether hits and misses are added to the totals. Bytes always are
};

EXQ_API int exq_visit_cache(const ExqQueue*, const ExqCacheVisit*);
