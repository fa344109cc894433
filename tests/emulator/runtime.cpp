// Launches and graphs. Blocks run one after another, within the limits of sm_90.
#include <deque>
#include <map>
#include <mutex>

#include "block.h"

using namespace emulator;

namespace {

std::mutex one_launch_at_a_time;

cudaError_t run(const Launch& launch) {
  const dim3 blocks = launch.blocks;
  if (!blocks.x || !blocks.y || !blocks.z || blocks.y > 65535 || blocks.z > 65535) return cudaErrorInvalidValue;
  if (launch.threads.x > kMostThreads || launch.shared_bytes > kMostSharedBytes) return cudaErrorInvalidValue;
  const std::lock_guard lock(one_launch_at_a_time);
  gridDim = blocks, blockDim = launch.threads;
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block(launch);
  return cudaSuccess;
}

Launch describe(const void* kernel, dim3 blocks, dim3 threads, int shared_bytes, void** arguments) {
  return {(*static_cast<const exq::BindArgument*>(kernel))(arguments[0]), blocks, threads, shared_bytes};
}

}  // namespace

struct EmulatedGraph : std::deque<Launch> {};

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return run(describe(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, arguments));
}
cudaError_t cudaGraphCreate(cudaGraph_t* graph, int) { return *graph = new EmulatedGraph, cudaSuccess; }
void cudaGraphDestroy(cudaGraph_t graph) { delete graph; }
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const void*, int,
                                   const cudaKernelNodeParams* p) {
  *node = &graph->emplace_back(describe(p->func, p->gridDim, p->blockDim, p->sharedMemBytes, p->kernelParams));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const Launch& launch : *graph) {
    if (cudaError_t error = run(launch)) return error;
  }
  return cudaSuccess;
}

namespace exq {

const void* remember_kernel(const void* kernel, BindArgument bind) {
  static std::mutex mutex;
  static std::map<const void*, BindArgument> kernels;
  const std::lock_guard lock(mutex);
  return &kernels.try_emplace(kernel, bind).first->second;
}

}  // namespace exq
