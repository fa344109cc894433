// What the indexer and sparse attention share.
#pragma once

#include "cpu/vector/values.h"
#include "sparse/exq_sparse.h"

namespace exq::sparse {

// Counts a row's context, which includes its own token. Padding has none.
struct Groups {
  int tokens, finished;
  bool chooses;

  Groups(const ExqChoice& choice, const ExqToken& token)
      : tokens(most(0, token.slot + 1 - token.first)),
        finished(tokens / choice.group_tokens),
        chooses(finished > choice.count) {}
};

}  // namespace exq::sparse
