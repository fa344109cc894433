// LoRA's term inside the narrow matmul.
//
// For up to four rows, a kernel before the matmul would cost more than the term itself. So the matmul's first blocks
// multiply by A in pieces of 512 columns, a warp each, before their own work, and every block collects the pieces
// after it. With more rows `shrink` has run.
#pragma once

#include "lora/lora.cuh"

namespace exq {

constexpr int kPieceColumns = EXQ_PIECE_COLUMNS;

// One rank of A times 512 columns of x, for each row. A is read first, as it need not wait for x.
template <bool MayMix>
class Piece {
 public:
  __device__ __forceinline__ void read(const ExqMatmul& args, unsigned job) {
    const Place place(args, job);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = place.column + 256 * half;
      const bool exists = place.rank < place.slice.ranks && place.slice.a && column < args.inputs;
      a_[half] = exists ? read_a(place.slice, place.rank, args.inputs, column) : Loaded<8>();
    }
  }

  template <class T>
  __device__ __forceinline__ void publish(const ExqMatmul& args, const T* x, unsigned job) const {
    const Place place(args, job);  // anew, as there are no registers to keep it in
#pragma unroll 1
    for (int row = 0; row < args.rows; ++row) {
      if (place.rank >= place.slice.ranks || !applies_to(place.slice.rows, row)) continue;
      float sum = !place.slice.a && place.column == 0;
      Vector<T, 8> values[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = place.column + 256 * half;
        if (column < args.inputs) values[half] = vector_at<8>(x + row * args.x_stride + column);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) sum += a_[half].dot(values[half], place.slice.dtype);
      sum = warp_reduce(sum, Add());
      if (lane_index() == 0) pieces_of(args.low_rank, row, 0, 0)[job] = tagged(args.low_rank, place.slice.scale * sum);
    }
  }

 private:
  struct Place {
    Slice slice;
    int rank, column;

    __device__ __forceinline__ Place(const ExqMatmul& args, unsigned job)
        : slice(slice_at<MayMix>(args.low_rank, args.inputs, job / args.low_rank.pieces / kSliceRanks)),
          rank(job / args.low_rank.pieces % kSliceRanks),
          column(job % args.low_rank.pieces * kPieceColumns + 8 * lane_index()) {}
  };

  Loaded<8> a_[2];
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

// A tile's rows of B are adjacent, so a slice asks for its share of their bytes and not for its own columns.
template <bool MayMix>
__device__ void prefetch_b(const ExqMatmul& args, Tile tile, int warp, int warps) {
  const int first = tile.index * kTile, rows = min(kTile, args.weights.parts[tile.part].outputs - first);
#pragma unroll 1
  for (int index = warp; index < slices_in_use<MayMix>(args.low_rank, tile.part); index += warps) {
    const Slice slice = slice_of<MayMix>(args.low_rank, args.inputs, tile.part, index);
    const int element = slice.first_rank * (rows - 1) + min(lane_index(), rows - 1) * slice.ranks;
    if (!MayMix || slice.ranks) prefetch_to_l2(row_of_b(slice, first) + element * element_bytes(slice.dtype));
  }
}

// Four slices of a tile's B. Lane 4q + t has slice t at outputs 4q..4q+3.
template <bool MayMix>
class Expander {
 public:
  __device__ __forceinline__ Expander(const ExqMatmul& args, Tile tile, int first_slice) {
    const auto& part = args.low_rank.parts[tile.part];
    const int index = min(first_slice + lane_index() % 4, part.slices - 1);
    const Slice slice = slice_of<MayMix>(args.low_rank, args.inputs, tile.part, index);
    at_ = part.first_slice + index, ranks_ = slice.ranks, dtype_ = slice.dtype;
    rows_ = first_slice + lane_index() % 4 < part.slices ? slice.rows & ((1 << args.rows) - 1) : 0;
    const int first = tile.index * kTile + lane_index() / 4 * 4, last = args.weights.parts[tile.part].outputs - 1;
    const bool aligned = ranks_ == kSliceRanks && (uintptr_t(slice.b) | 2 * slice.b_stride) % 8 == 0;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < 4; ++i) b_[i].read_aligned(row_of_b(slice, min(first + i, last)), dtype_);
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i)
        b_[0] = b_[1], b_[1] = b_[2], b_[2] = b_[3], b_[3] = read_b(slice, min(first + i, last));
    }
  }

  // Those that any of the four applies to.
  __device__ uint32_t rows() const {
    return warp_reduce<4>(rows_, [](uint32_t a, uint32_t b) { return a | b; });
  }

  // Of the lane's slice. What does not exist is a zero, with the tag.
  __device__ __forceinline__ Vector<uint64_t, kSliceRanks> read_values(const ExqLowRank& low_rank, int row,
                                                                       int piece) const {
    const int ranks = rows_ >> row & 1 && piece < low_rank.pieces ? ranks_ : 0;
    const volatile uint64_t* first = pieces_of(low_rank, row, at_, 0) + piece;
    Vector<uint64_t, kSliceRanks> words;
#pragma unroll
    for (int j = 0; j < kSliceRanks; ++j) words.at[j] = j < ranks ? first[j * low_rank.pieces] : tagged(low_rank, 0);
    return words;
  }

  using Weights = Vector<Vector<float, kSliceRanks>, 4>;

  __device__ __forceinline__ Weights widen() const {
    return {b_[0].widen(dtype_), b_[1].widen(dtype_), b_[2].widen(dtype_), b_[3].widen(dtype_)};
  }

  // B times a row's values, over the four slices, at the output that has the lane's index.
  __device__ __forceinline__ float multiply(const Weights& b, Vector<float, kSliceRanks> values, int row) const {
    float sums[4] = {};
    if (rows_ >> row & 1) {  // another row's adapter may hold a NaN
#pragma unroll
      for (int i = 0; i < 4 * kSliceRanks; ++i) sums[i % 4] += b.at[i % 4].at[i / 4] * values.at[i / 4];
    }
    auto trade = [](float first, float second, int distance) {
      const bool keeps_second = lane_index() & distance;
      return (keeps_second ? second : first) + __shfl_xor_sync(kAllLanes, keeps_second ? first : second, distance);
    };
    const float low = trade(sums[0], sums[1], 1), high = trade(sums[2], sums[3], 1);
    return trade(low, high, 2);
  }

 private:
  Loaded<kSliceRanks> b_[4];
  uint32_t rows_ = 0;
  int at_ = 0, ranks_ = 0, dtype_ = 0;
};

// The next two add a tile's term to `sums`, which are the warp's own rows of 32. It is `warp` of the tile's `warps`.

template <bool MayMix, int RowTiles>
__device__ __forceinline__ void add_whole_values(const ExqMatmul& args, Tile tile, int warp, int warps, float* sums,
                                                 int stride) {
#pragma unroll 1
  for (int first = 4 * warp; first < slices_in_use<MayMix>(args.low_rank, tile.part); first += 4 * warps) {
    const Expander<MayMix> expander(args, tile, first);
    Vector<uint64_t, kSliceRanks> words[RowTiles];
#pragma unroll
    for (int i = 0; i < RowTiles; ++i) words[i] = expander.read_values(args.low_rank, 8 * i + lane_index() / 4, 0);
    const auto b = expander.widen();
    const uint32_t rows = expander.rows();
#pragma unroll 1
    for (uint32_t left = (rows | rows >> 8) & 255; left; left &= left - 1) {
      const int row = __ffs(left) - 1;
      float terms[RowTiles];
#pragma unroll
      for (int i = 0; i < RowTiles; ++i) {
        Vector<float, kSliceRanks> values;
#pragma unroll
        for (int j = 0; j < kSliceRanks; ++j)
          values.at[j] = __shfl_sync(kAllLanes, __uint_as_float(words[i].at[j]), 4 * row + lane_index() % 4);
        terms[i] = expander.multiply(b, values, 8 * i + row);
      }
#pragma unroll
      for (int i = 0; i < RowTiles; ++i) {
        if (8 * i + row < args.rows) sums[(8 * i + row) * stride + lane_index()] += terms[i];
      }
    }
  }
}

// A warp takes 8 pieces of four slices for one row. False if they do not come.
template <bool MayMix>
__device__ __forceinline__ bool add_pieces(const ExqMatmul& args, Tile tile, int first_slice, int first_piece, int row,
                                           float* sums) {
  constexpr int kPatience = 32;
  const Expander<MayMix> expander(args, tile, first_slice);
#pragma unroll 1
  for (int tries = 0; tries < kPatience; ++tries) {
    const Vector<uint64_t, kSliceRanks> words =
        expander.read_values(args.low_rank, row, first_piece + lane_index() / 4);
    bool missing = false;
#pragma unroll
    for (uint64_t word : words.at) missing |= word >> 32 != args.low_rank.tag;
    if (__any_sync(kAllLanes, missing)) continue;
    Vector<float, kSliceRanks> values;
#pragma unroll
    for (int j = 0; j < kSliceRanks; ++j) {
      values.at[j] = __uint_as_float(words.at[j]);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        values.at[j] += __shfl_xor_sync(kAllLanes, values.at[j], distance);
    }
    sums[lane_index()] += expander.multiply(expander.widen(), values, row);
    return true;
  }
  return false;
}

template <bool MayMix, class T>
__device__ __forceinline__ void add_pieced_values(const ExqMatmul& args, const T* x, Tile tile, int warp, int warps,
                                                  float* sums, int stride) {
  const auto& part = args.low_rank.parts[tile.part];
  const unsigned pieces = args.low_rank.pieces, rows = args.rows;
  const unsigned groups = (slices_in_use<MayMix>(args.low_rank, tile.part) + 3) / 4;
#pragma unroll 1
  for (unsigned item = warp; item < groups * rows * ((pieces + 7) / 8);) {
    const unsigned row = item % rows, rest = item / rows, first_slice = rest % groups * 4,
                   first_piece = rest / groups * 8;
    if (add_pieces<MayMix>(args, tile, first_slice, first_piece, row, sums + row * stride)) {
      item += warps;
      continue;
    }
    // The blocks that owe them may be waiting for this one's place, so it computes them itself.
    const int first_rank = (part.first_slice + first_slice) * kSliceRanks,
              ranks = min(4, int(part.slices - first_slice)) * kSliceRanks;
#pragma unroll 1
    for (int i = 0; i < 8 * ranks; ++i) {
      if (first_piece + i % 8 >= pieces) continue;
      const int job = (first_rank + i / 8) * pieces + first_piece + i % 8;
      Piece<MayMix> piece;
      piece.read(args, job);
      piece.publish(args, x, job);
    }
    __syncwarp();
  }
}

}  // namespace exq
