// Looks up a layer's chosen experts in its cache, and copies the missing ones from the host, in one launch.
//
// Thread t stands for both expert t and slot t. Every block reads the directory and makes the same plan, so no block
// waits for another, and then takes its share of the plan's copies. The last block to have read the directory updates
// it. Reading overlaps the router, as only this kernel writes a directory, and a kernel that waits follows each launch.
#include <algorithm>

#include "experts/choices.cuh"
#include "experts/exq_cache.h"

namespace exq::experts {
namespace {

constexpr int kMost = EXQ_MAX_EXPERTS, kParts = EXQ_CACHED_PARTS;
constexpr int kBlocks = 64, kFewestThreads = 256, kAtOnce = 4;  // A megabyte in flight keeps the bus full.
constexpr int kOldest = 1 << 30, kEmpty = kOldest + 1;

struct Plan {
  char* slots[kMost];
  __align__(16) int wants[kMost];   // by expert: 0 if it is not chosen, 1 for a hit, or 1 + its count
  __align__(16) int offers[kMost];  // by slot: its age if it may be replaced, and otherwise -1
  int counts[kMost];                // by expert: how often it is chosen
  int16_t slot_of[kMost];           // by expert: its slot before this launch, or -1
  int16_t victims[kMost];           // the slots that are filled, in order
  int16_t jobs[kMost];              // the experts that are copied. The first ones go to the victims
  int reads;
  bool is_last;
};

__device__ bool stages(const ExqCacheVisit& args) {
  return args.parts[0].copy || args.parts[1].copy || args.parts[2].copy;
}

// Copies a block's share of one piece of a part, to one or two places.
__device__ __forceinline__ void copy_piece(const char* from, char* first, char* second, int start, int bytes) {
  const int step = sizeof(uint4) * blockDim.x;
  start += sizeof(uint4) * threadIdx.x;
  uint4 held[kAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (const int at = start + i * step; at < bytes) held[i] = __ldcg(reinterpret_cast<const uint4*>(from + at));
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const int at = start + i * step;
    if (first && at < bytes) *reinterpret_cast<uint4*>(first + at) = held[i];
    if (second && at < bytes) *reinterpret_cast<uint4*>(second + at) = held[i];
  }
}

// An admitted expert goes to its slot whole. Any chosen expert's part goes to that part's `copy`.
__device__ __forceinline__ void copy_jobs(const ExqCacheVisit& args, const Plan& plan, int admitted, int jobs) {
  const int piece_bytes = kAtOnce * sizeof(uint4) * blockDim.x;
  int piece = blockIdx.x, offset = 0;
#pragma unroll 1
  for (int number = 0; number < kParts && args.parts[number].bytes; offset += args.parts[number++].bytes) {
    const ExqCachedPart& part = args.parts[number];
    const int each = ceil_div(part.bytes, piece_bytes), pieces = each * (part.copy ? jobs : admitted);
#pragma unroll 1
    for (; piece < pieces; piece += gridDim.x) {
      const int job = piece / each, expert = plan.jobs[job], slot = plan.slot_of[expert];
      const int64_t at = int64_t(expert) * part.bytes;
      copy_piece(slot < 0 ? static_cast<const char*>(part.records) + at : plan.slots[slot] + offset,
                 job < admitted ? plan.slots[plan.victims[job]] + offset : nullptr,
                 part.copy ? static_cast<char*>(part.copy) + at : nullptr, (piece - job * each) * piece_bytes,
                 part.bytes);
    }
    piece -= pieces;
  }
}

// `reads` is how often an expert without a slot is read: here for the copies, or else by the matmul.
__device__ void add_totals(const ExqCacheVisit& args, int hits, int misses, int admitted, int reads) {
  int64_t bytes = 0;
  for (const ExqCachedPart& part : args.parts)
    bytes += int64_t(part.bytes) * (admitted + (part.copy || !stages(args) ? reads : 0));
  int64_t* const totals = args.directory.totals;
  if (args.counts) totals[0] += hits, totals[1] += misses;
  totals[2] += bytes;
}

__global__ void __launch_bounds__(kMost) visit(const __grid_constant__ ExqCacheVisit args) {
  __shared__ Plan plan;
  const ExqCacheDirectory& directory = args.directory;
  const int own = threadIdx.x, size = args.choices.expert_count;
  const bool is_staging = stages(args);
  if (!is_staging) let_next_kernel_start();

  bool has_slot = own < size;
  for (int part = 0; part < kParts; ++part)
    has_slot &= __ldcg(directory.sources + part) == reinterpret_cast<int64_t>(args.parts[part].records);
  plan.slots[own] = has_slot ? reinterpret_cast<char*>(__ldcg(directory.slots + own)) : nullptr;
  has_slot = plan.slots[own];
  const int age = has_slot ? __ldcg(directory.ages + own) : -1, held = age < 0 ? -1 : __ldcg(directory.experts + own);
  plan.slot_of[own] = -1, plan.counts[own] = 0;
  const int empties = __syncthreads_count(has_slot && held < 0);
  if (held >= 0) plan.slot_of[held] = own;
  __syncthreads();  // Every thread has used what it read, so another block may now overwrite it.
  if (own == 0) {
    plan.is_last = atomicInc(directory.arrivals, gridDim.x - 1) == gridDim.x - 1;
    plan.reads = 0;
  }

  wait_for_previous_kernel();
  for_each_choice(args.choices, [&](int, int expert) {
    if (expert >= 0) atomicAdd(plan.counts + expert, 1);
  });
  __syncthreads();
  const int count = plan.counts[own];
  const bool is_hit = count && plan.slot_of[own] >= 0, is_miss = count && !is_hit;
  const bool is_used = held >= 0 && plan.counts[held], is_offered = has_slot && !is_used;
  plan.wants[own] = is_miss ? 1 + count : is_hit;
  plan.offers[own] = !is_offered ? -1 : held < 0 ? kEmpty : age;
  const int misses = __syncthreads_count(is_miss);

  // The most wanted of the missing experts get the oldest of the slots on offer. All blocks must agree on both orders.
  int admitted = 0, want = kMost, offer = kMost;
  if (misses) {
    admitted = min(min(misses, empties + args.evictions), __syncthreads_count(is_offered));
    if (is_offered && admitted) plan.victims[offer = place_among(plan.offers, blockDim.x, own)] = own;
  }
  if (is_miss || (is_hit && is_staging)) plan.jobs[want = place_among(plan.wants, blockDim.x, own)] = own;
  if (is_miss && want >= admitted) atomicAdd(&plan.reads, is_staging ? 1 : ceil_div(count, args.choices.batch_rows));
  const int hits = __syncthreads_count(is_hit);

  if (plan.is_last) {
    if (offer < admitted) directory.experts[own] = plan.jobs[offer], directory.ages[own] = 0;
    else if (held >= 0 && args.is_brief) directory.ages[own] = is_used ? 0 : min(age + 1, kOldest);
    const int slot = want < admitted ? plan.victims[want] : is_hit ? plan.slot_of[own] : -1;
    if (!is_staging && own < size) args.places[own] = slot < 0 ? 0 : reinterpret_cast<int64_t>(plan.slots[slot]);
    if (own == 0) add_totals(args, hits, misses, admitted, plan.reads);
  }
  if (admitted || is_staging) {
    copy_jobs(args, plan, admitted, hits + misses);
    __threadfence();
  }
}

}  // namespace
}  // namespace exq::experts

int exq_visit_cache(const ExqQueue* queue, const ExqCacheVisit* args) {
  using namespace exq;
  using namespace exq::experts;
  const int threads = std::max<int>(kFewestThreads, 32 * ceil_div(args->choices.expert_count, 32));
  return launch<visit>(*queue, {dim3(kBlocks), threads}, *args);
}
