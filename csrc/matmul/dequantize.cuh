// Writes packed weights as a dense row-major matrix, for cuBLAS and `dequantize()`. A warp takes one stage of one tile.
#pragma once

#include "matmul/record.cuh"

namespace exq {
namespace {

constexpr int kWarps = 4;

// A lane's 8 values of a chunk, in the output's dtype.
template <class Out>
using Eight = Vector<std::conditional_t<std::is_same_v<Out, float>, float2, uint32_t>, 4>;

template <class Out>
__device__ __forceinline__ Eight<Out> narrowed(const Vector<float2, 4>& wide) {
  Eight<Out> pairs;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if constexpr (std::is_same_v<Out, float>) pairs.at[j] = wide.at[j];
    else pairs.at[j] = Out::narrow(wide.at[j].x, wide.at[j].y);
  }
  return pairs;
}

// `Values` reads a lane's part of a stage, and gives the 8 weights of one of its outputs in a chunk.
template <class Out, class Values>
__global__ void __launch_bounds__(32 * kWarps) dequantize(const __grid_constant__ ExqDequantize args) {
  const ExqWeights& weights = args.weights;
  const int stage = blockIdx.x * kWarps + warp_index(), quad = lane_index() / 4;
  const Tile tile(weights, blockIdx.y, false);
  const int first_output = int(tile.index) * kTile,
            first_row = weights.parts[tile.part].first_output + first_output - args.first;
  if (stage >= weights.stages || first_row + kTile <= 0 || first_row >= args.count) return wait_for_previous_kernel();

  const Values values(weights, tile.codes(weights), stage);
  wait_for_previous_kernel();

  // One output of each quad at a time goes through shared memory, so that a store fills whole lines.
  constexpr int kEights = kStage / 8;
  __shared__ Eight<Out> staged[kWarps][8][kEights + 4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      staged[warp_index()][quad][4 * chunk + lane_index() % 4] = narrowed<Out>(values.at(chunk, i));
    __syncwarp();
#pragma unroll
    for (int from_quad = lane_index() / kEights; from_quad < 8; from_quad += 32 / kEights) {
      const int in_tile = 4 * from_quad + i, row = first_row + in_tile;
      if (row < 0 || row >= args.count || first_output + in_tile >= weights.parts[tile.part].outputs) continue;
      static_cast<Eight<Out>*>(args.out)[(int64_t(row) * weights.stages + stage) * kEights + lane_index() % kEights] =
          staged[warp_index()][from_quad][lane_index() % kEights];
    }
    __syncwarp();
  }
}

// The same with a LoRA merged in, which the tensor cores add to a chunk at a time. Rows q and q + 8 of an mma are two
// of the lane's outputs, and its k runs through each lane's four ranks in turn.
template <class T, class Values>
__global__ void __launch_bounds__(32 * kWarps, 4) merge(const __grid_constant__ ExqDequantize args) {
  const ExqWeights& weights = args.weights;
  const int stage = blockIdx.x * kWarps + warp_index(), quad = lane_index() / 4, four = 4 * (lane_index() % 4);
  const Tile tile(weights, blockIdx.y, false);
  const ExqWeight& part = weights.parts[tile.part];
  const int first_output = int(tile.index) * kTile, first_row = part.first_output + first_output - args.first;
  wait_for_previous_kernel();
  if (stage >= weights.stages || first_row + kTile <= 0 || first_row >= args.count) return;
  const Values values(weights, tile.codes(weights), stage);
  const T* const b = static_cast<const T*>(args.b.factor) + part.first_output + first_output + 4 * quad;
  __shared__ Eight<T> staged[kWarps][kTile][8 + 4];

#pragma unroll
  for (int half = 0; half < kChunks; half += 2) {
    float sums[2][2][4][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Vector<float2, 4> wide = values.at(half + i / 4, i % 4);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[i / 4][i / 2 % 2][j][i % 2 * 2] = wide.at[j].x, sums[i / 4][i / 2 % 2][j][i % 2 * 2 + 1] = wide.at[j].y;
    }
#pragma unroll 1
    for (int rank = four; rank - four < args.a.ranks; rank += 16) {
      Vector<uint32_t, 2> of_rank[4] = {};
      uint32_t any = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (rank < args.a.ranks && first_output + 4 * quad < part.outputs)
          of_rank[i] = vector_at<2>(reinterpret_cast<const uint32_t*>(b + (rank + i) * args.b.rank_stride));
        any |= of_rank[i].at[0] | of_rank[i].at[1];
      }
      if (!__any_sync(kAllLanes, any)) continue;  // These ranks belong to another part.
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const int column = stage * kStage + (half + chunk) * kChunk + quad / 2 * 8;
        const T* const a = static_cast<const T*>(args.a.factor) + rank * args.a.rank_stride + column;
        Eight<T> rows[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (rank < args.a.ranks && column < args.a.rank_stride)
            rows[i] = vector_at<4>(reinterpret_cast<const uint32_t*>(a + i * args.a.rank_stride));
        }
        const uint32_t own = quad % 2 ? 0x7632 : 0x5410;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int pair = i / 4, j = i % 4;
          const uint32_t left[4] = {__byte_perm(of_rank[0].at[pair], of_rank[1].at[pair], 0x5410),
                                    __byte_perm(of_rank[0].at[pair], of_rank[1].at[pair], 0x7632),
                                    __byte_perm(of_rank[2].at[pair], of_rank[3].at[pair], 0x5410),
                                    __byte_perm(of_rank[2].at[pair], of_rank[3].at[pair], 0x7632)};
          T::mma(sums[chunk][pair][j], left, __byte_perm(rows[0].at[j], rows[1].at[j], own),
                 __byte_perm(rows[2].at[j], rows[3].at[j], own));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Eight<T> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        pairs.at[j] = T::narrow(sums[i / 4][i / 2 % 2][j][i % 2 * 2], sums[i / 4][i / 2 % 2][j][i % 2 * 2 + 1]);
      staged[warp_index()][i % 4 * 8 + quad][i / 4 * 4 + lane_index() % 4] = pairs;
    }
    __syncwarp();
#pragma unroll
    for (int from = lane_index() / 8; from < kTile; from += 4) {
      const int in_tile = from % 8 * 4 + from / 8, row = first_row + in_tile;
      if (row < 0 || row >= args.count || first_output + in_tile >= part.outputs) continue;
      static_cast<Eight<T>*>(
          args.out)[(int64_t(row) * weights.stages + stage) * (kStage / 8) + 4 * half + lane_index() % 8] =
          staged[warp_index()][from][lane_index() % 8];
    }
    __syncwarp();
  }
}

// Looks up rows of an embedding. A warp decodes a stage of its row's tile, and the quad that has the row writes it.
template <class Out, class Values>
__global__ void __launch_bounds__(32 * kWarps) embed(const __grid_constant__ ExqDequantize args) {
  const ExqWeights& weights = args.weights;
  const int stage = blockIdx.y * kWarps + warp_index();
  wait_for_previous_kernel();
  if (stage >= weights.stages) return;
  const bool exists = uint64_t(args.ids[blockIdx.x]) < uint64_t(weights.parts[0].outputs);
  const int id = exists ? args.ids[blockIdx.x] : 0;
  const Values values(weights, Tile(weights, id / kTile, false).codes(weights), stage);
  auto* const out = static_cast<Eight<Out>*>(args.out) + (int64_t(blockIdx.x) * weights.stages + stage) * (kStage / 8);
#pragma unroll
  for (int i = 0; i < 4 * kChunks; ++i) {
    if (i / kChunks != id % 4) continue;
    Vector<float2, 4> wide = values.at(i % kChunks, i / kChunks);
    if (!exists) memset(&wide, 0xff, sizeof wide);
    if (lane_index() / 4 == id % kTile / 4) out[4 * (i % kChunks) + lane_index() % 4] = narrowed<Out>(wide);
  }
}

template <class Values>
cudaError_t launch_dequantize(const ExqQueue& queue, const ExqDequantize& args) {
  const Grid grid{dim3(ceil_div(args.weights.stages, kWarps), args.weights.tiles), 32 * kWarps};
  if (args.a.ranks)
    return with_dtype(args.dtype,
                      [&](auto out) { return launch<merge<decltype(out), Values>, 70>(queue, grid, args); });
  auto run = [&](auto out) {
    if (args.ids)
      return launch<embed<decltype(out), Values>>(queue, {dim3(args.count, grid.blocks.x), 32 * kWarps}, args);
    return launch<dequantize<decltype(out), Values>, kAllShared>(queue, grid, args);
  };
  return args.dtype == EXQ_F32 ? run(float()) : with_dtype(args.dtype, run);
}

}  // namespace
}  // namespace exq
