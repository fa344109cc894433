// Where a token's entry is in the pages. On the CPU, folded queries and means are not interleaved.
#pragma once

#include "cpu/attention/pages.h"
#include "latent/exq_latent.h"

namespace exq::latent {

constexpr int kMostWidth = EXQ_MAX_LATENT + EXQ_MAX_ROTARY;

inline int width_of(const ExqLatentHeads& heads) { return heads.latent + heads.rotary; }

// Returns a sequence's entries as a kv head, whose keys are their first halves and whose values are the second.
inline attention::PagedHead halves_of(const ExqLatentHeads& heads, const ExqPages& pages, int table) {
  return {pages, table, 0, width_of(heads) / 2 * size_of(heads.dtype)};
}

// Returns the first of a head's outputs in the expansion. Its plain key comes first, and then its value.
inline int first_output(const ExqLatentHeads& heads, int head) { return head * (heads.plain + heads.value); }

}  // namespace exq::latent
