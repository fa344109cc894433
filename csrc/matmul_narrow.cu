// The matmul for up to 8 rows, which only has to keep memory busy.
//
// There is one block for each multiprocessor, and it takes half of one, so the next kernel's block fits beside it
// and loads weights while this one computes. A block owns whole tiles. The warps of a tile interleave over its
// stages, each through its own ring of records in shared memory, and meet once, to add up.
#include "epilogue.cuh"

namespace exq {
namespace {

#ifndef EXQ_WARPS
#define EXQ_WARPS 16
#endif
constexpr int kMaxWarps = EXQ_WARPS;
constexpr int kMaxDepth = 8;

// One warp's queue of records on their way to shared memory.
class Ring {
 public:
  __device__ Ring(int warp, char* slots, int depth, int bytes, const char* first, int stride, int count)
      : slots_(slots), next_(first), warp_(warp), depth_(depth), bytes_(bytes), stride_(stride), unfetched_(count) {
#ifdef EXQ_BULK_COPIES
    if (lane_index() < depth) init_copy_barrier(barrier(lane_index()));
    __syncwarp();
#endif
#pragma unroll 1
    for (int slot = 0; slot < depth; ++slot) fetch(slot);
  }

  __device__ const char* front() const {
#ifdef EXQ_BULK_COPIES
    wait_for_bulk(barrier(slot_), lap_ & 1);
#else
    wait_for_copies(depth_ - 1);
    __syncwarp();
#endif
    return slots_ + slot_ * bytes_;
  }

  __device__ void pop() {
    __syncwarp();
    fetch(slot_);
    if (++slot_ == depth_) slot_ = 0, ++lap_;
  }

 private:
  __device__ void fetch(int slot) {
#ifdef EXQ_BULK_COPIES
    if (unfetched_ > 0 && elect_one_lane()) copy_bulk(slots_ + slot * bytes_, next_, bytes_, barrier(slot));
#else
    if (unfetched_ > 0) copy_record(slots_ + slot * bytes_, next_, bytes_);
    commit_copies();
#endif
    next_ += stride_, --unfetched_;
  }

  __device__ uint64_t* barrier(int slot) const {
    __shared__ uint64_t barriers[kMaxWarps][kMaxDepth];
    return &barriers[warp_][slot];
  }

  char* const slots_;
  const char* next_;
  const int warp_, depth_, bytes_, stride_;
  int unfetched_, slot_ = 0, lap_ = 0;
};

// Waits for the previous kernel and returns the activations, normalised into `staged` if there is a norm.
template <class T>
__device__ const T* await_activations(const ExqMatmul& args, T* staged) {
  const T* x = static_cast<const T*>(args.x);
  if (!args.norm) {
    wait_for_previous_kernel();
    return x;
  }
  const int first = 8 * threadIdx.x, step = 8 * blockDim.x;
  for (int i = first; i < args.inputs; i += step) vector_at<8>(staged + i) = vector_at<8>(static_cast<const T*>(args.norm) + i);
  wait_for_previous_kernel();
  const float scale = inverse_rms(x, args.inputs, args.norm_eps);
  for (int i = first; i < args.inputs; i += step) {
    const Vector<T, 8> values = vector_at<8>(x + i);
    Vector<T, 8> result = vector_at<8>(staged + i);
#pragma unroll
    for (int j = 0; j < 8; ++j) result.at[j] = from_float<T>(normalise(to_float(values.at[j]), scale, result.at[j]));
    vector_at<8>(staged + i) = result;
  }
  __syncthreads();
  return staged;
}

template <class T, int Bits, int Span>
__global__ void __launch_bounds__(32 * kMaxWarps, kMaxWarps > 16 ? 1 : 2) matmul_narrow(const __grid_constant__ ExqMatmul args) {
  let_next_kernel_start();
  const RecordReader<T, Bits> reader(args.weights, Span);
  const int rows = args.rows, stages = args.weights.stages, per_unit = tiles_per_unit(args);

  const int all_units = tile_count(args.weights) / per_unit;
  const int fewest = all_units / gridDim.x, with_one_more = all_units % gridDim.x, block = blockIdx.x;
  const int first_unit = block * fewest + min(block, with_one_more);
  const int units = fewest + (block < with_one_more);
  const int tile_warps = args.warps / max(1, units * per_unit);
  const int warp = uniform_warp_index();
  const int tile = warp / tile_warps;
  const int first_stage = tile < units * per_unit ? warp % tile_warps : stages;

  char* const shared = dynamic_shared();
  const int ring_bytes = args.depth * reader.bytes();
  const char* first_record = reader.find(Tile(args.weights, first_unit * per_unit + tile, args.gated), first_stage);
  Ring ring(warp, shared + warp * ring_bytes, args.depth, reader.bytes(), first_record, tile_warps * reader.bytes(),
            (stages - first_stage + tile_warps - 1) / tile_warps);

  const int row = min(lane_index() / 4, rows - 1), lane_column = 8 * (lane_index() % 4);
  const T* x = await_activations(args, reinterpret_cast<T*>(shared + args.warps * ring_bytes));
  x += row * args.x_stride + lane_column;

  Sums<1> sums;
  for (int column = first_stage * kStage; column < stages * kStage; column += tile_warps * kStage) {
    const uint4* from = reinterpret_cast<const uint4*>(x + column);
    uint4 activations[kChunks];
    if (column + kStage <= args.inputs) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) activations[chunk] = from[chunk * kChunk / 8];
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        activations[chunk] = column + chunk * kChunk + lane_column < args.inputs ? from[chunk * kChunk / 8] : uint4{};
      }
    }
#ifdef EXQ_NOARITH
    sums.at[0][0][0] += *reinterpret_cast<const float*>(ring.front()) + __uint_as_float(activations[0].x ^ activations[3].x);
    ring.pop(); continue;
#endif
    multiply_record<Span>(reader, ring.front(), sums, [&](int chunk, int) { return activations[chunk]; });
    ring.pop();
  }

  // A warp's ring is empty now, and takes its sums as [row][output].
  float* const partials = reinterpret_cast<float*>(shared);
  const int warp_stride = ring_bytes / sizeof(float);
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int sum_row = 2 * (lane_index() % 4) + odd;
    if (sum_row < rows) {
      vector_at<4>(partials + warp * warp_stride + sum_row * kTile + 4 * (lane_index() / 4)) = sums.of_row(0, odd, reader.kUnit);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < units * 64; i += blockDim.x) {
    const int unit = i / 64, sum_row = i / 8 % 8, quad = i % 8;
    if (sum_row >= rows) continue;
    write_outputs<T>(args, first_unit + unit, sum_row, quad, [&](int half) {
      const int first_warp = (unit * per_unit + half) * tile_warps;
      return add_partials(partials + first_warp * warp_stride + sum_row * kTile + 4 * quad, tile_warps, warp_stride);
    });
  }
}

}  // namespace
}  // namespace exq

int exq_matmul_narrow(const ExqQueue* queue, const ExqMatmul* args) {
  using namespace exq;
  const Grid grid{dim3(args->blocks), 32 * args->warps, args->shared_bytes};
  return with_format(*args, [&](auto dtype, auto bits, auto span) {
    return launch<matmul_narrow<decltype(dtype), decltype(bits)::value, decltype(span)::value>>(*queue, grid, *args);
  });
}
