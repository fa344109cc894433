// LoRA's term on PEFT's own tensors, in fp32: what its kernels share, and its share of the narrow matmul.
#pragma once

#include "record.cuh"

namespace exq {

constexpr int kSliceRanks = 4;

__device__ inline int element_bytes(int dtype) { return dtype == EXQ_F32 ? 4 : 2; }

__device__ inline bool applies_to(uint64_t rows, int64_t row) { return rows >> row % 64 & 1; }

__device__ inline const char* row_of_a(const ExqSlice& slice, int rank, int inputs) {
  return static_cast<const char*>(slice.a) + rank * inputs * element_bytes(slice.dtype);
}

__device__ inline const char* row_of_b(const ExqSlice& slice, int output) {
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

 private:
  Vector<uint32_t, N / 2> first_ = {}, second_ = {};
};

__device__ inline Loaded<8> read_a(const ExqSlice& slice, int rank, int inputs, int column) {
  Loaded<8> out;
  out.read_aligned(row_of_a(slice, rank, inputs) + column * element_bytes(slice.dtype), slice.dtype);
  return out;
}

__device__ inline Loaded<kSliceRanks> read_b(const ExqSlice& slice, int output) {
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

// A kernel before the matmul would cost more than the term itself. So the matmul's first blocks multiply by A in
// pieces of 512 columns, a warp each, before their own work, and every block collects the pieces after it.
constexpr int kPieceColumns = 512;

__device__ inline ExqSlice slice_at(const ExqMatmul& args, int at) {
  const ExqLowRank& low_rank = args.low_rank;
  const auto& part = low_rank.parts[(at >= low_rank.parts[1].first_slice) + (at >= low_rank.parts[2].first_slice)];
  if (!part.whole.a) return low_rank.slices[at];
  ExqSlice slice = part.whole;
  const int first = (at - part.first_slice) * kSliceRanks;
  slice.a = row_of_a(slice, first, args.inputs);
  slice.b = static_cast<const char*>(slice.b) + first * element_bytes(slice.dtype);
  slice.ranks = min(kSliceRanks, slice.ranks - first);
  return slice;
}

// One rank of A times 512 columns of x, for each row. A is read first, as it need not wait for x.
class Piece {
 public:
  __device__ __forceinline__ void read(const ExqMatmul& args, unsigned job) {
    const unsigned pieces = args.low_rank.pieces, piece = job % pieces, rank = job / pieces % kSliceRanks;
    const ExqSlice slice = slice_at(args, job / pieces / kSliceRanks);
    column_ = piece * kPieceColumns + 8 * lane_index();
    rows_ = rank < slice.ranks ? slice.rows : 0;
    dtype_ = slice.dtype, scale_ = slice.scale, bias_ = !slice.a;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = column_ + 256 * half;
      a_[half] = rows_ && !bias_ && column < args.inputs ? read_a(slice, rank, args.inputs, column) : Loaded<8>();
    }
  }

  template <class T>
  __device__ __forceinline__ void publish(const ExqMatmul& args, const T* x, int job) const {
#pragma unroll 1
    for (int row = 0; row < args.rows; ++row) {
      if (!(rows_ >> row & 1)) continue;
      float sum = bias_ && column_ == 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = column_ + 256 * half;
        const Vector<T, 8> values =
            column < args.inputs ? vector_at<8>(x + row * args.x_stride + column) : Vector<T, 8>{};
        const Vector<float, 8> weights = a_[half].widen(dtype_);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += weights.at[i] * to_float(values.at[i]);
      }
      sum = warp_reduce(sum, Add());
      if (lane_index() == 0) pieces_of(args.low_rank, row, 0, 0)[job] = tagged(args.low_rank, scale_ * sum);
    }
  }

 private:
  Loaded<8> a_[2];
  int column_ = 0, dtype_ = 0;
  uint32_t rows_ = 0;
  float scale_ = 0;
  bool bias_ = false;
};

// The pieces that fall to a warp.
struct Jobs {
  int first, end, step;

  __device__ Jobs(const ExqMatmul& args, int warp)
      : first(warp * args.low_rank.shrinking_blocks + blockIdx.x),
        end(blockIdx.x < args.low_rank.shrinking_blocks ? args.low_rank.slice_count * kSliceRanks * args.low_rank.pieces
                                                        : 0),
        step(args.warps * args.low_rank.shrinking_blocks) {}
};

// The warps of a tile share its slices, and this is warp `index` of `count`. A lane takes one output.
struct Expansion {
  int part, output, index, count;

  __device__ Expansion(const ExqMatmul& args, Tile tile, int index, int count)
      : part(tile.part),
        output(min(int(tile.index) * kTile + lane_index(), args.weights.parts[part].outputs - 1)),
        index(index),
        count(count) {}
};

// Ahead of `expand`, which cannot start until the tiled matmul has ended. By the warp that owns the tile.
__device__ __noinline__ inline void prefetch_b(const ExqMatmul& args, Tile tile) {
  const auto& part = args.low_rank.parts[tile.part];
  const int first = tile.index * kTile, end = min(first + kTile, args.weights.parts[tile.part].outputs);
  for (int i = lane_index(); i < part.slices; i += 32) {
    const ExqSlice slice = slice_at(args, part.first_slice + i);
    for (int output = first; output < end; ++output) prefetch_to_l2(row_of_b(slice, output));
  }
}

__device__ inline void prefetch_expansion(const ExqMatmul& args, Expansion expansion) {
  const auto& part = args.low_rank.parts[expansion.part];
#pragma unroll 1
  for (int i = expansion.index; i < part.slices; i += expansion.count) {
    prefetch_to_l2(row_of_b(slice_at(args, part.first_slice + i), expansion.output));
  }
}

template <class T>
__device__ __noinline__ void publish_slice(const ExqMatmul& args, const T* x, int at) {
  const int jobs = kSliceRanks * args.low_rank.pieces;
#pragma unroll 1
  for (int job = at * jobs; job < (at + 1) * jobs; ++job) {
    Piece piece;
    piece.read(args, job);
    piece.publish(args, x, job);
  }
  __syncwarp();
}

// Adds B times the low-rank values to the warp's own `sums`, which are rows of 32.
template <class T>
__device__ __forceinline__ void add_adapters(const ExqMatmul& args, const T* x, Expansion expansion, float* sums,
                                             int stride) {
  constexpr int kPatience = 32;
  const ExqLowRank& low_rank = args.low_rank;
  const auto& part = low_rank.parts[expansion.part];
  // The lanes cover every row and rank, and those left over share the pieces.
  const int rows = args.rows, sharing = rows == 1 ? 8 : rows == 2 ? 4 : 1;
  const int row = lane_index() / sharing / kSliceRanks, rank = lane_index() / sharing % kSliceRanks;
#pragma unroll 1
  for (int at = part.first_slice + expansion.index; at < part.first_slice + part.slices; at += expansion.count) {
    ExqSlice slice = slice_at(args, at);
    Loaded<kSliceRanks> b = read_b(slice, expansion.output);

    const volatile uint64_t* pieces = pieces_of(low_rank, row, at, rank);
    const int count = row < rows && rank < slice.ranks && applies_to(slice.rows, row) ? low_rank.pieces : 0;
    float value;
    for (int tries = 1;; ++tries) {
      bool missing = false;
      value = 0;
      for (int first = lane_index() % sharing; first < count; first += 4 * sharing) {
        uint64_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = first + sharing * i < count ? pieces[first + sharing * i] : tagged(low_rank, 0);
#pragma unroll
        for (uint64_t word : words) missing |= word >> 32 != low_rank.tag, value += __uint_as_float(word);
      }
      if (!__any_sync(kAllLanes, missing)) break;
      // The blocks that owe them may be waiting for this one's place, so it never waits for long.
      if (tries % kPatience == 0) {
        publish_slice(args, x, at);
        slice = slice_at(args, at), b = read_b(slice, expansion.output);  // so that neither needs a register meanwhile
      }
    }
    for (int distance = sharing / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);

    const Vector<float, kSliceRanks> weights = b.widen(slice.dtype);
#pragma unroll 1
    for (int to_row = 0; to_row < rows; ++to_row) {
      if (!applies_to(slice.rows, to_row)) continue;
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kSliceRanks; ++j)
        sum += weights.at[j] * __shfl_sync(kAllLanes, value, (to_row * kSliceRanks + j) * sharing);
      sums[to_row * stride + lane_index()] += sum;
    }
  }
}

}  // namespace exq
