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

// One split of a unit's keys, for the `heads` from `head` on.
struct Task {
  int unit, head, heads, first, end;
  float* scratch;  // the job's own
};

constexpr int kFewestSplitKeys = 256;
constexpr int kWantedTasks = 48;  // They balance over 2 to 16 threads.

constexpr int kMostTaskHeads = 8, kMostTaskQueries = 64;

// Returns how many heads a task takes. Adjacent heads are adjacent in a page, and longer runs of memory load faster.
// Heads never mix, so this may depend on the threads.
inline int heads_in_task(int heads, int queries, int splits, int threads) {
  for (int own = least(heads, kMostTaskHeads); own > 1; --own) {
    const bool leaves_enough = threads == 1 || heads / own * splits >= 4 * threads;
    if (heads % own == 0 && own * queries <= kMostTaskQueries && leaves_enough) return own;
  }
  return 1;
}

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
//   Reach reach(int unit)                            A unit without queries is skipped.
//   void add(const Task&, RunningSoftmax&)           Sets the queries, starts, and adds the task's keys. It is given
//                                                    the first head's softmax, and the others are `following` it.
//   void write(const Task&, int query, WeightedSum)  Takes one head's sum over all its keys, and may change it.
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
  const int task_heads = heads_in_task(heads, most_queries, count, team.size());
  const int64_t softmax_floats = task_heads * RunningSoftmax::scratch_floats(shape, most_queries);
  const int64_t thread_floats = ceil_div(job_floats + softmax_floats, 32) * 32, tasks = heads / task_heads * count;
  const Scratch<float> scratch(team.size() * thread_floats + int64_t(heads) * partial_count * each);
  const Scratch<int> arrivals(partial_count ? heads * count : 0);
  if (partial_count) memset(arrivals, 0, sizeof(int) * heads * count);

  const auto finish = [&](const Task& task, int place, RunningSoftmax softmax) {
    const Split& split = splits[place];
    const int queries = split.reach.queries, stride = queries * each;
    softmax.finish();
    if (split.count == 1) {
      for (int query = 0; query < queries; ++query) job.write(task, query, softmax.result(query));
      return;
    }
    const int64_t first = int64_t(task.head) * partial_count + split.first_partial;
    float* const partials = scratch + team.size() * thread_floats + first * each;
    for (int query = 0; query < queries; ++query) {
      const WeightedSum sum = softmax.result(query);
      float* const own = partials + split.number * stride + query * each;
      memcpy(own, sum.values, sizeof(float) * size), own[size] = sum.top, own[size + 1] = sum.weight;
    }
    int* const arrived = arrivals + task.head * count + place - split.number;
    if (__atomic_add_fetch(arrived, 1, __ATOMIC_ACQ_REL) < split.count) return;
    for (int query = 0; query < queries; ++query)
      job.write(task, query, merge(partials + query * each, split.count, stride, size));
  };

  team.share(tasks, heads * products * (shape.key_size + size), [&](int64_t number, int thread) {
    const Split& split = splits[number % count];
    const Reach& reach = split.reach;
    const auto edge = [&](int64_t i) {
      const int even = reach.first + i * reach.keys() / split.count;
      return i == split.count ? reach.end : most(reach.first, even / kBlockKeys * kBlockKeys);
    };
    const int head = number / count * task_heads, first = edge(split.number), end = edge(split.number + 1);
    float* const own = scratch + thread * thread_floats;
    RunningSoftmax softmax(own + job_floats, shape, reach.queries);
    job.add({split.unit, head, task_heads, first, end, own}, softmax);
    for (int i = 0; i < task_heads; ++i)
      finish({split.unit, head + i, 1, first, end, own}, number % count, softmax.following(i));
  });
}

// Calls `add(block, next)` for the keys [first, end) of each of `heads`. `locate(block)` fills in a block whose
// `first`, `count` and `head` are set.
template <class Locate, class Add>
void for_each_block(int first, int end, Locate locate, Add add, int heads = 1) {
  KeyBlock blocks[2];
  const KeyBlock* previous = nullptr;
  for (int turn = 0, head = 0; previous || first < end; turn ^= 1) {
    KeyBlock* const block = first < end ? &blocks[turn] : nullptr;
    if (block) {
      block->first = first, block->count = least(end - first, kBlockKeys - first % kBlockKeys), block->head = head;
      locate(*block), block->pad();
      if (++head == heads) head = 0, first += block->count;
    }
    if (previous) add(*previous, block ? *block : *previous);
    previous = block;
  }
}

}  // namespace exq::attention
