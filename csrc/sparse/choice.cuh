// What the indexer's kernels and sparse attention share.
#pragma once

#include "common/numeric.cuh"
#include "sparse/exq_sparse.h"

namespace exq::sparse {

// Counts a row's context, which includes its own token. Padding has none.
struct Groups {
  int tokens, finished;

  __device__ Groups(const ExqChoice& choice, const ExqToken& token)
      : tokens(max(0, token.slot + 1 - token.first)), finished(tokens / choice.group_tokens) {}
};

// Every block may find nothing to do. One must still wait, or the next kernel could run beside the previous one.
__device__ inline void wait_in_first_block() {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
}

}  // namespace exq::sparse
