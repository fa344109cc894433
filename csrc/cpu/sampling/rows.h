// The two kinds of row that the sampler takes: TorchRow for exq_sample, and OwnRow for exq_sample_rows.
#pragma once

#include "cpu/vector/values.h"
#include "sampling/exq_sampling.h"

namespace exq {

constexpr int kNoToken = -1;

struct Filters {
  int top_k;
  float dropped_mass, min_p;
};

// Returns the numbers of kLanes tokens, from `first` on.
EXQ_INLINE Ints tokens_from(int first) {
  static constexpr int32_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kSteps) + first;
}

// All rows share one set of filters, and torch draws their noise. Without noise they take the best score, even a NaN.
struct TorchRow {
  using Arguments = ExqSample;
  const Arguments& args;
  const int64_t row;
  const float* const scores = args.scores + row * args.scores_stride;
  const Filters filters = {args.top_k, args.dropped_mass, args.min_p};
  const bool is_greedy = !args.noise;

  void adjust() const {}
  float noise(int token) const { return args.noise[row * args.vocabulary + token]; }

  // Returns a lower bound of the noise for kLanes tokens.
  Floats least_noise(int first) const {
    return read(args.noise + row * args.vocabulary, EXQ_F32, first, args.vocabulary);
  }

  void finish(int token) const {
    args.tokens[row] = most(token, 0);
    if (token == kNoToken) __atomic_store_n(args.failed, 1, __ATOMIC_RELAXED);
  }
};

// Turns an index into SplitMix64's output for that state after `seed`, as in common/random.cuh. It takes a vector too.
template <class Bits>
EXQ_INLINE void split_mix(uint64_t seed, Bits& bits) {
  bits = seed + (bits + 1) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  bits ^= bits >> 31;
}

// Each row has its own settings, and noise that depends on nothing else in the batch.
struct OwnRow {
  using Arguments = ExqSampleRows;
  const Arguments& args;
  const int64_t row;
  const ExqRowSettings settings = args.settings[row];
  float* const scores = args.scores + row * args.vocabulary;
  const Filters filters = {settings.top_k, settings.dropped_mass, settings.min_p};
  const bool is_greedy = settings.temperature == 0;
  const uint64_t stream = mixed(mixed(settings.seed, 0), uint32_t(settings.draws));

  static uint64_t mixed(uint64_t seed, uint64_t index) { return split_mix(seed, index), index; }

  void adjust() const {
    const int size = args.vocabulary;
    const bool divides = !is_greedy && settings.temperature != 1;
    if (!settings.bias && !settings.seen && !settings.allowed && !divides) return;
    for (int first = 0; first < size; first += kLanes) {
      Floats values = read(scores, EXQ_F32, first, size);
      if (settings.bias) values += read(settings.bias, EXQ_F32, first, size);
      if (settings.seen) {
        const Ints seen = Ints(read(settings.seen, EXQ_F32, first, size));
        const float penalty = settings.repetition_penalty;
        values = select(seen != 0, select(values < 0.f, values * penalty, values / penalty), values);
        const Floats cost = settings.frequency_penalty * to_floats(seen >> 1) + settings.presence_penalty;
        values = select(seen > 1, values - cost, values);
      }
      if (divides) values /= settings.temperature;
      if (settings.allowed) {
        const Words bits = (Words{} + settings.allowed[first / 32]) >> Words(tokens_from(first % 32));
        values = select((bits & 1) != 0, values, splat(-INFINITY));
      }
      write(scores, EXQ_F32, first, size, values);
    }
  }

  // The noise is the exponential variate -log(1 - u) of a uniform u. That is at least u, which needs no logarithm.
  float noise(int token) const { return -log1pf(-least_noise(token)[0]); }

  Floats least_noise(int first) const {
    using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
    Longs bits = __builtin_convertvector(Words(tokens_from(first)), Longs);
    split_mix(stream, bits);
    const Floats uniform =
        (__builtin_convertvector(__builtin_convertvector(bits >> 32, Words), Floats) + 0.5f) * 0x1p-32f;
    return select(uniform < 1.f, uniform, splat(1 - 0x1p-24f));
  }

  void finish(int token) const {
    if (token != kNoToken && !(fabsf(scores[token]) < INFINITY)) token = kNoToken;
    args.results[row] = most(token, 0);
    args.results[args.rows + row] = token == kNoToken;
    if (settings.seen && token != kNoToken) settings.seen[token] += 2;
  }
};

}  // namespace exq
