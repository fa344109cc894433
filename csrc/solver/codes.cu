// The quantizer's loop over inputs. blockIdx.y is the band. A thread takes one output, and keeps in registers what
// each of the block's inputs has to make up for.
#include "common/launch.cuh"
#include "solver/exq_solver.h"

namespace exq {
namespace {

constexpr int kThreads = 64, kBlock = EXQ_SOLVER_BLOCK;

__global__ void __launch_bounds__(kThreads) choose_codes(const __grid_constant__ ExqChooseCodes args) {
  __shared__ float upper[kBlock][kBlock];
  wait_for_previous_kernel();
  const int64_t (&strides)[3] = args.upper_strides;
  const float* const corner = args.upper + blockIdx.y * strides[0] + args.first * (strides[1] + strides[2]);
#pragma unroll 8
  for (int i = threadIdx.x; i < kBlock * kBlock; i += kThreads)
    upper[i / kBlock][i % kBlock] =
        corner[min(i / kBlock, args.count - 1) * strides[1] + min(i % kBlock, args.count - 1) * strides[2]];
  __syncthreads();
  const int64_t output = blockIdx.x * kThreads + threadIdx.x, first = blockIdx.y * args.band + args.first;
  if (output >= args.outputs) return;

  float owed[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i)
    owed[i] = i < args.count ? args.earlier[(int64_t(blockIdx.y) * args.count + i) * args.outputs + output] : 0;
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    if (i >= args.count) return;
    const int64_t at = (first + i) * args.outputs + output,
                  grid = int64_t(args.groups[first + i]) * args.outputs + output;
    const float weight = args.errors[at], scale = args.scales[grid], zero = args.zeros[grid];
    const float level = fminf(fmaxf(rintf((weight + owed[i] / upper[i][i]) / scale), -zero), args.top_code - zero);
    const float error = args.errors[at] = weight - level * scale;
    args.codes[at] = level + zero;
#pragma unroll
    for (int later = i + 1; later < kBlock; ++later) owed[later] += upper[i][later] * error;
  }
}

}  // namespace
}  // namespace exq

int exq_choose_codes(const ExqQueue* queue, const ExqChooseCodes* args) {
  using namespace exq;
  return launch<choose_codes>(*queue, {dim3((args->outputs + kThreads - 1) / kThreads, args->bands), kThreads}, *args);
}
