// The experts' matmul for wide batches on sm_90a. It works as matmul/hopper.cuh does, on rows sorted by expert.
//
// A block takes some tiles of one batch at a time. A batch has up to 128 rows, but is multiplied only as far as it is
// filled, in steps of 32.
#pragma once

#include "experts/terms.cuh"
#include "matmul/hopper.cuh"

namespace exq::experts {
namespace {

constexpr int kBatchRows = EXQ_HOPPER_BATCH, kRowStep = 32;

struct Arguments {
  TmaMatrix x, low;
  ExqExpertMatmul matmul;
  ExqWeights stored;  // only for a transposed reader
};

// Some tiles of one batch. Gated tiles alternate, so that a warpgroup holds both halves of an output.
struct BatchTile {
  static constexpr int first_stage = 0;
  int expert = 0, row = 0, rows = 0, first_tile, tiles, stages;

  __device__ BatchTile(const ExqExpertMatmul& args, unsigned number)
      : first_tile(number % unsigned(args.blocks) * (args.warps / 2)),
        tiles(min(args.warps / 2, (args.weights.tiles << args.gated) - first_tile)),
        stages(args.weights.stages) {
    if (const int at = number / unsigned(args.blocks); at < args.choices.batch_count) {
      const ExqExpertBatch batch = args.choices.batches[at];
      expert = batch.expert, row = batch.first, rows = batch.rows;
    }
  }

  __device__ ExpertTile place(const ExqExpertMatmul& args, int tile) const {
    tile = first_tile + min(tile, tiles - 1);
    return ExpertTile(args, expert, tile & args.gated, tile >> args.gated);
  }
};

template <int Bits>
using BatchRing = Ring<Bits, kBatchRows, ExqExpertMatmul>;

template <class Reader>
__device__ __forceinline__ void fetch(const Arguments& arguments, BatchRing<Reader::kBits> ring, int warp) {
  if (warp == 3 && lane_index() > 0) return;
#pragma unroll 1
  for (unsigned number = blockIdx.x;; number += gridDim.x) {
    const BatchTile work(arguments.matmul, number);
    if (!work.rows) return;
    const int rows = (work.rows + kRowStep - 1) & -kRowStep;
    if (warp == 3) ring.template fetch_activations<kRowStep>(arguments.x, work, rows);
    else if constexpr (kTransposes<Reader>) ring.fetch_transposed(warp, work, arguments.stored, work.expert);
    else ring.fetch_weights(warp, work);
    ring.template fetch_update<kRowStep>(warp, arguments.low, arguments.matmul.update.ranks, work.row, rows);
  }
}

// Adds the adapters' terms to the staged outputs. Two warps share a tile, and take turns with its rows.
template <class T>
__device__ __forceinline__ void adapt_staged(const ExqExpertMatmul& args, BatchTile work, T* staged, int warp) {
  const int tile = work.first_tile + warp / 2;
  staged += warp / 2 % kWarpgroupTiles * kTile;
  add_terms<T, kRowStep / 8>(
      args.terms, {work.expert, work.row, work.rows}, {}, {warp % 2, 2},
      [&](int output) { return among_all(args, tile & args.gated, (tile >> args.gated) * kTile + output); },
      [&](int row, int output, float more) {
        T& value = staged[row * kStagedStride + output];
        value = from_float<T>(to_float(value) + more);
      });
}

// Applies the gate and writes the outputs. A thread takes 8 outputs of some rows.
template <class T>
__device__ __forceinline__ void write_staged(const ExqExpertMatmul& args, BatchTile work, T* staged, int first_tile) {
  const int thread = threadIdx.x % kWarpgroupThreads, shift = args.gated ? 2 : 3,
            column = 8 * (thread & (1 << shift) - 1);
  const int first = (first_tile >> args.gated) * kTile + column, width = args.weights.tiles * kTile;
  if (first >= width) return;
  const int step = kWarpgroupThreads >> shift, count = args.outputs - first;
  const int32_t* const sorted = args.choices.sorted + work.row;
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int row = thread >> shift; row < work.rows; row += kAtOnce * step) {
    int places[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      places[n] = args.sorts ? work.row + row + n * step : sorted[min(row + n * step, work.rows - 1)];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (row + n * step >= work.rows) break;
      const T* from = staged + (row + n * step) * kStagedStride + column;
      const int64_t at = int64_t(places[n]) * args.out_stride + first;
      Vector<T, 8> values = vector_at<8>(from + args.gated * kTile);
      if (args.gated || args.gates || args.gates_itself) {
        const Vector<T, 8> gates = vector_at<8>(args.gates ? static_cast<const T*>(args.gates) + at : from);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values.at[i] = from_float<T>(gate_of<T>(args.gating, to_float(gates.at[i]), to_float(values.at[i])));
      }
      if (count < 8) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values.at[i] = i < count ? values.at[i] : T{};
      }
      vector_at<8>(static_cast<T*>(args.out) + at) = values;
    }
  }
}

template <class T, int Rows, bool Adapts, class Reader>
__device__ __forceinline__ void stage_products(const ExqExpertMatmul& args, const BatchTile& work, Reader& reader,
                                               BatchRing<Reader::kBits>& ring, int warp, T* staged) {
  float sums[Rows / 2] = {};
  add_stages<T>(sums, reader, ring, warp / 2, args.weights.stages);
  reader.finish(sums);
  const int tile = work.first_tile + warp / 2, output = (tile >> args.gated) * kTile + lane_output(warp);
  if (!Adapts && args.update.ranks)
    add_update<T, Reader>(sums, args.update, ring, work.expert, output, output < args.outputs);
  auto bias = [&](int at) { return bias_of<T>(args, work.expert, tile & args.gated, at); };
  const float2 biases = {bias(output), bias(output + 1)};
  meet_warpgroup(warp / 4);
  stage_sums(sums, warp, reader.kUnit, biases, staged);
}

template <class T, class Reader, bool Adapts>
__device__ __forceinline__ void multiply(const Arguments& arguments, BatchRing<Reader::kBits> ring, int warp) {
  const ExqExpertMatmul& args = arguments.matmul;
  Reader reader = make_reader<Reader>(args, arguments.stored, warp);
  const int warpgroup = warp / 4;
  T* const staged = reinterpret_cast<T*>(ring.end()) + warpgroup * kBatchRows * kStagedStride;
#pragma unroll 1
  for (unsigned number = blockIdx.x;; number += gridDim.x) {
    const BatchTile work(args, number);
    const int rows = __shfl_sync(kAllLanes, work.rows, 0);  // wgmma is serialized after a branch that may diverge.
    if (!rows) return;
    if (warpgroup * kWarpgroupTiles >= work.tiles) {
      ring.skip(work.stages + int(ceil_div(args.update.ranks, kUpdateRanks)));
      continue;
    }
    if (const int tile = work.first_tile + warp / 2; Adapts) {
      const int output = among_all(args, tile & args.gated, (tile >> args.gated) * kTile + lane_index());
      prefetch_terms(args.terms, work.expert, output, {warp % 2, 2});
    }
    start_reader(reader, args, work, warp);
    if (rows <= kRowStep) stage_products<T, kRowStep, Adapts>(args, work, reader, ring, warp, staged);
    else if (rows <= 2 * kRowStep) stage_products<T, 2 * kRowStep, Adapts>(args, work, reader, ring, warp, staged);
    else if (rows <= 3 * kRowStep) stage_products<T, 3 * kRowStep, Adapts>(args, work, reader, ring, warp, staged);
    else stage_products<T, kBatchRows, Adapts>(args, work, reader, ring, warp, staged);
    meet_warpgroup(warpgroup);
    const int first_tile = work.first_tile + warpgroup * kWarpgroupTiles;
    if (Adapts) adapt_staged(args, work, staged, warp), meet_warpgroup(warpgroup);
    write_staged(args, work, staged, first_tile);
    __syncwarp();
  }
}

// One more warpgroup would leave too few registers, and the compiler would then serialize wgmma.
template <class T, class Reader, bool Adapts>
__global__ void __launch_bounds__((EXQ_BATCH_WARPGROUPS + 1) * kWarpgroupThreads, 1)
    hopper(const __grid_constant__ Arguments arguments) {
  const ExqExpertMatmul& args = arguments.matmul;
  let_next_kernel_start();
  const int warp = uniform_warp_index();
  const BatchRing<Reader::kBits> ring(args);
  ring.reset();
  __syncthreads();
  wait_for_previous_kernel();
  if (warp >= args.warps) {
    keep_registers<32>();
    fetch<Reader>(arguments, ring, warp - args.warps);
  } else {
    take_registers<160>();
    multiply<T, Reader, Adapts>(arguments, ring, warp);
  }
}

template <class Readers, bool Adapts = false>
cudaError_t run_hopper(const ExqQueue& queue, const ExqExpertMatmul& args, const ExqWeights* stored = nullptr) {
  if (Adapts != has_terms(args)) return cudaErrorInvalidValue;
  Arguments arguments{{}, {}, args, stored ? *stored : args.weights};
  if (cudaError_t error = describe_low(arguments.low, args.update, args.choices.count, kRowStep)) return error;
  const ExqExpertInput& input = args.input;
  if (cudaError_t error =
          describe_tma_tiles(arguments.x, input.x, args.choices.count, input.inputs, input.stride, kRowStep))
    return error;
  const Grid grid{dim3(args.grid), 32 * args.warps + kWarpgroupThreads, args.shared_bytes};
  return Readers::dispatch(input.dtype, arguments.stored, [&](auto type, auto* reader) {
    using Reader = std::remove_pointer_t<decltype(reader)>;
    return launch<hopper<decltype(type), Reader, Adapts>, kAllShared>(queue, grid, arguments);
  });
}

template <class Readers>
cudaError_t run_transposed(const ExqQueue& queue, const ExqTransposedExperts& args) {
  return run_hopper<Readers>(queue, args.matmul, &args.stored);
}

}  // namespace
}  // namespace exq::experts
