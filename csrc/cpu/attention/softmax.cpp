// The products and the softmax of attention. softmax.h describes the two layouts of the queries.
#include "cpu/attention/softmax.h"

#include "cpu/attention/lanes.h"

namespace exq::attention {
namespace {

// The registers hold the sums of this many queries, or vectors of queries, times four.
constexpr int kAtOnce = kRegisters >= 32 ? 4 : 3;

constexpr float kSlack = 8;  // how far a score may be above its query's top

// 2^x for x <= kSlack, to about two units in the last place. It is 0 well before subnormals, which are slow.
EXQ_INLINE Floats weight_of(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves the biased exponent in the low bits.
  const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
  Floats series = splat(1.32764718e-3f);
#pragma GCC unroll 5
  for (const float factor : {9.67554133e-3f, 5.55071327e-2f, 2.40221197e-1f, 6.93146967e-1f, 1.00000007f})
    series = fma(series, rest, splat(factor));
  return select(x < -80.f, Floats{}, series * Floats(Words(shifted) << 23));
}

// Replaces each score by limit * tanh(score / limit).
__attribute__((noinline)) void cap(float* scores, int vectors, int stride, float limit) {
  for (; vectors--; scores += stride) {
    const Floats x = load<Floats>(scores) * (1 / limit), square = x * x;
    Floats series = splat(62 / 2835.f);
    for (const float factor : {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f}) series = fma(series, square, splat(factor));
    store(scores, limit * select(square < 0.0625f, x * series, 1.f - 2.f / (exp(x + x) + 1.f)));
  }
}

// Multiplies queries by the block's keys, in whole vectors of keys.
template <int Dtype, int Queries>
EXQ_INLINE void score_along(float (&scores)[Queries][kBlockKeys], const float* queries, int size, const KeyBlock& block,
                            const KeyBlock* next) {
  constexpr int kPieces = kLanes / 4;
  for (int first = 0; first < block.count; first += kLanes) {
    Floats pieces[Queries][kPieces];  // Each piece has a part of four keys' scores.
    for (int four = 0; four < kPieces; ++four) {
      const int key = first + 4 * four;
      for (int i = 0; next && i < size * size_of(Dtype); i += 64) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) __builtin_prefetch(next->keys[key + k] + i);
      }
      Floats sums[Queries][4] = {};
      int64_t i = 0;
      do {
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) {
          const Floats values = load_floats(at(block.keys[key + k], Dtype, i), Dtype);
#pragma GCC unroll 4
          for (int q = 0; q < Queries; ++q) sums[q][k] = fma(values, load<Floats>(queries + q * size + i), sums[q][k]);
        }
      } while ((i += kLanes) < size);
#pragma GCC unroll 4
      for (int q = 0; q < Queries; ++q)
        pieces[q][four] = pair_sums(pair_sums(sums[q][0], sums[q][1]), pair_sums(sums[q][2], sums[q][3]));
    }
#pragma GCC unroll 4
    for (int q = 0; q < Queries; ++q) {
      Floats total = {};
#pragma GCC unroll 4
      for (int i = 0; i < kPieces; ++i) total += Floats(load_pieces(at(pieces[q], EXQ_F32, 4 * i), sizeof(Floats)));
      store(scores[q] + first, total);
    }
  }
}

// Rescales `Vectors` vectors of each query's sum, from value `first` on, and adds the block's weighted values.
template <int Dtype, int Queries, int Vectors>
EXQ_INLINE void sum_along(float* sums, int size, int first, const float (&weights)[Queries][kBlockKeys],
                          const float* kept, const KeyBlock& block, const KeyBlock* next) {
  Floats own[Queries][Vectors];
#pragma GCC unroll 16
  for (int i = 0; i < Queries * Vectors; ++i) {
    const int q = i / Vectors, v = i % Vectors;
    own[q][v] = load<Floats>(sums + q * size + first + v * kLanes) * kept[q];
  }
  const int64_t offset = block.to_values + first * size_of(Dtype);
  int key = 0;
  do {
    if (next) prefetch_bytes(next->keys[key] + offset, Vectors * kLanes * size_of(Dtype));
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Floats values = load_floats(at(block.keys[key] + offset, Dtype, v * kLanes), Dtype);
#pragma GCC unroll 4
      for (int q = 0; q < Queries; ++q) own[q][v] = fma(values, weights[q][key], own[q][v]);
    }
  } while (++key < block.count);
#pragma GCC unroll 16
  for (int i = 0; i < Queries * Vectors; ++i)
    store(sums + i / Vectors * size + first + i % Vectors * kLanes, own[i / Vectors][i % Vectors]);
}

// Turns one query's scores into weights, and returns the factor for its earlier sums. It sees keys [first, end).
EXQ_INLINE float weigh_along(float* scores, int first, int end, float& top, float* weight) {
  constexpr int kVectors = kBlockKeys / kLanes;
  Floats own[kVectors], total = load<Floats>(weight), tops = splat(kNoScore);
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) {
    const Ints keys = kLaneNumbers + i * kLanes;
    own[i] = load<Floats>(scores + i * kLanes);
    if (first > 0 || end < kBlockKeys) own[i] = select((keys >= first) & (keys < end), own[i], splat(-INFINITY));
    tops = max(tops, own[i]);
  }
  // The top moves only if a score is far above it. That is rare, so the weights need not wait for the reduction.
  float kept = 1;
  if (const float highest = largest(tops); __builtin_expect(highest > top + kSlack, false))
    kept = weight_of(splat(top - highest))[0], total *= kept, top = highest;
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) {
    const Floats weights = weight_of(own[i] - top);
    store(scores + i * kLanes, weights), total += weights;
  }
  store(weight, total);
  return kept;
}

// out[row] = kept * out[row] + the sum over i of scalars[row, i] * vectors[i]. Queries lie across the lanes.
struct Product {
  float* out;
  const float *kept, *vectors, *scalars;  // Without `kept`, `out` is not read.
  int64_t stride;                         // of `out` and of `vectors`
  int64_t row_stride, depth_stride;       // of `scalars`
  int rows, depth;                        // Rows are computed in eights.

  template <int Vectors>
  __attribute__((noinline)) void run(int first) const {
    constexpr int kRows = 2 * Vectors <= kAtOnce ? 8 : 4;
    const int64_t step = stride, across = row_stride, down = depth_stride;
    for (int row = 0; row < rows; row += kRows) {
      float* const to = out + row * step + first;
      Floats sums[kRows][Vectors] = {};
      if (kept) {
#pragma GCC unroll 16
        for (int i = 0; i < kRows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          sums[r][v] = load<Floats>(to + r * step + v * kLanes) * load<Floats>(kept + first + v * kLanes);
        }
      }
      const float *left = scalars + row * across, *right = vectors + first;
      int remaining = depth;
      do {
#pragma GCC unroll 16
        for (int i = 0; i < kRows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          sums[r][v] = fma(load<Floats>(right + v * kLanes), left[r * across], sums[r][v]);
        }
        left += down, right += step;
      } while (--remaining);
#pragma GCC unroll 16
      for (int i = 0; i < kRows * Vectors; ++i)
        store(to + i / Vectors * step + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
    }
  }

  // Computes it for the queries in [first, end).
  void run(int first, int end) const {
    for (; first < end; first += kAtOnce * kLanes) {
      const int left = (end - first) / kLanes;
      left >= kAtOnce ? run<kAtOnce>(first) : left == 3 ? run<3>(first) : left == 2 ? run<2>(first) : run<1>(first);
    }
  }
};

// Copies `size` values from each of a block's first `count` keys, or from their values, as floats.
template <int Dtype>
void widen(float* to, const KeyBlock& block, const KeyBlock& next, int64_t offset, int count, int size) {
  for (int key = 0; key < count; ++key, to += size) {
    const char* const from = block.keys[key] + offset;
    prefetch_bytes(next.keys[key] + offset, size * size_of(Dtype));
    for (int i = 0; i < size; i += kLanes) store(to + i, load_floats(at(from, Dtype, i), Dtype));
  }
}

}  // namespace

void RunningSoftmax::start() {
  const int count = is_across_ ? padded_ : queries_;
  const float scale = shape_.score_scale * kLog2e;
  for (int i = 0; i < queries_ * shape_.key_size; i += kLanes) store(rows_ + i, load<Floats>(rows_ + i) * scale);
  for (int i = 0; i < padded_; i += kLanes) store(tops_ + i, splat(kNoScore));
  memset(sums_, 0, sizeof(float) * count * shape_.value_size);
  memset(weights_, 0, sizeof(float) * (is_across_ ? padded_ : queries_ * kLanes));
  if (!is_across_) return;
  memset(query(queries_), 0, sizeof(float) * (padded_ - queries_) * shape_.key_size);
  for (int i = queries_; i < padded_; ++i) sees(i, firsts_[queries_ - 1], ends_[queries_ - 1]);
  transpose(columns_, rows_, padded_, shape_.key_size);
}

void RunningSoftmax::finish() {
  if (is_across_) return transpose(rows_, sums_, shape_.value_size, padded_);
  for (int i = 0; i < queries_; ++i) weights_[i] = sum(load<Floats>(weights_ + i * kLanes));
}

template <int Dtype, int Queries>
void RunningSoftmax::add_along(const KeyBlock& block, const KeyBlock& next, int first_query) {
  alignas(64) float scores[Queries][kBlockKeys];
  float kept[Queries];
  const KeyBlock* const ahead = first_query ? nullptr : &next;
  score_along<Dtype>(scores, query(first_query), shape_.key_size, block, ahead);
  for (int i = 0, q = first_query; i < Queries; ++i, ++q) {
    if (shape_.soft_cap) cap(scores[i], ceil_div(block.count, kLanes), kLanes, shape_.soft_cap * kLog2e);
    const int first = firsts_[q] - block.first, end = least(ends_[q] - block.first, block.count);
    kept[i] = weigh_along(scores[i], first, end, tops_[q], weights_ + q * kLanes);
  }
  const int size = shape_.value_size;
  float* const sums = sums_ + first_query * size;
  int i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    sum_along<Dtype, Queries, 4>(sums, size, i, scores, kept, block, ahead);
  for (; i < size; i += kLanes) sum_along<Dtype, Queries, 1>(sums, size, i, scores, kept, block, ahead);
}

void RunningSoftmax::add_along(const KeyBlock& block, const KeyBlock& next) {
  const auto add_all = [&](auto dtype) {
    constexpr int kDtype = decltype(dtype)::value;
    for (int first = 0; first < queries_; first += kAtOnce) {
      const int left = queries_ - first;
      if (left >= kAtOnce) add_along<kDtype, kAtOnce>(block, next, first);
      else if (left == 3) add_along<kDtype, 3>(block, next, first);
      else if (left == 2) add_along<kDtype, 2>(block, next, first);
      else add_along<kDtype, 1>(block, next, first);
    }
  };
  if (block.dtype == EXQ_BF16) add_all(std::integral_constant<int, EXQ_BF16>());
  else if (block.dtype == EXQ_F32) add_all(std::integral_constant<int, EXQ_F32>());
  else add_all(std::integral_constant<int, EXQ_F16>());
}

// Turns the scores of one vector of queries into weights.
void RunningSoftmax::weigh_across(const KeyBlock& block, int first_query) {
  const int count = block.count, stride = padded_;
  float* const scores = scores_ + first_query;
  if (shape_.soft_cap) cap(scores, count, stride, shape_.soft_cap * kLog2e);
  const Ints firsts = load<Ints>(firsts_ + first_query) - block.first;
  const Ints ends = load<Ints>(ends_ + first_query) - block.first;
  if (any((firsts > 0) | (ends < count))) {
    for (int key = 0; key < count; ++key) {
      float* const own = scores + key * stride;
      store(own, select((firsts <= key) & (ends > key), load<Floats>(own), splat(-INFINITY)));
    }
  }
  const Floats old_top = load<Floats>(tops_ + first_query);
  Floats top = old_top;
  for (int key = 0; key < count; ++key) top = max(top, load<Floats>(scores + key * stride));
  Floats total = {};
  for (int key = 0; key < count; ++key) {
    const Floats weights = weight_of(load<Floats>(scores + key * stride) - top);
    store(scores + key * stride, weights), total += weights;
  }
  const Floats kept = weight_of(old_top - top);
  store(weights_ + first_query, fma(load<Floats>(weights_ + first_query), kept, total));
  store(tops_ + first_query, top), store(kept_ + first_query, kept);
}

void RunningSoftmax::add_across(const KeyBlock& block, const KeyBlock& next) {
  // Vectors of queries at either end that see none of these keys are left out.
  const auto is_blind = [&](int query) {
    const Ints firsts = load<Ints>(firsts_ + query), ends = load<Ints>(ends_ + query);
    return !any((firsts < block.first + block.count) & (ends > block.first));
  };
  int first = 0, end = padded_;
  while (first < end && is_blind(first)) first += kLanes;
  while (first < end && is_blind(end - kLanes)) end -= kLanes;

  const auto copy = block.dtype == EXQ_BF16  ? widen<EXQ_BF16>
                    : block.dtype == EXQ_F32 ? widen<EXQ_F32>
                                             : widen<EXQ_F16>;
  const int keys = ceil_div(block.count, 8) * 8, key_size = shape_.key_size, value_size = shape_.value_size;
  copy(copies_, block, next, 0, keys, key_size);
  Product{scores_, nullptr, columns_, copies_, padded_, key_size, 1, keys, key_size}.run(first, end);
  for (int query = first; query < end; query += kLanes) weigh_across(block, query);
  if (block.to_values) copy(copies_, block, next, block.to_values, block.count, value_size);
  const int value_stride = block.to_values ? value_size : key_size;
  Product{sums_, kept_, scores_, copies_, padded_, 1, value_stride, value_size, block.count}.run(first, end);
}

}  // namespace exq::attention
