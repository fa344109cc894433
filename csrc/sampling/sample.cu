// Picking tokens: the best, or by top-k, top-p and min-p without a sort. One block a row.
//
// Sampling keeps what transformers' warpers keep, ties included, and draws as torch.multinomial does, so a seed gives
// the same tokens. Masses are integers, so the order of work cannot matter.
//
// `sample_rows` gives each row its own settings, and noise that depends on nothing else in the batch.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "sampling/exq_sampling.h"

namespace exq {
namespace {

constexpr int kThreads = EXQ_MAX_TOP_K;
constexpr float kMassOfTopScore = 1ull << 40;
constexpr int kNoToken = -1;

struct Filters {
  int top_k;
  float dropped_mass, min_p;
};

// An integer that sorts as the float does.
__device__ uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float score_of(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

template <class Op>
__device__ uint64_t over_block(uint64_t value, Op op) {
  __syncthreads();
  return block_reduce(value, op);
}

// The largest rank that `holds` accepts; it must accept every smaller one too.
template <class Holds>
__device__ uint32_t largest(Holds holds) {
  uint32_t found = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    if (holds(found | bit)) found |= bit;
  }
  return found;
}

// A candidate is a rank, then a token: the order of a stable sort.
__device__ uint64_t candidate_of(float score, int token) { return uint64_t(rank_of(score)) << 32 | token; }

// Top-p keeps the candidates from some place in that order on. So the best draw of all stands if the mass up to it is
// more than top-p drops, and otherwise the winner lies above it. Few passes are needed, whatever the scores.
//
// `for_each(visit)` gives the thread's share of the candidates with their noise, and `reduce(value, op)` joins all
// threads' values.
template <class ForEach, class Reduce>
__device__ uint32_t draw(const Filters& filters, const float* scores, float top, ForEach for_each, Reduce reduce) {
  uint64_t last = 0, dropped = 0;
#pragma unroll 1
  for (;;) {
    uint64_t mass = 0, best = 0;  // up to the last winner, or at first of all; and the best draw above it
    for_each([&](float score, int token, float luck) {
      const float odds = __expf(score - top);
      const bool above = candidate_of(score, token) > last;
      const uint64_t drawn = uint64_t(__float_as_uint(__fdividef(odds, luck))) << 32 | ~uint32_t(token);
      mass += uint64_t(last && above ? 0 : odds * kMassOfTopScore);
      best = Max()(best, above && odds > 0 && odds >= filters.min_p ? drawn : 0);
    });
    mass = reduce(mass, Add()), best = reduce(best, Max());
    if (last && (mass > dropped || !best)) return last;  // the best token always stays
    const uint32_t winner = ~uint32_t(best);
    if (filters.dropped_mass <= 0) return winner;
    if (!last) dropped = mass * double(filters.dropped_mass);
    last = candidate_of(scores[winner], winner);
    if (uint64_t(__expf(scores[winner] - top) * kMassOfTopScore) > dropped) return winner;
  }
}

// As torch.argmax: the first of the best, and a NaN beats all.
__device__ int best_token(const float* scores, int vocabulary) {
  float best = -INFINITY;
  uint32_t place = threadIdx.x;
#pragma unroll 32
  for (int token = threadIdx.x; token < vocabulary; token += kThreads) {
    const float score = scores[token];
    if (!(score <= best) && best == best) best = score, place = token;
  }
  return ~uint32_t(block_reduce(uint64_t(best == best ? rank_of(best) : ~0u) << 32 | ~place, Max()));
}

// Only thread 0 is sure to get the token. It is kNoToken if the scores are no distribution.
template <class Noise>
__device__ int drawn_token(const float* scores, int vocabulary, Filters filters, uint64_t* candidates, Noise noise) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;

  uint32_t best = 0;
#pragma unroll 32
  for (int token = threadIdx.x; token < vocabulary; token += kThreads) {
    const float score = scores[token];
    best = max(best, rank_of(score == score ? score : INFINITY));
  }
  const float top = score_of(over_block(best, Max()));
  if (fabsf(top) == INFINITY) return kNoToken;

  if (!filters.top_k) {
    auto for_each = [&](auto visit) {
      constexpr int kAtOnce = 16;  // reads under way
#pragma unroll 1
      for (int first = threadIdx.x; first < vocabulary; first += kAtOnce * kThreads) {
        float own[kAtOnce], luck[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int token = first + i * kThreads;
          own[i] = token < vocabulary ? scores[token] : -INFINITY;
          luck[i] = token < vocabulary ? noise(token) : 1;
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) visit(own[i], first + i * kThreads, luck[i]);
      }
    };
    return draw(filters, scores, top, for_each, [](uint64_t value, auto op) { return over_block(value, op); });
  }

  // The k-th best of the threads' best scores is a bound that few tokens pass. With k above kThreads, all do.
  const uint32_t bound = largest([&](uint32_t rank) { return __syncthreads_count(best >= rank) >= filters.top_k; });
  if (best >= bound) {
    for (int first = threadIdx.x; first < vocabulary; first += 16 * kThreads) {
      float batch[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        batch[i] = first + i * kThreads < vocabulary ? scores[first + i * kThreads] : -INFINITY;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (batch[i] == -INFINITY || rank_of(batch[i]) < bound) continue;
        candidates[atomicAdd(&count, 1)] = candidate_of(batch[i], first + i * kThreads);
      }
    }
  }
  __syncthreads();

  // One warp is quicker with the usual few candidates, as it needs no barriers.
  const bool few = count <= 256;
  if (few && warp_index() > 0) return kNoToken;
  auto reduce = [&](uint64_t value, auto op) { return few ? warp_reduce(value, op) : over_block(value, op); };
  auto from_rank = [&](uint32_t rank, auto visit) {
    for (int i = threadIdx.x; i < count; i += few ? 32 : kThreads) {
      const uint64_t candidate = candidates[i];
      if (candidate >> 32 >= rank) visit(score_of(candidate >> 32), int(uint32_t(candidate)));
    }
  };
  const uint32_t kth = largest([&](uint32_t rank) {
    uint64_t above = 0;
    from_rank(rank, [&](float, int) { ++above; });
    return reduce(above, Add()) >= filters.top_k;
  });
  auto for_each = [&](auto visit) {
    from_rank(kth, [&](float score, int token) { visit(score, token, noise(token)); });
  };
  return draw(filters, scores, top, for_each, reduce);
}

__global__ void __launch_bounds__(kThreads) argmax(const __grid_constant__ ExqSample args) {
  wait_for_previous_kernel();
  const int token = best_token(args.scores + blockIdx.x * args.scores_stride, args.vocabulary);
  if (threadIdx.x == 0) args.tokens[blockIdx.x] = token;
}

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ ExqSample args) {
  wait_for_previous_kernel();
  const int64_t row_start = int64_t(blockIdx.x) * args.vocabulary;
  const float* noise = args.noise + row_start;
  const int token = drawn_token(args.scores + blockIdx.x * args.scores_stride, args.vocabulary,
                                {args.top_k, args.dropped_mass, args.min_p}, args.candidates + row_start,
                                [&](int token) { return noise[token]; });
  if (threadIdx.x > 0) return;
  args.tokens[blockIdx.x] = max(token, 0);
  if (token == kNoToken) *args.failed = 1;
}

// SplitMix64's output for the `index`-th state after `seed`.
__device__ uint64_t split_mix(uint64_t seed, uint32_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

// Exponentially distributed. Small values win the draw, so those are the precise ones.
__device__ float exponential(uint64_t bits) {
  return -log1pf(-fminf((uint32_t(bits >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f));
}

__device__ float adjusted(const ExqRowSettings& row, float score, int token) {
  if (row.bias) score += row.bias[token];
  if (const int seen = row.seen ? row.seen[token] : 0) {
    score = score < 0 ? score * row.repetition_penalty : score / row.repetition_penalty;
    if (seen > 1) score -= row.frequency_penalty * (seen / 2) + row.presence_penalty;
  }
  if (row.allowed && !(row.allowed[token / 32] >> token % 32 & 1)) return -INFINITY;
  return row.temperature > 0 ? score / row.temperature : score;
}

__device__ void adjust(const ExqRowSettings& row, float* scores, int vocabulary) {
  constexpr int kAtOnce = 8;  // reads under way
#pragma unroll 1
  for (int first = threadIdx.x; first < vocabulary; first += kAtOnce * kThreads) {
    float own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) own[i] = first + i * kThreads < vocabulary ? scores[first + i * kThreads] : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (const int token = first + i * kThreads; token < vocabulary) scores[token] = adjusted(row, own[i], token);
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) sample_rows(const __grid_constant__ ExqSampleRows args) {
  wait_for_previous_kernel();
  const ExqRowSettings row = args.settings[blockIdx.x];
  const int64_t row_start = int64_t(blockIdx.x) * args.vocabulary;
  float* const scores = args.scores + row_start;
  const bool is_greedy = row.temperature == 0;
  if (row.bias || row.seen || row.allowed || !(is_greedy || row.temperature == 1)) adjust(row, scores, args.vocabulary);

  int token;
  if (is_greedy) {
    token = best_token(scores, args.vocabulary);
    if (!(fabsf(scores[token]) < INFINITY)) token = kNoToken;
  } else {
    const uint64_t stream = split_mix(split_mix(row.seed, 0), row.draws);
    token = drawn_token(scores, args.vocabulary, {row.top_k, row.dropped_mass, row.min_p}, args.candidates + row_start,
                        [&](int token) { return exponential(split_mix(stream, token)); });
  }
  if (threadIdx.x > 0) return;
  args.results[blockIdx.x] = max(token, 0);
  args.results[args.rows + blockIdx.x] = token == kNoToken;
  if (int32_t* const seen = args.settings[blockIdx.x].seen; seen && token != kNoToken) seen[token] += 2;
}

}  // namespace
}  // namespace exq

int exq_argmax(const ExqQueue* queue, const ExqSample* args) {
  return exq::launch<exq::argmax>(*queue, {dim3(args->rows), exq::kThreads}, *args);
}

int exq_sample(const ExqQueue* queue, const ExqSample* args) {
  return exq::launch<exq::sample>(*queue, {dim3(args->rows), exq::kThreads}, *args);
}

int exq_sample_rows(const ExqQueue* queue, const ExqSampleRows* args) {
  return exq::launch<exq::sample_rows>(*queue, {dim3(args->rows), exq::kThreads}, *args);
}
