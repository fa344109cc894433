// The indexer: it stores each token's key, pools each group that the token finishes, and chooses each row's groups.
// ExqIndexPlaces describes the pages. A token writes only to its own page, so a sequence can be forked or cut anywhere.
#include "cpu/attention/heads.h"
#include "cpu/attention/softmax.h"
#include "cpu/runtime/launch.h"
#include "cpu/sparse/choice.h"

namespace exq::sparse {
namespace {

using namespace attention;

constexpr int kWidth = EXQ_INDEX_HEAD_SIZE;
constexpr int kTaskGroups = 512;  // the groups that a task scores
constexpr int kHeldRows = 64;     // the rows whose scores are held at once
constexpr int kGroupsAhead = 16;  // how far scoring prefetches

// What one layer's indexer keeps of one sequence.
struct Past {
  const ExqIndex& index;
  int table;

  char* pooled(int slot) const { return entry(slot, index.places.pooled, index.choice.group_tokens, key_bytes()); }
  char* key(int slot) const { return entry(slot, index.places.keys, 1, key_bytes()); }
  char* positions(int slot) const { return entry(slot, index.places.positions, 1, 3 * sizeof(int32_t)); }

  char* angles(int slot) const {
    const int bytes = 2 * index.attention.variant.pairs * size_of(index.attention.heads.dtype);
    return entry(slot, index.places.angles, index.choice.group_tokens, bytes);
  }

  int key_bytes() const { return index.attention.heads.head_size * size_of(index.attention.heads.dtype); }

  char* entry(int slot, int place, int tokens, int bytes) const {
    const ExqPages& pages = index.attention.pages;
    return page_of(pages, table, slot) + place + slot_in_page(pages, slot) / tokens * bytes;
  }
};

const char* projected(const ExqHeads& heads, int64_t row, int head) {
  return at(heads.qkv, heads.dtype, (row * (heads.query_heads + 1) + head) * heads.head_size);
}

void store_token(const ExqIndex& index, int64_t row) {
  const ExqAttention& args = index.attention;
  const ExqToken token = args.tokens[row];
  if (token.slot < 0) return;
  const Past past = {index, token.table};
  memcpy(past.key(token.slot), projected(args.heads, row, args.heads.query_heads), past.key_bytes());
  int32_t positions[] = {token.position, token.position, token.position};
  if (args.variant.spatial) memcpy(positions + 1, args.variant.spatial + 2 * row, 2 * sizeof(int32_t));
  memcpy(past.positions(token.slot), positions, sizeof positions);
  const int tokens = Groups(index.choice, token).tokens;
  if (tokens && (tokens - 1) % index.choice.group_tokens == 0) Rotation(args, row).save(past.angles(token.slot));
}

// Pools the group that a token finishes, if it does.
void pool_group(const ExqIndex& index, const ExqToken& token) {
  const ExqAttention& args = index.attention;
  const int tokens = Groups(index.choice, token).tokens, group = index.choice.group_tokens;
  if (!tokens || tokens % group) return;
  const Past past = {index, token.table};
  const int size = args.heads.head_size, dtype = args.heads.dtype, first = token.slot + 1 - group;
  alignas(64) float mean[kWidth], pooled[kWidth];
  for (int i = 0; i < size; i += kLanes) {
    Floats total = {};
    for (int slot = first; slot <= token.slot; ++slot) total += read(past.key(slot), dtype, i, size);
    write(mean, dtype, i, size, total / float(group));
  }
  prepare_head(pooled, mean, args, kKey, Rotation::saved(args, past.angles(first)));
  convert(past.pooled(token.slot), dtype, pooled, EXQ_F32, size);
}

void store_index(Team& team, const ExqIndex& index) {
  const ExqHeads& heads = index.attention.heads;
  team.share(heads.rows, heads.rows * heads.head_size, [&](int64_t row, int) { store_token(index, row); });
  team.share(heads.rows, heads.rows * heads.head_size,
             [&](int64_t row, int) { pool_group(index, index.attention.tokens[row]); });
}

// Scores one row's groups [first, end). No score is negative, so their bits have the same order as they do.
void score_groups(uint32_t* scores, const ExqIndex& index, int64_t row, int first, int end) {
  const ExqAttention& args = index.attention;
  const ExqToken token = args.tokens[row];
  const int size = args.heads.head_size, dtype = args.heads.dtype, heads = args.heads.query_heads;
  const Rotation rotation(args, row);
  alignas(64) float queries[EXQ_INDEX_HEADS][kWidth] = {};
  for (int head = 0; head < heads; ++head)
    prepare_head(queries[head], projected(args.heads, row, head), args, kQuery, rotation);

  const Past past = {index, token.table};
  const auto pooled = [&](int group) { return past.pooled(token.first + (group + 1) * index.choice.group_tokens - 1); };
  for (int group = first; group < end; ++group) {
    if (group + kGroupsAhead < end) prefetch_bytes(pooled(group + kGroupsAhead), past.key_bytes());
    const char* const key = pooled(group);
    float score = 0;
    for (int head = 0; head < heads; head += 4) {
      Floats sums[4] = {};
      for (int i = 0; i < size; i += kLanes) {
        const Floats values = read(key, dtype, i, size);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) sums[j] = fma(values, load<Floats>(queries[head + j] + i), sums[j]);
      }
      const Floats products = piece_sums(pair_sums(pair_sums(sums[0], sums[1]), pair_sums(sums[2], sums[3])));
      const Floats positive = select(products > 0, products, Floats{});
      score += (positive[0] + positive[1]) + (positive[2] + positive[3]);
    }
    store(scores + group, score);
  }
}

// Lists the `wanted` best groups in ascending order. Of equal ones, the earlier wins.
void take_best(int32_t* chosen, const uint32_t* scores, int count, int wanted) {
  uint32_t threshold = 0, known = 0;  // The worst score that is taken is found a byte at a time.
  for (int shift = 24; shift >= 0; shift -= 8) {
    int counts[256] = {}, byte = 255;
    for (int i = 0; i < count; ++i)
      if ((scores[i] & known) == threshold) ++counts[scores[i] >> shift & 255];
    while (counts[byte] < wanted) wanted -= counts[byte--];
    threshold |= uint32_t(byte) << shift, known |= 255u << shift;
  }
  for (int i = 0; i < count; ++i)
    if (scores[i] > threshold || (scores[i] == threshold && wanted-- > 0)) *chosen++ = i;
}

void choose_groups(Team& team, const ExqIndex& index) {
  const ExqAttention& args = index.attention;
  const ExqChoice& choice = index.choice;
  if (!choice.appended) store_index(team, index);
  const auto scored = [&](int64_t row) {
    const Groups groups(choice, args.tokens[row]);
    return groups.chooses ? groups.finished : 0;
  };
  int64_t longest = 0;
  for (int64_t row = 0; row < args.heads.rows; ++row) longest = most<int64_t>(longest, scored(row));
  if (!longest) return;

  const Scratch<uint32_t> scores(least<int64_t>(args.heads.rows, kHeldRows) * longest);
  const int64_t parts = ceil_div(longest, kTaskGroups);
  for (int64_t first_row = 0; first_row < args.heads.rows; first_row += kHeldRows) {
    const int64_t rows = least<int64_t>(args.heads.rows - first_row, kHeldRows);
    team.share(rows * parts, rows * longest * args.heads.head_size, [&](int64_t task, int) {
      const int held = task / parts, first = task % parts * kTaskGroups;
      const int end = least(first + kTaskGroups, scored(first_row + held));
      if (first < end) score_groups(scores + held * longest, index, first_row + held, first, end);
    });
    team.share(rows, rows * longest * kLanes, [&](int64_t held, int) {
      if (const int64_t row = first_row + held; scored(row))
        take_best(choice.groups + row * choice.count, scores + held * longest, scored(row), choice.count);
    });
  }
}

void transfer_pages(Team& team, const ExqPageTransfer& args) {
  const int64_t pages = int64_t(args.rows) * args.page_count;
  team.share(pages, pages * args.bytes / 2, [&](int64_t task, int) {
    const int table = args.sequences[task / args.page_count].table;
    char* const page = page_of(args.pages, table, task % args.page_count << args.pages.page_shift);
    char* const outside = static_cast<char*>(args.outside) + task * args.bytes;
    if (reinterpret_cast<int64_t>(page) == args.pages.offset) {  // A missing page has the address 0.
      if (args.direction != EXQ_TO_PAGES) memset(outside, 0, args.bytes);
    } else if (args.direction == EXQ_TO_PAGES) memcpy(page, outside, args.bytes);
    else memcpy(outside, page, args.bytes);
  });
}

}  // namespace
}  // namespace exq::sparse

using namespace exq;
using namespace exq::sparse;

int exq_store_index(const ExqQueue* queue, const ExqIndex* args) { return launch<store_index>(*queue, *args); }
int exq_choose_groups(const ExqQueue* queue, const ExqIndex* args) { return launch<choose_groups>(*queue, *args); }

int exq_transfer_pages(const ExqQueue* queue, const ExqPageTransfer* args) {
  return launch<transfer_pages>(*queue, *args);
}
