// The kernels of attention/exq_attention.h.
#include "cpu/attention/attend.h"

namespace exq::attention {
namespace {

// Each query attends to all of its sequence, or of its window.
struct WholeContext {
  const ExqAttention& args;
  bool has_tiles;

  ExqQueryTile tile(int unit) const {
    if (has_tiles) return args.tiles[unit].split ? ExqQueryTile{} : args.tiles[unit];  // The host's splits are ignored.
    const ExqToken& token = args.tokens[unit];
    return one_token(unit, token, token.first, token.slot + 1);
  }

  Run run(int, int key) const { return {key, kBlockKeys}; }
  bool is_appended() const { return has_tiles; }
};

template <bool HasTiles>
void attend(Team& team, const ExqAttention& args) {
  PagedAttention(args, WholeContext{args, HasTiles}).run(team, HasTiles ? *args.tile_count : args.heads.rows);
}

void append(Team& team, const ExqAttention& args) {
  const ExqHeads& heads = args.heads;
  const Entry entry = {args.pages.bits, heads.head_size, heads.dtype};
  const int kv_heads = args.variant.shares_kv ? 0 : heads.kv_heads;
  team.share(heads.rows, 4 * heads.rows * (heads.query_heads + 2 * kv_heads) * entry.size, [&](int64_t row, int) {
    const ExqToken token = args.tokens[row];
    if (token.slot < 0) return;
    const Rotation rotation(args, row);
    alignas(64) float values[EXQ_MAX_HEAD_SIZE];
    for (const Role role : {kQuery, kKey, kValue}) {
      for (int head = 0; head < (role == kQuery ? heads.query_heads : kv_heads); ++head) {
        char* const own = head_of(args, row, role, head);
        prepare_head(values, own, args, role, rotation);
        convert(own, entry.dtype, values, EXQ_F32, entry.size);
        const PagedHead paged = {args.pages, token.table, head, entry.bytes()};
        if (role != kQuery) entry.write(paged.key(token.slot) + (role == kValue) * paged.to_values(), values);
      }
    }
  });
}

void transfer(Team& team, const ExqTransfer& args) {
  const Entry entry = {args.pages.bits, args.head_size, args.dtype};
  const bool unpacks = args.direction == EXQ_UNPACKED_FROM_PAGES && entry.is_quantized();
  const int bytes = unpacks ? entry.size * size_of(entry.dtype) : entry.bytes();
  const int64_t tasks = int64_t(args.rows) * args.kv_heads;
  team.share(tasks, tasks * args.columns * entry.size, [&](int64_t task, int) {
    const int row = task / args.kv_heads, head = task % args.kv_heads;
    const ExqToken sequence = args.sequences[row];
    const PagedHead paged = {args.pages, sequence.table, head, entry.bytes()};
    alignas(64) float values[EXQ_MAX_HEAD_SIZE];
    for (int i = 0; i < 2 * args.columns; ++i) {
      const int column = i / 2, is_value = i % 2, slot = args.slot + column;
      const int64_t offset = row * args.row_bytes + head * args.head_bytes + column * args.column_bytes;
      char* const outside = static_cast<char*>(is_value ? args.values : args.keys) + offset;
      if (slot < sequence.first) {
        if (args.direction != EXQ_TO_PAGES) memset(outside, 0, bytes);
        continue;
      }
      char* const inside = paged.key(slot) + is_value * paged.to_values();
      if (args.direction == EXQ_TO_PAGES) memcpy(inside, outside, bytes);
      else if (!unpacks) memcpy(outside, inside, bytes);
      else {
        entry.dequantize(values, inside), spread(values, entry.size);
        convert(outside, entry.dtype, values, EXQ_F32, entry.size);
      }
    }
  });
}

}  // namespace
}  // namespace exq::attention

using namespace exq;
using namespace exq::attention;

// CUDA's build generates these three, so no header declares them.
EXQ_API int exq_decode(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_attend_tiles(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_append(const ExqQueue*, const ExqAttention*);

int exq_decode(const ExqQueue* queue, const ExqAttention* args) { return launch<attend<false>>(*queue, *args); }
int exq_attend_tiles(const ExqQueue* queue, const ExqAttention* args) { return launch<attend<true>>(*queue, *args); }
int exq_append(const ExqQueue* queue, const ExqAttention* args) { return launch<append>(*queue, *args); }
int exq_transfer(const ExqQueue* queue, const ExqTransfer* args) { return launch<transfer>(*queue, *args); }
