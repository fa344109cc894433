// What the kernels for LoRA's thin products share: finding a block's slice, reading x under dropout, and fragments.
#pragma once

#include "common/random.cuh"
#include "experts/choices.cuh"
#include "training/exq_training.h"

namespace exq::slices {

constexpr int kWarps = 8;
constexpr int kColumns = 64;  // A warp takes 16 rows of this many columns at a time.

using Eight = Vector<uint32_t, 4>;  // adjacent 16-bit values

// Returns the slice that has unit `number`, which becomes the unit's number in that slice.
template <class Units>
__device__ const ExqRankSlice& slice_of(const ExqThinProducts& args, unsigned& number, Units units) {
  int index = 0;
  while (number >= units(args.slices[index])) number -= units(args.slices[index++]);
  return args.slices[index];
}

template <class Units>
unsigned count_units(const ExqThinProducts& args, Units units) {
  unsigned count = 0;
  for (int i = 0; i < args.count; ++i) count += units(args.slices[i]);
  return count;
}

inline int most_ranks(const ExqThinProducts& args) {
  int most = 0;
  for (int i = 0; i < args.count; ++i) most = max(most, args.slices[i].ranks);
  return most;
}

inline bool drops(const ExqThinProducts& args) {
  for (int i = 0; i < args.count; ++i) {
    if (args.slices[i].rate) return true;
  }
  return false;
}

template <class T>
__device__ Eight read_eight(const T* from, bool exists) {
  return exists ? vector_at<4>(reinterpret_cast<const uint32_t*>(from)) : Eight{};
}

template <class T>
__device__ uint32_t read_pair(const T* from, bool exists) {
  return exists ? *reinterpret_cast<const uint32_t*>(from) : 0;
}

// Returns 16 random bits for each of 8 columns. They depend only on the seed, the stream, the row and the column.
__device__ inline Vector<uint64_t, 2> dropout_bits(const ExqThinProducts& args, const ExqRankSlice& slice, int row,
                                                   int column) {
  const uint64_t seed = split_mix(split_mix(*args.seed, args.first_row + row), slice.stream);
  return {split_mix(seed, column), split_mix(seed, column + 4)};
}

__device__ inline bool is_kept(const ExqRankSlice& slice, Vector<uint64_t, 2> bits, int i) {
  return uint16_t(bits.at[i / 4] >> 16 * (i % 4)) >= slice.rate;
}

__device__ inline void drop(Eight& values, const ExqThinProducts& args, const ExqRankSlice& slice, int row,
                            int column) {
  const Vector<uint64_t, 2> bits = dropout_bits(args, slice, row, column);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    values.at[i] &= (is_kept(slice, bits, 2 * i) ? 0xffff : 0) | (is_kept(slice, bits, 2 * i + 1) ? 0xffff0000 : 0);
}

// Lane 4q + t has rows 4t..4t+3 at columns 8q..8q+7. This adds `a` times those 16 rows, where the k of an mma runs
// through each lane's four in turn. Sum [j][r] is then of a's row q + 8 (r / 2), and of column 16t + 8 (r % 2) + j.
template <class T>
__device__ __forceinline__ void add_times_rows(float (&sums)[8][4], const uint32_t (&a)[4], const Eight (&rows)[4]) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const uint32_t halves = j % 2 ? 0x7632 : 0x5410;
    T::mma(sums[j], a, __byte_perm(rows[0].at[j / 2], rows[1].at[j / 2], halves),
           __byte_perm(rows[2].at[j / 2], rows[3].at[j / 2], halves));
  }
}

}  // namespace exq::slices
