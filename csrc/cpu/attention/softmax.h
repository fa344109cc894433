// The running softmax of some queries that share their keys and values. It knows nothing of pages or of RoPE.
#pragma once

#include "cpu/vector/values.h"

namespace exq::attention {

constexpr int kBlockKeys = 32;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kNoScore = -3e38f;  // It is finite, so that subtracting it from itself gives 0.

// Up to kBlockKeys keys, which have the numbers from `first` on and may lie anywhere.
struct KeyBlock {
  const char* keys[kBlockKeys];  // Those from `count` on repeat the last.
  int64_t to_values;             // the bytes from a key to its value; 0 if the value is the key's start
  int first, count, dtype;
  int head;  // among those of a task

  void pad() {
    for (int i = count; i < kBlockKeys; ++i) keys[i] = keys[count - 1];
  }
};

constexpr int whole_vectors(int count) { return ceil_div(count, kLanes) * kLanes; }

struct HeadShape {
  int key_size, value_size;  // multiples of 16; a value is no wider than a key
  float score_scale, soft_cap;
};

// A softmax-weighted sum of values, not yet divided by `weight`. Weights are 2^(score - top), with scores in base 2.
struct WeightedSum {
  float* values;
  float top, weight;
};

// Fill each `query` and say what it `sees`. Then `start`, `add` the keys, `finish`, and read each `result`.
//
// Few queries lie along the lanes one at a time, and meet keys and values where they are stored. Many lie across the
// lanes, and meet a copy of them in fp32. Then both products are plain matmuls, and nothing is reduced over lanes.
class RunningSoftmax {
 public:
  static int64_t scratch_floats(const HeadShape& shape, int queries);

  RunningSoftmax(float* scratch, const HeadShape& shape, int queries);

  // Returns the one for another head, whose scratch is `heads` further on. All state is in the scratch.
  RunningSoftmax following(int heads) const {
    return {rows_ + heads * scratch_floats(shape_, queries_), shape_, queries_};
  }

  float* query(int number) const { return rows_ + number * shape_.key_size; }

  // The query attends to the keys whose numbers are in [first, end). Other keys that are added must be finite.
  void sees(int number, int first, int end) { firsts_[number] = first, ends_[number] = end; }

  void start();

  // `next` is prefetched. It has the same dtype, and may be `block` itself.
  void add(const KeyBlock& block, const KeyBlock& next) {
    is_across_ ? add_across(block, next) : add_along(block, next);
  }

  void finish();

  WeightedSum result(int number) const {
    return {(is_across_ ? rows_ : sums_) + number * shape_.value_size, tops_[number], weights_[number]};
  }

 private:
  template <int Dtype, int Queries>
  void add_along(const KeyBlock& block, const KeyBlock& next, int first_query);
  void add_along(const KeyBlock& block, const KeyBlock& next);
  void add_across(const KeyBlock& block, const KeyBlock& next);
  void weigh_across(const KeyBlock& block, int first_query);

  const HeadShape shape_;
  const int queries_, padded_;
  const bool is_across_;
  float *rows_, *sums_, *tops_, *weights_;  // Along the lanes, a query has a vector of weights until `finish`.
  int32_t *firsts_, *ends_;
  float *columns_, *scores_, *kept_, *copies_;  // These four are only for queries across the lanes.
};

inline int64_t RunningSoftmax::scratch_floats(const HeadShape& shape, int queries) {
  const int64_t for_each_query = 2 * shape.key_size + shape.value_size + kBlockKeys + kLanes + 4;
  return whole_vectors(queries) * for_each_query + kBlockKeys * shape.key_size;
}

inline RunningSoftmax::RunningSoftmax(float* scratch, const HeadShape& shape, int queries)
    : shape_(shape), queries_(queries), padded_(whole_vectors(queries)), is_across_(4 * queries > 3 * padded_) {
  const auto take = [&](int each) { return (scratch += padded_ * each) - padded_ * each; };
  rows_ = take(shape.key_size), sums_ = take(shape.value_size), tops_ = take(1), weights_ = take(kLanes);
  firsts_ = reinterpret_cast<int32_t*>(take(1)), ends_ = reinterpret_cast<int32_t*>(take(1));
  columns_ = take(shape.key_size), scores_ = take(kBlockKeys), kept_ = take(1), copies_ = scratch;
}

}  // namespace exq::attention
