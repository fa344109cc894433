// The instructions of ptx.cuh that keep state or involve a whole warp.
#include "block.h"

namespace exq {

using namespace emulator;

char* dynamic_shared() { return block.shared; }

// A copy spoils its target at once and lands as late as it may, which exposes a missing wait on either side.
void copy_async(void* to, const void* from, bool present) {
  if ((uintptr_t(to) | uintptr_t(from)) % 16) fail("misaligned copy");
  memset(to, 0xff, 16);
  me().copies.push_back({to, present ? from : nullptr, me().commits});
}

void commit_copies() { ++me().commits; }

void wait_for_copies(int pending) {
  auto& copies = me().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commit < me().commits - pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

// The fragment layouts of mma.m16n8k16, from the PTX manual.
void emulate_mma(float2 (*widen)(uint32_t), float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Warp& warp = my_warp();
  const unsigned round = warp.barrier.round;
  const uint32_t mine[] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto lanes = reinterpret_cast<const uint32_t (*)[8]>(share_with_warp(mine, sizeof mine));
  auto& product = warp.products[round % 2];
  if (warp.multiplied_round != round) {
    warp.multiplied_round = round;
    float left[16][16], right[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      for (int r = 0; r < 6; ++r) {
        const float2 pair = widen(lanes[lane][r]);
        const int k = 2 * (lane % 4) + 8 * (r < 4 ? r / 2 : r - 4), index = lane / 4 + (r < 4 ? 8 * (r % 2) : 0);
        if (r < 4) left[index][k] = pair.x, left[index][k + 1] = pair.y;
        else right[k][index] = pair.x, right[k + 1][index] = pair.y;
      }
    }
    for (int m = 0; m < 16; ++m) {
      float row[8] = {};
      for (int k = 0; k < 16; ++k)
        for (int n = 0; n < 8; ++n) row[n] += left[m][k] * right[k][n];
      memcpy(product[m], row, sizeof row);
    }
  }
  const int lane = threadIdx.x % 32;
  for (int r = 0; r < 4; ++r) sum[r] += product[lane / 4 + 8 * (r / 2)][2 * (lane % 4) + r % 2];
}

}  // namespace exq
