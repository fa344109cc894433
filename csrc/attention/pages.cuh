// Finds, stores and loads a token's key and value in the pages of the KV cache. ExqPages describes their layout.
#pragma once

#include "attention/kv_entry.cuh"
#include "attention/exq_attention.h"

namespace exq {

__device__ inline int entry_bytes(int bits, int size) {
  return bits == 16 ? 2 * size : bits == 8 ? KvEntry<8>::bytes(size) : KvEntry<4>::bytes(size);
}

// Returns the layer's part of the page that holds a slot. `table` is the sequence's.
__device__ __forceinline__ char* page_of(const ExqPages& pages, int table, int slot) {
  return reinterpret_cast<char*>(pages.table[(table + (slot >> pages.page_shift)) * pages.table_stride]) + pages.offset;
}

// One kv head of one sequence, in one layer. Any 16 slots from a multiple of 16 on are adjacent.
class PagedHead {
 public:
  __device__ PagedHead(const ExqPages& pages, int table, int head, int entry_bytes)
      : pages_(pages), table_(table), head_(head), entry_bytes_(entry_bytes) {}

  __device__ __forceinline__ char* key(int slot) const {
    const int entry = (2 * head_ << pages_.page_shift) + (slot & (1 << pages_.page_shift) - 1);
    return page_of(pages_, table_, slot) + entry * entry_bytes_;
  }

  // Returns the bytes from a key to its value.
  __device__ int to_values() const { return entry_bytes_ << pages_.page_shift; }

 private:
  const ExqPages& pages_;
  const int table_, head_, entry_bytes_;
};

// One warp calls `store_head` or `load_head`. A head may have any size up to `Width`.

template <int Width, class T>
__device__ void store_head(char* entry, const T* head, int bits, int size) {
  Quad quads[ceil_div(Width, kQuadStride)];
#pragma unroll
  for (int at = 0; at < Width; at += kQuadStride) {
    const int own = at + 4 * lane_index();
    if (bits != 16) quads[at / kQuadStride] = read_quad(head + at, size - at);
    else if (own < size) vector_at<4>(reinterpret_cast<T*>(entry) + own) = vector_at<4>(head + own);
  }
  if (bits == 16) return;
  spread(quads, size);
  bits == 8 ? KvEntry<8>::write(entry, quads, size) : KvEntry<4>::write(entry, quads, size);
}

// The entry must be quantized.
template <int Width, class T>
__device__ void load_head(T* head, const char* entry, int bits, int size) {
  constexpr int kQuads = ceil_div(Width, kQuadStride);
  Quad quads[kQuads];
#pragma unroll
  for (int n = 0; n < kQuads; ++n)
    quads[n] = bits == 8 ? KvEntry<8>::read(entry, size, n) : KvEntry<4>::read(entry, size, n);
  spread(quads, size);
#pragma unroll
  for (int n = 0; n < kQuads; ++n) write_quad(head + kQuadStride * n, quads[n], size - kQuadStride * n);
}

}  // namespace exq
