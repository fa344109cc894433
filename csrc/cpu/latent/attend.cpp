// Attends on the entries in the pages, with folded queries. Every head scores the same entries, and sums their latents.
//
// Contexts are split and merged here, whatever the tiles ask for, so each mean is left whole in its token's own row.
#include "cpu/attention/splits.h"
#include "cpu/latent/entries.h"

namespace exq::latent {
namespace {

using namespace attention;

// A job for `attend_in_splits`. A unit is some of a tile's tokens times heads.
class LatentAttention {
 public:
  explicit LatentAttention(const ExqLatentAttention& args)
      : args_(args), heads_(args.heads), tile_units_(ceil_div(args.means.tile_tokens * heads_.count, kUnitQueries)) {}

  void run(Team& team) const {
    const HeadShape shape = {width_of(heads_), heads_.latent, args_.score_scale, 0};
    attend_in_splits(team, *this, *args_.means.tile_count * tile_units_, 1, shape, kBlockKeys * shape.key_size);
  }

  Reach reach(int unit) const {
    const ExqQueryTile& tile = tile_of(unit);
    const int queries = least(kUnitQueries, tile.tokens * heads_.count - first_query(unit));
    return tile.split || queries <= 0 ? Reach{} : Reach{queries, tile.first, end_key(unit, queries - 1)};
  }

  void add(const Task& task, RunningSoftmax& softmax) const {
    const ExqQueryTile& tile = tile_of(task.unit);
    const int dtype = heads_.dtype, width = width_of(heads_);
    for (int query = 0, count = reach(task.unit).queries; query < count; ++query) {
      convert(softmax.query(query), EXQ_F32, at(args_.folded, dtype, index_of(task.unit, query) * width), dtype, width);
      softmax.sees(query, tile.first, end_key(task.unit, query));
    }
    softmax.start();
    const PagedHead halves = halves_of(heads_, args_.pages, tile.table);
    const auto locate = [&](KeyBlock& block) {
      block.to_values = 0, block.dtype = dtype;
      for (int i = 0; i < block.count; ++i) block.keys[i] = halves.key(block.first + i);
    };
    for_each_block(task.first, task.end, locate, [&](const KeyBlock& block, const KeyBlock& next) {
      KeyBlock joined = block;  // The softmax needs an entry's halves side by side.
      for (int i = 0, bytes = halves.entry_bytes; i < block.count; ++i) {
        char* const entry = at(task.scratch, dtype, i * width);
        for (int half = 0; half < 2; ++half) {
          prefetch_bytes(next.keys[i] + half * halves.to_values(), bytes);
          memcpy(entry + half * bytes, block.keys[i] + half * halves.to_values(), bytes);
        }
        joined.keys[i] = entry;
      }
      joined.pad();
      softmax.add(joined, joined);
    });
  }

  void write(const Task& task, int query, WeightedSum sum) const {
    char* const mean = at(args_.means.means, heads_.dtype, index_of(task.unit, query) * heads_.latent);
    const float inverse = sum.weight == 0 ? 0 : 1 / sum.weight;
    for (int i = 0; i < heads_.latent; i += kLanes)
      store_floats(at(mean, heads_.dtype, i), heads_.dtype, load<Floats>(sum.values + i) * inverse);
  }

 private:
  static constexpr int kUnitQueries = 64;

  const ExqQueryTile& tile_of(int unit) const { return args_.means.tiles[unit / tile_units_]; }
  int first_query(int unit) const { return unit % tile_units_ * kUnitQueries; }

  // Returns a query's place among the step's rows times heads.
  int64_t index_of(int unit, int query) const {
    return int64_t(tile_of(unit).row) * heads_.count + first_query(unit) + query;
  }

  int end_key(int unit, int query) const {
    return least(tile_of(unit).end, tile_of(unit).slot + (first_query(unit) + query) / heads_.count + 1);
  }

  const ExqLatentAttention& args_;
  const ExqLatentHeads& heads_;
  const int tile_units_;
};

void attend(Team& team, const ExqLatentAttention& args) { LatentAttention(args).run(team); }

}  // namespace
}  // namespace exq::latent

using namespace exq;

int exq_latent_attend(const ExqQueue* queue, const ExqLatentAttention* args) {
  return launch<latent::attend>(*queue, *args);
}
