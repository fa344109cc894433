// LoRA's term on PEFT's own tensors, in fp32: what its kernels share.
#pragma once

#include "matmul/record.cuh"

namespace exq {

constexpr int kSliceRanks = EXQ_SLICE_RANKS;
constexpr int kMixRows = EXQ_MIX_ROWS;

// Up to four ranks of one LoRA on one weight.
struct Slice {
  const void* a;  // null stands for an input of 1, which makes `b` a bias
  const void* b;
  uint32_t rows;  // those of its row block that it applies to; none if it has no ranks
  int b_stride, first_rank, ranks, dtype;
  float scale;
};

__device__ inline int element_bytes(int dtype) { return dtype == EXQ_F32 ? 4 : 2; }

__device__ inline bool applies_to(uint32_t rows, int64_t row) { return rows >> row % kMixRows & 1; }

__device__ inline const char* row_of_a(const Slice& slice, int rank, int inputs) {
  return static_cast<const char*>(slice.a) + rank * inputs * element_bytes(slice.dtype);
}

__device__ inline const char* row_of_b(const Slice& slice, int output) {
  return static_cast<const char*>(slice.b) + int64_t(output) * slice.b_stride * element_bytes(slice.dtype);
}

// `N` adjacent values of an adapter. The bits stay as loaded until used, so that several loads can be under way.
template <int N>
class Loaded {
 public:
  __device__ void read_aligned(const char* from, int dtype) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(from);
    first_ = vector_at<N / 2>(words);
    if (dtype == EXQ_F32) second_ = vector_at<N / 2>(words + N / 2);
  }

  __device__ void read(const char* from, int count, int dtype) {
    if (count == N && reinterpret_cast<uintptr_t>(from) % sizeof(first_) == 0) return read_aligned(from, dtype);
    const int halves = count * element_bytes(dtype) / 2;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (i < halves)
        (i < N ? first_ : second_).at[i % N / 2] |= uint32_t(reinterpret_cast<const uint16_t*>(from)[i]) << i % 2 * 16;
    }
  }

  __device__ Vector<float, N> widen(int dtype) const {
    Vector<float, N> out;
    auto from_pairs = [&](auto widen_pair) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        out.at[2 * i] = widen_pair(first_.at[i]).x, out.at[2 * i + 1] = widen_pair(first_.at[i]).y;
    };
    if (dtype == EXQ_F32) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        out.at[i] = __uint_as_float(first_.at[i]), out.at[N / 2 + i] = __uint_as_float(second_.at[i]);
    } else if (dtype == EXQ_F16) {
      from_pairs([](uint32_t pair) { return F16::widen(pair); });
    } else {
      from_pairs([](uint32_t pair) { return BF16::widen(pair); });
    }
    return out;
  }

  // Without widening them all first, which would take as many registers again.
  template <class T>
  __device__ __forceinline__ float dot(Vector<T, N> values, int dtype) const {
    uint32_t pairs[N / 2];
    memcpy(pairs, &values, sizeof pairs);
    float sum = 0;
    auto add = [&](auto pair_at) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        sum = fmaf(pair_at(i).y, T::widen(pairs[i]).y, fmaf(pair_at(i).x, T::widen(pairs[i]).x, sum));
    };
    auto whole = [&](int i) { return __uint_as_float(i < N / 2 ? first_.at[i] : second_.at[i - N / 2]); };
    if (dtype == EXQ_F32) add([&](int i) { return float2{whole(2 * i), whole(2 * i + 1)}; });
    else if (dtype == EXQ_F16) add([&](int i) { return F16::widen(first_.at[i]); });
    else add([&](int i) { return BF16::widen(first_.at[i]); });
    return sum;
  }

 private:
  Vector<uint32_t, N / 2> first_ = {}, second_ = {};
};

__device__ inline Loaded<8> read_a(const Slice& slice, int rank, int inputs, int column) {
  Loaded<8> out;
  out.read_aligned(row_of_a(slice, rank, inputs) + column * element_bytes(slice.dtype), slice.dtype);
  return out;
}

__device__ inline Loaded<kSliceRanks> read_b(const Slice& slice, int output) {
  Loaded<kSliceRanks> out;
  out.read(row_of_b(slice, output), slice.ranks, slice.dtype);
  return out;
}

// A low-rank value is one word with its tag, so it needs no fence: whoever sees the tag sees the value.
__device__ inline volatile uint64_t* pieces_of(const ExqLowRank& low_rank, int64_t row, int slice, int rank) {
  return low_rank.values + ((row * low_rank.slice_count + slice) * kSliceRanks + rank) * low_rank.pieces;
}

__device__ inline uint64_t tagged(const ExqLowRank& low_rank, float value) {
  return uint64_t(low_rank.tag) << 32 | __float_as_uint(value);
}

// How many of a part's slices a row block uses. Unless `MayMix`, this and the next two leave out the code for a mix.
template <bool MayMix = true>
__device__ inline int slices_in_use(const ExqLowRank& low_rank, int part, int row_block = 0) {
  const int slices = low_rank.parts[part].slices;
  return MayMix && low_rank.mix ? min(slices, int(low_rank.mix[row_block * (1 + low_rank.mix_slices)].rows)) : slices;
}

__device__ __forceinline__ Slice cut(const ExqLora& lora, int first_rank, uint32_t rows, int inputs) {
  const int bytes = element_bytes(lora.dtype), ranks = max(0, min(kSliceRanks, lora.rank - first_rank));
  return {static_cast<const char*>(lora.a) + first_rank * inputs * bytes,
          static_cast<const char*>(lora.b) + first_rank * bytes,
          rows,
          lora.rank,
          first_rank,
          ranks,
          lora.dtype,
          lora.scale};
}

// Slice `index` of a part.
template <bool MayMix = true>
__device__ __forceinline__ Slice slice_of(const ExqLowRank& low_rank, int inputs, int part, int index,
                                          int row_block = 0) {
  if (!MayMix || !low_rank.mix) return cut(low_rank.parts[part].only, index * kSliceRanks, (1 << kMixRows) - 1, inputs);
  const uint2 words = reinterpret_cast<const uint2*>(low_rank.mix)[row_block * (1 + low_rank.mix_slices) + 1 + index];
  ExqSlice use;
  memcpy(&use, &words, sizeof use);
  const ExqLora lora = low_rank.parts[part].slots[use.slot];
  Slice slice = cut(lora, use.first_rank, use.rows, inputs);
  if (use.first_rank < 0) slice = {nullptr, lora.bias, use.rows, 1, 0, lora.bias != nullptr, lora.dtype, lora.scale};
  if (!slice.ranks || !slice.rows) slice.ranks = slice.rows = 0;
  return slice;
}

// Slice `at` of all parts.
template <bool MayMix = true>
__device__ __forceinline__ Slice slice_at(const ExqLowRank& low_rank, int inputs, int at, int row_block = 0) {
  const int part = (at >= low_rank.parts[1].first_slice) + (at >= low_rank.parts[2].first_slice);
  return slice_of<MayMix>(low_rank, inputs, part, at - low_rank.parts[part].first_slice, row_block);
}

}  // namespace exq
