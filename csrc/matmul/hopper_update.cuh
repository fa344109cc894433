// Adds an ExqUpdate to the sums of a Hopper matmul. `low` comes through the ring, and the factor straight from memory.
#pragma once

#include "matmul/hopper_ring.cuh"

namespace exq {

// `first` is the first of the lane's two outputs, among the `outputs` of the factor. Only `count` from there exist.
template <class T, class Reader, int Count, class Stages>
__device__ __forceinline__ void add_update(float (&sums)[Count], const ExqUpdate& update, Stages& ring, int expert,
                                           int outputs, int first, int count) {
  const int ranks = update.ranks;
  const T* const factor = static_cast<const T*>(update.factor) + int64_t(expert) * update.expert_stride;
  auto pair_at = [&](int at, bool exists) { return exists ? *reinterpret_cast<const uint32_t*>(factor + at) : 0; };
#pragma unroll
  for (float& sum : sums) pin(sum *= 1 / Reader::kUnit);
#pragma unroll 1
  for (int before = 0; before < ranks; before += kUpdateRanks, ring.move_on()) {
    uint32_t fragments[kUpdateRanks / 16][4];
#pragma unroll
    for (int eight = 0; eight < kUpdateRanks / 8; ++eight) {
      const int rank = before + 8 * eight + 2 * (lane_index() % 4);
      uint32_t* const own = fragments[eight / 2] + eight % 2 * 2;
      if constexpr (kTransposes<Reader>) {
        const uint32_t even = pair_at(rank * outputs + first, rank < ranks && count > 0);
        const uint32_t odd = pair_at((rank + 1) * outputs + first, rank < ranks && count > 0);
        own[0] = __byte_perm(even, odd, 0x5410), own[1] = __byte_perm(even, odd, 0x7632);
      } else {
        own[0] = pair_at(first * ranks + rank, rank < ranks && count > 0);
        own[1] = pair_at((first + 1) * ranks + rank, rank < ranks && count > 1);
      }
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
