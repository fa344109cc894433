// Attention for each row on its chosen groups and its unfinished one.
#include "cpu/attention/attend.h"

#include "cpu/sparse/choice.h"

namespace exq::sparse {
namespace {

using namespace attention;

// Numbers the chosen tokens one after another, from 0.
struct ChosenContext {
  const ExqToken* tokens;
  const ExqChoice& choice;

  ExqQueryTile tile(int row) const {
    const Groups groups(choice, tokens[row]);
    const int skipped = most(0, groups.finished - choice.count) * choice.group_tokens;
    return one_token(row, tokens[row], 0, groups.tokens - skipped);
  }

  Run run(int row, int key) const {
    const Groups groups(choice, tokens[row]);
    if (!groups.chooses) return {tokens[row].first + key, kBlockKeys};
    const int size = choice.group_tokens, place = key / size;
    const int group = place < choice.count ? choice.groups[int64_t(row) * choice.count + place] : groups.finished;
    return {tokens[row].first + group * size + key % size, size - key % size};
  }

  bool is_appended() const { return choice.appended; }
};

void attend_groups(Team& team, const ExqSparseAttention& args) {
  const ExqAttention& attention = args.attention;
  PagedAttention(attention, ChosenContext{attention.tokens, args.choice}).run(team, attention.heads.rows);
}

}  // namespace
}  // namespace exq::sparse

int exq_attend_groups(const ExqQueue* queue, const ExqSparseAttention* args) {
  return exq::launch<exq::sparse::attend_groups>(*queue, *args);
}
