// Where a latent's values are: in a page, and in the scratch that passes between the kernels.
#pragma once

#include "attention/pages.cuh"
#include "common/launch.cuh"
#include "latent/exq_latent.h"

namespace exq::latent {

// Folded queries and means are interleaved. In each 32 values, pair t of eight n is swapped with pair n of eight t. So
// the four pairs that a lane has of an mma's operand or result are 16 adjacent bytes.
__device__ inline int interleaved(int at) { return (at & ~30) | (at >> 2 & 6) | (at << 2 & 24); }

// A token's entry of `width` values.
template <class T>
class Entry {
 public:
  // `first` is where the entry's first half is, which PagedHead calls its key.
  __device__ Entry(const ExqPages& pages, char* first, int width)
      : first_(reinterpret_cast<T*>(first)), half_(width / 2), gap_((half_ << pages.page_shift) - half_) {}

  __device__ T* at(int value) const { return first_ + value + (value < half_ ? 0 : gap_); }

 private:
  T* const first_;
  const int half_, gap_;
};

}  // namespace exq::latent
