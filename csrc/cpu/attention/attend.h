// Attention of query tiles on keys and values in pages. A decoded token is a tile too.
//
// With a quantized cache everything is computed on spread heads, so entries need only be dequantized: the queries and
// this step's keys and values are spread, and the result is spread back.
#pragma once

#include "cpu/attention/heads.h"
#include "cpu/attention/splits.h"

namespace exq::attention {

// Slots that follow one another.
struct Run {
  int slot, count;
};

// Returns the tile of a row alone, which sees the keys [first, end). The last of them is its own.
inline ExqQueryTile one_token(int row, const ExqToken& token, int first, int end) {
  ExqQueryTile tile = {};
  tile.row = row, tile.tokens = token.slot >= 0, tile.table = token.table;
  tile.first = first, tile.end = end, tile.slot = tile.past = end - 1;
  return tile;
}

// A job for `attend_in_splits`. A `Context` has these members:
//   ExqQueryTile tile(int unit)     Its slots number the keys. A tile without tokens is skipped.
//   Run run(int unit, int key)      Where a key and those after it are stored.
//   bool is_appended()              If not, a tile is one token, which this job rotates and stores.
template <class Context>
class PagedAttention {
 public:
  PagedAttention(const ExqAttention& args, const Context& context)
      : args_(args),
        context_(context),
        entry_{args.pages.bits, args.heads.head_size, args.heads.dtype},
        group_(args.heads.query_heads / args.heads.kv_heads) {}

  void run(Team& team, int units) const {
    const HeadShape shape = {entry_.size, entry_.size, args_.score_scale, args_.variant.soft_cap};
    // The scratch holds the new key and value of each head, and then a block that has been unpacked.
    const int heads_in_scratch = 2 * (kMostTaskHeads + (entry_.is_quantized() ? kBlockKeys : 0));
    attend_in_splits(team, *this, units, args_.heads.kv_heads, shape, heads_in_scratch * entry_.size);
  }

  Reach reach(int unit) const {
    const ExqQueryTile tile = context_.tile(unit);
    return tile.tokens ? Reach{tile.tokens * group_, first_key(tile, 0), end_key(tile, tile.tokens - 1)} : Reach{};
  }

  void add(const Task& task, RunningSoftmax& softmax) const {
    const ExqQueryTile tile = context_.tile(task.unit);
    if (!context_.is_appended()) take_new_token(task, tile, softmax);
    for (int i = 0; i < task.heads; ++i) start(softmax.following(i), tile, task.head + i);
    const auto add_block = [&](const KeyBlock& block, const KeyBlock& next) {
      RunningSoftmax own = softmax.following(block.head);
      if (!entry_.is_quantized()) return own.add(block, next);
      const KeyBlock floats = unpacked(block, next, task, tile);
      own.add(floats, floats);
    };
    for_each_block(task.first, task.end, [&](KeyBlock& block) { locate(block, task, tile); }, add_block, task.heads);
  }

  void write(const Task& task, int query, WeightedSum sum) const {
    const int size = entry_.size, dtype = entry_.dtype, head = task.head * group_ + query % group_;
    const int64_t row = context_.tile(task.unit).row + query / group_;
    if (entry_.is_quantized()) spread(sum.values, size);
    const void* const sinks = args_.variant.sinks;
    const float sink = sinks ? expf(read_one(sinks, dtype, head) - sum.top / kLog2e) : 0;
    const float inverse = sum.weight == 0 ? 0 : 1 / (sum.weight + sink);
    const char* const gates = args_.variant.gated ? at(head_of(args_, row, kQuery, head), dtype, size) : nullptr;
    char* const out = at(args_.out, dtype, (row * args_.heads.query_heads + head) * size);
    for (int i = 0; i < size; i += kLanes) {
      Floats values = load<Floats>(sum.values + i) * inverse;
      if (gates) values *= sigmoid(load_floats(at(gates, dtype, i), dtype));
      store_floats(at(out, dtype, i), dtype, values);
    }
  }

 private:
  // The tile's `token` attends to the keys from `first_key` up to `end_key`.
  int first_key(const ExqQueryTile& tile, int token) const {
    return args_.window ? most(tile.first, tile.slot + token + 1 - args_.window) : tile.first;
  }

  int end_key(const ExqQueryTile& tile, int token) const {
    return least(tile.end, most(tile.slot + token + 1, args_.variant.sees_images ? tile.image_end : 0));
  }

  // Prepares the queries. The last split also stores the keys and the values, and leaves them in its scratch.
  void take_new_token(const Task& task, const ExqQueryTile& tile, const RunningSoftmax& softmax) const {
    const Rotation rotation(args_, tile.row);
    const auto prepare = [&](float* to, Role role, int head) {
      prepare_head(to, head_of(args_, tile.row, role, head), args_, role, rotation);
    };
    const bool stores = task.end == tile.end && !args_.variant.shares_kv;
    for (int i = 0; i < task.heads; ++i) {
      const PagedHead paged = {args_.pages, tile.table, task.head + i, entry_.bytes()};
      for (int is_value = 0; stores && is_value < 2; ++is_value) {
        float* const head = task.scratch + (2 * i + is_value) * entry_.size;
        prepare(head, is_value ? kValue : kKey, paged.head);
        entry_.write(paged.key(args_.tokens[tile.row].slot) + is_value * paged.to_values(), head);
      }
      for (int query = 0; query < group_; ++query)
        prepare(softmax.following(i).query(query), kQuery, paged.head * group_ + query);
    }
  }

  void start(RunningSoftmax softmax, const ExqQueryTile& tile, int kv_head) const {
    for (int token = 0, query = 0; token < tile.tokens; ++token) {
      for (int head = kv_head * group_; head < (kv_head + 1) * group_; ++head, ++query) {
        float* const own = softmax.query(query);
        if (context_.is_appended())
          convert(own, EXQ_F32, head_of(args_, tile.row + token, kQuery, head), entry_.dtype, entry_.size);
        if (entry_.is_quantized()) spread(own, entry_.size);
        softmax.sees(query, first_key(tile, token), end_key(tile, token));
      }
    }
    softmax.start();
  }

  void locate(KeyBlock& block, const Task& task, const ExqQueryTile& tile) const {
    const PagedHead paged = {args_.pages, tile.table, task.head + block.head, entry_.bytes()};
    block.to_values = paged.to_values(), block.dtype = entry_.dtype;
    for (int i = 0; i < block.count;) {
      const Run run = context_.run(task.unit, block.first + i);
      const char* key = paged.key(run.slot);
      const int end = i + least(block.count - i, least(run.count, paged.adjacent(run.slot)));
      for (; i < end; ++i, key += paged.entry_bytes) block.keys[i] = key;
    }
  }

  // Returns a block of a quantized cache as spread floats. This step's tokens are read as they were before rounding.
  KeyBlock unpacked(const KeyBlock& block, const KeyBlock& next, const Task& task, const ExqQueryTile& tile) const {
    const Entry entry = entry_;
    const int size = entry.size;
    KeyBlock floats;
    floats.to_values = sizeof(float) * size, floats.first = block.first, floats.count = block.count;
    floats.dtype = EXQ_F32;
    for (int i = 0; i < block.count; ++i) {
      const int slot = block.first + i;
      const bool is_taken = slot >= tile.past && !context_.is_appended();
      float* const key = task.scratch + 2 * (is_taken ? block.head : kMostTaskHeads + i) * size;
      floats.keys[i] = reinterpret_cast<const char*>(key);
      for (int is_value = 0; is_value < 2 && !is_taken; ++is_value) {
        float* const head = key + is_value * size;
        if (slot < tile.past) {
          prefetch_bytes(next.keys[i] + is_value * block.to_values, entry.bytes());
          entry.dequantize(head, block.keys[i] + is_value * block.to_values);
        } else {
          const int row = tile.row + slot - tile.slot;
          const char* const own = head_of(args_, row, is_value ? kValue : kKey, task.head + block.head);
          convert(head, EXQ_F32, own, entry.dtype, size), spread(head, size);
        }
      }
    }
    floats.pad();
    return floats;
  }

  const ExqAttention& args_;
  const Context context_;
  const Entry entry_;
  const int group_;
};

}  // namespace exq::attention
