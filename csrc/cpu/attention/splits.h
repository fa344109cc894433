// Shares attention among threads. A long context is split, and the last split to finish merges all, in their order.
#pragma once

#include "cpu/attention/softmax.h"
#include "cpu/runtime/launch.h"

namespace exq::attention {

// Some queries that attend together, and the keys [first, end) that any of them sees.
struct Reach {
  int queries = 0, first = 0, end = 0;

  int keys() const { return most(0, end - first); }
  int64_t products() const { return int64_t(queries) * keys(); }
};

// One split of a unit's keys, for one head.
struct Task {
  int unit, head, first, end;
  float* scratch;  // the job's own
};

constexpr int kFewestSplitKeys = 256;
constexpr int kWantedTasks = 48;  // They balance over 2 to 16 threads.

// A split leaves each query's values, and then its top and its weight.
constexpr int partial_floats(int size) { return size + kLanes; }

// Merges one query's sums into those of its first split.
inline WeightedSum merge(float* first, int splits, int64_t stride, int size) {
  WeightedSum all = {first, kNoScore, 0};
  for (int split = 0; split < splits; ++split) all.top = most(all.top, first[split * stride + size]);
  for (int split = 0; split < splits; ++split) {
    const float* const own = first + split * stride;
    const float factor = exp(splat((own[size] - all.top) / kLog2e))[0];
    all.weight += factor * own[size + 1];
    for (int i = 0; i < size; i += kLanes)
      store(first + i, fma(load<Floats>(own + i), factor, split ? load<Floats>(first + i) : Floats{}));
  }
  return all;
}

// Attends for each of `heads` in each of `units`. A job has these members:
//   Reach reach(int unit)                                  A unit without queries is skipped.
//   void add(const Task&, RunningSoftmax&)                 Sets the queries, starts, and adds the task's keys.
//   void write(const Task&, int query, WeightedSum)        Takes a query's sum over all its keys, and may change it.
// `job_floats` is the size of a task's scratch, a multiple of 16.
template <class Job>
void attend_in_splits(Team& team, const Job& job, int units, int heads, const HeadShape& shape, int64_t job_floats) {
  struct Split {
    Reach reach;
    int unit, number, count;
    int first_partial;  // in queries
  };
  int64_t products = 0;
  int most_queries = 0;
  for (int unit = 0; unit < units; ++unit) {
    const Reach reach = job.reach(unit);
    products += reach.products(), most_queries = most(most_queries, reach.queries);
  }

  // A unit gets its share of the wanted tasks, so a step that has many units splits none.
  const Scratch<Split> splits(units + kWantedTasks);
  int count = 0, partial_count = 0;
  for (int unit = 0; unit < units; ++unit) {
    const Reach reach = job.reach(unit);
    if (!reach.queries) continue;
    const int share = ceil_div(kWantedTasks * reach.products(), most<int64_t>(1, products * heads));
    const int own = most(1, least(share, reach.keys() / kFewestSplitKeys));
    for (int number = 0; number < own; ++number) splits[count++] = {reach, unit, number, own, partial_count};
    if (own > 1) partial_count += own * reach.queries;
  }

  const int size = shape.value_size, each = partial_floats(size);
  const int64_t thread_floats = ceil_div(job_floats + RunningSoftmax::scratch_floats(shape, most_queries), 32) * 32;
  const Scratch<float> scratch(team.size() * thread_floats + int64_t(heads) * partial_count * each);
  const Scratch<int> arrivals(partial_count ? heads * count : 0);
  if (partial_count) memset(arrivals, 0, sizeof(int) * heads * count);

  team.share(int64_t(heads) * count, heads * products * (shape.key_size + size), [&](int64_t number, int thread) {
    const Split& split = splits[number % count];
    const Reach& reach = split.reach;
    const auto edge = [&](int64_t i) {
      const int even = reach.first + i * reach.keys() / split.count;
      return i == split.count ? reach.end : most(reach.first, even / kBlockKeys * kBlockKeys);
    };
    const Task task = {split.unit, int(number / count), edge(split.number), edge(split.number + 1),
                       scratch + thread * thread_floats};
    RunningSoftmax softmax(task.scratch + job_floats, shape, reach.queries);
    job.add(task, softmax);
    softmax.finish();
    if (split.count == 1) {
      for (int query = 0; query < reach.queries; ++query) job.write(task, query, softmax.result(query));
      return;
    }

    const int64_t first = int64_t(task.head) * partial_count + split.first_partial, stride = reach.queries * each;
    float* const partials = scratch + team.size() * thread_floats + first * each;
    for (int query = 0; query < reach.queries; ++query) {
      const WeightedSum sum = softmax.result(query);
      float* const own = partials + split.number * stride + query * each;
      memcpy(own, sum.values, sizeof(float) * size), own[size] = sum.top, own[size + 1] = sum.weight;
    }
    if (__atomic_add_fetch(&arrivals[number - split.number], 1, __ATOMIC_ACQ_REL) < split.count) return;
    for (int query = 0; query < reach.queries; ++query)
      job.write(task, query, merge(partials + query * each, split.count, stride, size));
  });
}

// Calls `add(block, next)` for the keys [first, end). `locate(block)` fills in a block whose `first` and `count` are
// set.
template <class Locate, class Add>
void for_each_block(int first, int end, Locate locate, Add add) {
  KeyBlock blocks[2];
  const KeyBlock* previous = nullptr;
  for (int turn = 0; previous || first < end; turn ^= 1) {
    KeyBlock* const block = first < end ? &blocks[turn] : nullptr;
    if (block) {
      block->first = first, block->count = least(end - first, kBlockKeys - first % kBlockKeys);
      locate(*block), block->pad(), first += block->count;
    }
    if (previous) add(*previous, block ? *block : *previous);
    previous = block;
  }
}

}  // namespace exq::attention
