// Picking tokens: the best, or by top-k and top-p without a sort. One block a row.
//
// Sampling keeps what transformers' warpers keep, ties included, and draws as torch.multinomial does, so a seed gives
// the same tokens. Thresholds are found bit by bit, and masses are integers, so the order of work cannot matter.
#include "common/launch.cuh"
#include "common/numeric.cuh"

namespace exq {
namespace {

constexpr int kThreads = 1024;
constexpr float kMassOfTopScore = 1ull << 40;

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

// The largest value within the bits of `mask` that `holds` accepts; it must accept every smaller one too.
template <class Holds>
__device__ uint64_t largest(uint64_t mask, Holds holds) {
  uint64_t found = 0;
  for (uint64_t bit = 1ull << 63; bit; bit >>= 1) {
    if ((bit & mask) && holds(found | bit)) found |= bit;
  }
  return found;
}

// As torch.argmax: the first of the best, and a NaN beats all.
__global__ void __launch_bounds__(kThreads) argmax(const __grid_constant__ ExqSample args) {
  wait_for_previous_kernel();
  const float* scores = args.scores + blockIdx.x * args.scores_stride;
  uint64_t best = 0;
#pragma unroll 32
  for (int token = threadIdx.x; token < args.vocabulary; token += kThreads) {
    const float score = scores[token];
    best = Max()(best, uint64_t(score == score ? rank_of(score) : ~0u) << 32 | ~uint32_t(token));
  }
  best = block_reduce(best, Max());
  if (threadIdx.x == 0) args.tokens[blockIdx.x] = ~uint32_t(best);
}

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ ExqSample args) {
  wait_for_previous_kernel();
  const int64_t row_start = int64_t(blockIdx.x) * args.vocabulary;
  const float* scores = args.scores + blockIdx.x * args.scores_stride;
  uint64_t* const candidates = args.candidates + row_start;  // rank, then token: a stable sort's order
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;

  uint32_t best = 0;
#pragma unroll 16
  for (int token = threadIdx.x; token < args.vocabulary; token += kThreads) {
    const float score = scores[token];
    best = max(best, rank_of(score == score ? score : INFINITY));
  }
  const float top = score_of(over_block(best, Max()));
  if (fabsf(top) == INFINITY) {
    if (threadIdx.x == 0) args.tokens[blockIdx.x] = 0, *args.failed = 1;
    return;
  }

  // The k-th best of the threads' best scores is a bound that few tokens pass.
  const uint32_t bound =
      largest(0xffffffff, [&](uint64_t rank) { return __syncthreads_count(best >= rank) >= args.top_k; });
  if (best >= bound) {
    for (int first = threadIdx.x; first < args.vocabulary; first += 16 * kThreads) {
      float batch[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        batch[i] = first + i * kThreads < args.vocabulary ? scores[first + i * kThreads] : -INFINITY;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (batch[i] == -INFINITY || rank_of(batch[i]) < bound) continue;
        candidates[atomicAdd(&count, 1)] = uint64_t(rank_of(batch[i])) << 32 | (first + i * kThreads);
      }
    }
  }
  __syncthreads();

  // One warp is quicker with the usual few candidates, as it needs no barriers.
  const bool few = count <= 256;
  if (few && warp_index() > 0) return;
  auto over_candidates = [&](auto op, auto value_of) {
    uint64_t value = 0;
    for (int i = threadIdx.x; i < count; i += few ? 32 : kThreads) value = op(value, uint64_t(value_of(candidates[i])));
    return few ? warp_reduce(value, op) : over_block(value, op);
  };
  constexpr uint64_t kRankBits = ~0ull << 32;
  const uint64_t kth = largest(kRankBits, [&](uint64_t threshold) {
    return over_candidates(Add(), [&](uint64_t candidate) { return candidate >= threshold; }) >= args.top_k;
  });

  auto odds = [&](uint64_t candidate) { return candidate >= kth ? expf(score_of(candidate >> 32) - top) : 0; };
  auto mass_below = [&](uint64_t threshold) {
    return over_candidates(
        Add(), [&](uint64_t candidate) { return candidate < threshold ? odds(candidate) * kMassOfTopScore : 0; });
  };
  uint64_t first_kept = kth;
  if (args.dropped_mass > 0) {
    const uint64_t all = mass_below(~0ull), wanted = all * double(args.dropped_mass);
    const uint64_t dropped = wanted < all ? wanted : all - 1;  // the best token always stays
    first_kept = largest(kRankBits | 0xffffffffu >> __clz(args.vocabulary),
                         [&](uint64_t threshold) { return mass_below(threshold) <= dropped; });
  }

  const uint64_t winner = over_candidates(Max(), [&](uint64_t candidate) -> uint64_t {
    const uint32_t token = candidate;
    if (candidate < first_kept) return 0;
    return uint64_t(rank_of(odds(candidate) / args.noise[row_start + token])) << 32 | ~token;
  });
  if (threadIdx.x == 0) args.tokens[blockIdx.x] = ~uint32_t(winner);
}

}  // namespace
}  // namespace exq

int exq_argmax(const ExqQueue* queue, const ExqSample* args) {
  return exq::launch<exq::argmax>(*queue, {dim3(args->rows), exq::kThreads}, *args);
}

int exq_sample(const ExqQueue* queue, const ExqSample* args) {
  return exq::launch<exq::sample>(*queue, {dim3(args->rows), exq::kThreads}, *args);
}
