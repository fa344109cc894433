// Finding a token's key and value in the pages. hf_exq/engine/pages.py hands them out.
#pragma once

#include "attention/kv_entry.cuh"
#include "attention/exq_attention.h"

namespace exq {

__device__ inline int entry_bytes(int bits, int size) {
  return bits == 16 ? 2 * size : bits == 8 ? KvEntry<8>::bytes(size) : KvEntry<4>::bytes(size);
}

// One kv head of one sequence, in one layer. Any 16 slots from a multiple of 16 on are adjacent.
class PagedHead {
 public:
  __device__ PagedHead(const ExqPages& pages, int table, int head, int entry_bytes)
      : pages_(pages), table_(table), head_(head), entry_bytes_(entry_bytes) {}

  __device__ __forceinline__ char* key(int slot) const {
    const uint64_t page = pages_.table[(table_ + (slot >> pages_.page_shift)) * pages_.table_stride];
    const int entry = (2 * head_ << pages_.page_shift) + (slot & (1 << pages_.page_shift) - 1);
    return reinterpret_cast<char*>(page) + pages_.offset + entry * entry_bytes_;
  }

  // From a key to its value.
  __device__ int to_values() const { return entry_bytes_ << pages_.page_shift; }

 private:
  const ExqPages& pages_;
  const int table_, head_, entry_bytes_;
};

// The next two are by one warp, and take any bits.

template <class T>
__device__ void store_head(char* entry, const T* head, int bits, int size) {
  if (bits == 16) {
    if (4 * lane_index() < size)
      vector_at<4>(reinterpret_cast<T*>(entry) + 4 * lane_index()) = vector_at<4>(head + 4 * lane_index());
    return;
  }
  const Quad quad = spread(read_quad(head, size), size);
  bits == 8 ? KvEntry<8>::write(entry, quad, size) : KvEntry<4>::write(entry, quad, size);
}

template <class T>
__device__ void load_head(T* head, const char* entry, int bits, int size) {
  if (bits == 16) return write_quad(head, read_quad(reinterpret_cast<const T*>(entry), size), size);
  write_quad(head, spread(bits == 8 ? KvEntry<8>::read(entry, size) : KvEntry<4>::read(entry, size), size), size);
}

}  // namespace exq
