// Launches and graphs. Clusters run one after another, within the limits of sm_90.
#include <deque>
#include <map>
#include <mutex>

#include "cluster.h"

using namespace emulator;

namespace {

std::mutex one_launch_at_a_time;

cudaError_t run(const Launch& launch) {
  const dim3 blocks = launch.blocks;
  if (!blocks.x || !blocks.y || !blocks.z || blocks.y > 65535 || blocks.z > 65535) return cudaErrorInvalidValue;
  if (launch.threads.x > kMostThreads || launch.shared_bytes > kMostSharedBytes) return cudaErrorInvalidValue;
  if (launch.cluster_blocks > kMostClusterBlocks || blocks.x % launch.cluster_blocks) return cudaErrorInvalidValue;
  const std::lock_guard lock(one_launch_at_a_time);
  gridDim = blocks, blockDim = launch.threads;
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks.x; blockIdx.x += launch.cluster_blocks) run_cluster(launch);
  return cudaSuccess;
}

cudaError_t set_attribute(Launch& launch, int id, const cudaLaunchAttributeValue& value) {
  if (id != cudaLaunchAttributeClusterDimension) return cudaSuccess;
  if (!value.clusterDim.x || value.clusterDim.y != 1 || value.clusterDim.z != 1) return cudaErrorInvalidValue;
  return launch.cluster_blocks = value.clusterDim.x, cudaSuccess;
}

Launch describe(const void* kernel, dim3 blocks, dim3 threads, int shared_bytes, void** arguments) {
  return {(*static_cast<const exq::BindArgument*>(kernel))(arguments[0]), blocks, threads, shared_bytes};
}

}  // namespace

struct EmulatedGraph : std::deque<Launch> {};

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  Launch launch = describe(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, arguments);
  for (int i = 0; i < config->numAttrs; ++i) {
    if (cudaError_t error = set_attribute(launch, config->attrs[i].id, config->attrs[i].val)) return error;
  }
  return run(launch);
}
cudaError_t cudaGraphCreate(cudaGraph_t* graph, int) { return *graph = new EmulatedGraph, cudaSuccess; }
void cudaGraphDestroy(cudaGraph_t graph) { delete graph; }
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const void*, int,
                                   const cudaKernelNodeParams* p) {
  *node = &graph->emplace_back(describe(p->func, p->gridDim, p->blockDim, p->sharedMemBytes, p->kernelParams));
  return cudaSuccess;
}
cudaError_t cudaGraphKernelNodeSetAttribute(cudaGraphNode_t node, int id, const cudaLaunchAttributeValue* value) {
  return set_attribute(*static_cast<Launch*>(node), id, *value);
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
