// x @ weight.T for more than 16 rows on sm_90a. record.cuh describes the layout.
//
// Weights pass through registers into wgmma, whose other operand is a stage of activations in shared memory. Up to four
// warpgroups multiply, and one more fetches. Blocks are persistent: each takes one output tile after another.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/hopper_output.cuh"
#include "matmul/hopper_update.cuh"

namespace exq {
namespace {

struct Arguments {
  TmaMatrix x, low;
  ExqMatmul matmul;
  ExqWeights stored;  // only for a transposed reader
};

// Only the first split adds the update.
template <int Rows>
__device__ int update_ranks(const ExqMatmul& args, const OutputTile<Rows>& output_tile) {
  return output_tile.split ? 0 : args.update.ranks;
}

template <class Reader, class Matmul>
__device__ Reader make_reader(const Matmul& args, const ExqWeights& stored, int warp) {
  if constexpr (kTransposes<Reader>) return Reader(stored, warp, args.warps / 2, args.weights.stage_bytes);
  else return Reader(args.weights, warp);
}

template <class Reader, class Matmul, class Work>
__device__ void start_reader(Reader& reader, const Matmul& args, const Work& work, int warp) {
  if constexpr (kTransposes<Reader>) reader.start(work.first_tile, min(warp / 2, work.tiles - 1));
  else reader.start(work.place(args, warp / 2).codes(args.weights));
}

// Fills the ring. One lane of warp 3 fetches the activations, and warps 0 to 2 fetch the weights.
template <class Reader, int Rows>
__device__ __forceinline__ void fetch(const Arguments& arguments, Ring<Reader::kBits, Rows> ring, int warp) {
  const ExqMatmul& args = arguments.matmul;
  if (warp == 3 && lane_index() > 0) return;
  if (warp == 3) prefetch_description(arguments.x);
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < OutputTile<Rows>::count(args); number += gridDim.x) {
    const OutputTile<Rows> output_tile(args, number);
    if (warp == 3) wait_for_previous_kernel(), ring.fetch_activations(arguments.x, output_tile);
    else if constexpr (kTransposes<Reader>) ring.fetch_transposed(warp, output_tile, arguments.stored, 0);
    else ring.fetch_weights(warp, output_tile);
    ring.fetch_update(warp, arguments.low, update_ranks(args, output_tile), output_tile.row);
  }
}

template <class T, int Count, class Reader, class Stages>
__device__ __forceinline__ void add_stages(float (&sums)[Count], Reader& reader, Stages& ring, int tile, int stages) {
  auto settle = [&] {
    wait_for_products<0>();
#pragma unroll
    for (float& sum : sums) pin(sum);
  };
  settle();
  int last = -1;
#pragma unroll 1
  for (; stages > 0; --stages, ring.move_on()) {
    const int buffer = ring.enter();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      uint32_t fragments[2][4];
      reader.read(fragments, ring.weights(kTransposes<Reader> ? 0 : tile), chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) pin(fragments[i / 4][i % 4]);
      begin_products();
#pragma unroll
      for (int step = 0; step < 2; ++step)
        add_product<T>(sums, fragments[step], ring.columns(chunk * kChunk + 16 * step));
      commit_products();
      wait_for_products<1>();  // The next chunk is unpacked while this one is multiplied.
      if (chunk == 0) ring.leave(last);
    }
    last = buffer;
  }
  settle();
  ring.leave(last);
}

template <class T, class Reader, int Rows>
__device__ __forceinline__ void multiply(const Arguments& arguments, Ring<Reader::kBits, Rows> ring, int warp) {
  const ExqMatmul& args = arguments.matmul;
  Reader reader = make_reader<Reader>(args, arguments.stored, warp);
  const int warpgroup = warp / 4;
#pragma unroll 1
  for (unsigned number = blockIdx.x; number < OutputTile<Rows>::count(args); number += gridDim.x) {
    const OutputTile<Rows> output_tile(args, number);
    wait_for_previous_kernel();
    if (warpgroup * kWarpgroupTiles >= output_tile.tiles) {
      ring.skip(output_tile.stages + int(ceil_div(update_ranks(args, output_tile), kUpdateRanks)));
      continue;
    }
    float sums[Rows / 2] = {};
    start_reader(reader, args, output_tile, warp);
    add_stages<T>(sums, reader, ring, warp / 2, output_tile.stages);
    reader.finish(sums);
    if (update_ranks(args, output_tile)) {
      const Tile tile = output_tile.place(args, warp / 2);
      const ExqWeight& part = args.weights.parts[tile.part];
      const int output = tile.index * kTile + lane_output(warp);
      add_update<T, Reader>(sums, args.update, ring, 0, part.first_output + output, output < part.outputs);
    }
    if (args.partials) {
      write_partials(args, output_tile, warp, sums, reader.kUnit);
      continue;
    }
    T* const staged = reinterpret_cast<T*>(ring.end()) + warpgroup * Rows * kStagedStride;
    meet_warpgroup(warpgroup);
    stage_outputs(args, output_tile, warp, sums, reader.kUnit, staged);
    meet_warpgroup(warpgroup);
    write_staged(args, staged, output_tile.first_tile + warpgroup * kWarpgroupTiles, output_tile.row,
                 min(Rows, int(args.rows) - output_tile.row));
    __syncwarp();
  }
}

template <class T, class Reader, int Rows>
__global__ void __launch_bounds__(5 * kWarpgroupThreads, 1) matmul_hopper(const __grid_constant__ Arguments arguments) {
  const ExqMatmul& args = arguments.matmul;
  let_next_kernel_start();
  const int warp = uniform_warp_index();
  const Ring<Reader::kBits, Rows> ring(args);
  ring.reset();
  __syncthreads();
  if (warp >= args.warps) {  // An equal share, 96 registers a thread, is too few for the sums of 128 rows.
    if constexpr (Rows > 64) keep_registers<32>();
    fetch<Reader>(arguments, ring, warp - args.warps);
  } else {
    if constexpr (Rows > 64) take_registers<112>();
    multiply<T, Reader, Rows>(arguments, ring, warp);
  }
}

inline cudaError_t describe_low(TmaMatrix& low, const ExqUpdate& update, int64_t rows, int tma_rows) {
  return update.ranks ? describe_tma_tiles(low, update.low, rows, update.ranks, update.ranks, tma_rows) : cudaSuccess;
}

template <class T, class Reader>
cudaError_t launch_hopper(const ExqQueue& queue, const ExqMatmul& args, const ExqWeights& stored) {
  Arguments arguments{{}, {}, args, stored};
  if (cudaError_t error = describe_low(arguments.low, args.update, args.rows, args.block_rows)) return error;
  if (cudaError_t error =
          describe_tma_tiles(arguments.x, args.x, args.rows, args.inputs, args.x_stride, args.block_rows))
    return error;
  const Grid grid{dim3(args.grid), 32 * args.warps + kWarpgroupThreads, args.shared_bytes};
  const cudaError_t error = with_constant<32, 64, 128>(args.block_rows, [&](auto rows) {
    return launch<matmul_hopper<T, Reader, decltype(rows)::value>, kAllShared>(queue, grid, arguments);
  });
  return error ? error : finish_partials(queue, args);
}

template <class Readers>
cudaError_t run_hopper(const ExqQueue& queue, const ExqMatmul& args, const ExqWeights* stored = nullptr) {
  const ExqWeights& read = stored ? *stored : args.weights;
  return Readers::dispatch(args.dtype, read, [&](auto type, auto* reader) {
    return launch_hopper<decltype(type), std::remove_pointer_t<decltype(reader)>>(queue, args, read);
  });
}

template <class Readers>
cudaError_t run_transposed(const ExqQueue& queue, const ExqTransposedMatmul& args) {
  return run_hopper<Readers>(queue, args.matmul, &args.stored);
}

}  // namespace
}  // namespace exq
