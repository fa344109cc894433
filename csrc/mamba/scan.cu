// Mamba-2 for any number of new tokens in each sequence, in three kernels. exq_mamba.h describes the layouts.
//
// `convolve` and the gated norm take all tokens at once. Between them, `scan` takes a segment's tokens in turn, with
// the state in registers. Each value is a recurrence of its own, so it fills a GPU without the chunked form. All of it
// is therefore in fp32, and the state after any token can be kept.
#include <stddef.h>

#include "mamba/rule.cuh"

namespace exq::mamba {
namespace {

constexpr int kChannelThreads = 256;
constexpr int kStagedTokens = 16;

__device__ Update* update_of(const ExqMamba& args, int64_t row, int head) {
  return reinterpret_cast<Update*>(mixed_row(args, row) + channel_count(args)) + head;
}

// A thread takes four channels of one row. The first threads also take a head each.
template <class T, int SharedPercent>
__global__ void __launch_bounds__(kChannelThreads) convolve(const __grid_constant__ ExqMamba args) {
  // Blocks of the scan that start early crowd onto the first multiprocessors with room, which a long scan pays for.
  if (args.rows <= EXQ_NARROW_ROWS) let_next_kernel_start();
  const int row = blockIdx.x, thread = blockIdx.y * kChannelThreads + threadIdx.x;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0 || 4 * thread >= channel_count(args)) return;
  Convolution<T> convolution(args, token, 4 * thread);
  wait_for_previous_kernel();
  vector_at<4>(mixed_row(args, row) + 4 * thread) = convolution.apply(args, row, token);
  if (token.later) convolution.store(token.later);
  if (thread < args.heads) *update_of(args, row, thread) = Rates<T>(args, thread).of(args, row, token);
}

template <class T, int SharedPercent>
__global__ void __launch_bounds__(32 * kWarps) scan(const __grid_constant__ ExqMamba args) {
  let_next_kernel_start();
  const int block_column = blockIdx.x * kBlockColumns, warp = warp_index(), lane = lane_index();
  const int key = shared_channel(args, block_column, false), query = shared_channel(args, block_column, true);
  // Each of the first lanes copies 16 bytes of the values or an update, which follow the values in a staged token.
  constexpr int kValueLanes = kBlockColumns / 4;
  const int head = (block_column + (lane - kValueLanes) * kWarpColumns) / args.head_size;
  const int small = lane < kValueLanes ? block_column + 4 * lane : channel_count(args) + 4 * head;
  const int64_t stride = mixed_row(args, 1) - args.mixed;
  __shared__ StagedToken staged[2][kStagedTokens];

#pragma unroll 1
  for (int segment = blockIdx.y; segment < args.segments[0]; segment += gridDim.y) {
    const int first = args.segments[1 + 2 * segment], end = first + args.segments[2 + 2 * segment];
    auto fetch = [&](StagedToken* to, int from) {
#pragma unroll
      for (int turn = 0; turn < kStagedTokens / kWarps; ++turn) {
        const int i = turn * kWarps + warp;
        if (from + i >= end) break;
        const float* mixed = args.mixed + (from + i) * stride;
        copy_async(to[i].key + 4 * lane, mixed + key + 4 * lane);
        copy_async(to[i].query + 4 * lane, mixed + query + 4 * lane);
        if (lane < kValueLanes + kWarps)
          copy_async(reinterpret_cast<char*>(&to[i]) + offsetof(StagedToken, values) + 16 * lane, mixed + small);
      }
      commit_copies();
    };
    Recurrence<T> recurrence(args, args.tokens[first].earlier, block_column + warp * kWarpColumns);
    wait_for_previous_kernel();
    fetch(staged[0], first);
#pragma unroll 1
    for (int row = first, buffer = 0; row < end; row += kStagedTokens, buffer ^= 1) {
      wait_for_copies(0);
      __syncthreads();
      fetch(staged[buffer ^ 1], row + kStagedTokens);
      const StagedToken* tokens = staged[buffer];
      float* const out = args.mixed + row * stride + block_column;
      // A scheduler has only one warp. With no branch between them, the tokens' instructions hide each other's latency.
      if (row + kStagedTokens <= end &&
          !__any_sync(kAllLanes, tokens[lane % kStagedTokens].updates[0].later != nullptr)) {
#pragma unroll 8
        for (int i = 0; i < kStagedTokens; ++i) recurrence.step(tokens[i], out + i * stride);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < min(kStagedTokens, end - row); ++i) {
        recurrence.step(tokens[i], out + i * stride);
        if (char* const later = tokens[i].updates[0].later) recurrence.store(later);
      }
    }
    __syncthreads();
  }
}

}  // namespace
}  // namespace exq::mamba

int exq_mamba_scan(const ExqQueue* queue, const ExqMamba* args) {
  using namespace exq;
  using namespace exq::mamba;
  const Grid by_channel{dim3(args->rows, ceil_div(channel_count(*args), 4 * kChannelThreads)), kChannelThreads};
  const Grid by_column{dim3(value_count(*args) / kBlockColumns, args->segment_blocks), 32 * kWarps};
  return with_dtype(args->dtype, [&](auto dtype) {
    return with_shared_percent(args->rows, [&](auto percent) {
      using T = decltype(dtype);
      constexpr int kPercent = decltype(percent)::value;
      if (cudaError_t error = launch<convolve<T, kPercent>, kPercent>(*queue, by_channel, *args)) return error;
      if (cudaError_t error = launch<scan<T, kPercent>, kPercent>(*queue, by_column, *args)) return error;
      return launch_gated_norm<T, kPercent>(*queue, *args);
    });
  });
}
