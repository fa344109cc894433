// Stands in for csrc/common/hopper.cuh, following the PTX manual. It checks neither fences between proxies nor register
// counts, and a warp's products do not wait for the other three warps.
#pragma once
#define EXQ_HOPPER_CUH

#include <type_traits>

#include "cuda_runtime.h"

namespace emulator {

// The offset in the running block's shared memory, which must hold all the bytes.
int shared_offset(const void* pointer, int bytes, int alignment);

// Where the 128-byte swizzle puts an offset in shared memory.
inline int swizzled(int offset) { return offset ^ (offset >> 3 & 0x70); }

// `tma_bytes` is 0, unless the product sums over the rows of the TMA tiles.
void start_product(bool brain, float* sums, int rows, const uint32_t (&a)[4], int tma_offset, int tma_bytes);
void read_fragment(uint32_t (&a)[4], int tma_offset);
void finish_products(int pending);

}  // namespace emulator

namespace exq {

inline char* swizzle_aligned_shared() { return dynamic_shared(); }

// A barrier's state is kept outside shared memory. The bytes there only show whether it was overwritten.
struct Barrier {
  void reset(int arrivals);
  void arrive() { arrive_and_announce(0); }
  void arrive_and_announce(int bytes);
  void wait(int phase_parity);

  uint64_t mark;
};

void copy_bytes(void* to, const void* from, int bytes, Barrier& barrier);

constexpr int kTmaColumns = 64;

struct alignas(64) TmaMatrix {
  const uint16_t* first;
  int64_t rows, stride;
  int columns, tma_rows;
};

cudaError_t describe_tma_tiles(TmaMatrix& matrix, const void* first, int64_t rows, int columns, int64_t stride,
                               int tma_rows);
inline void prefetch_description(const TmaMatrix&) {}
void copy_tma_tile(void* to, const TmaMatrix& matrix, int row, int column, Barrier& barrier);

constexpr int kWarpgroupThreads = 128;

void meet_warpgroup(int warpgroup);

template <int Count>
void keep_registers() {
  static_assert(Count % 8 == 0 && Count >= 24 && Count <= 256);
  __syncwarp();
}

template <int Count>
void take_registers() {
  keep_registers<Count>();
}

// A selector's fourth bit would spread the byte's sign.
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  if (selector & 0x8888) __builtin_trap();
  return __byte_perm(low, high, selector);
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return word & mask | bits; }
inline float quick_exp2(float x) { return exp2f(x); }
inline void pin(uint32_t&) {}
inline void pin(float&) {}
void begin_products();
void commit_products();

template <int Pending>
void wait_for_products() {
  emulator::finish_products(Pending);
}

struct TmaColumns {
  explicit TmaColumns(const void* tma_tile) : offset(emulator::shared_offset(tma_tile, 0, 16)) {}
  TmaColumns operator+(int bytes) const { return TmaColumns(dynamic_shared() + offset + bytes); }

  int offset, tma_bytes = 0;
};

struct TmaRows {
  TmaRows(const void* tma_tile, int tma_bytes)
      : offset(emulator::shared_offset(tma_tile, 0, 1024)), tma_bytes(tma_bytes) {}
  TmaRows operator+(int bytes) const { return TmaRows(dynamic_shared() + offset + bytes, tma_bytes); }

  int offset, tma_bytes;
};

template <class T, int Sums, class Operand>
void add_product(float (&sum)[Sums], const uint32_t (&a)[4], Operand b) {
  static_assert(Sums % 4 == 0 && Sums <= 128);
  emulator::start_product(std::is_same_v<T, BF16>, sum, 2 * Sums, a, b.offset, b.tma_bytes);
}

template <class T, int Sums>
void add_product(float (&sum)[Sums], TmaColumns a, TmaColumns b, bool is_first) {
  uint32_t fragment[4];
  emulator::read_fragment(fragment, a.offset);
  if (is_first) memset(sum, 0, sizeof sum);
  add_product<T>(sum, fragment, b);
}

}  // namespace exq
