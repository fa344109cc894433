// Adds an ExqUpdate to the sums of a Hopper matmul. `low` comes through the ring, and the factor straight from memory.
#pragma once

#include "matmul/hopper_ring.cuh"

namespace exq {

// `first` is the first of the lane's two outputs.
template <class T, class Reader, int Count, class Stages>
__device__ __forceinline__ void add_update(float (&sums)[Count], const ExqUpdate& update, Stages& ring, int expert,
                                           int first, bool exists) {
  const int ranks = update.ranks;
  const T* const factor = static_cast<const T*>(update.factor) + int64_t(expert) * update.expert_stride + first;
  auto pair_at = [&](int rank) {
    return exists && rank < ranks ? *reinterpret_cast<const uint32_t*>(factor + rank * update.rank_stride) : 0;
  };
#pragma unroll
  for (float& sum : sums) pin(sum *= 1 / Reader::kUnit);
#pragma unroll 1
  for (int before = 0; before < ranks; before += kUpdateRanks, ring.move_on()) {
    uint32_t fragments[kUpdateRanks / 16][4];
#pragma unroll
    for (int eight = 0; eight < kUpdateRanks / 8; ++eight) {
      const int rank = before + 8 * eight + 2 * (lane_index() % 4);
      const uint32_t even = pair_at(rank), odd = pair_at(rank + 1);
      fragments[eight / 2][eight % 2 * 2] = __byte_perm(even, odd, 0x5410);
      fragments[eight / 2][eight % 2 * 2 + 1] = __byte_perm(even, odd, 0x7632);
    }
    const int buffer = ring.enter();
#pragma unroll
    for (int i = 0; i < kUpdateRanks / 4; ++i) pin(fragments[i / 4][i % 4]);
    begin_products();
#pragma unroll
    for (int step = 0; step < kUpdateRanks / 16; ++step) add_product<T>(sums, fragments[step], ring.columns(16 * step));
    commit_products();
    wait_for_products<0>();
    ring.leave(buffer);
  }
  wait_for_products<0>();
#pragma unroll
  for (float& sum : sums) pin(sum), sum *= Reader::kUnit;
}

}  // namespace exq
