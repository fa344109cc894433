// Launches kernels on a stream, or appends them to a graph. Graphs are built node by node, because a stream capture
// would be broken by other threads that synchronise the device or draw random numbers.
#include "common/launch.cuh"

#include <utility>
#include <vector>

#include "common/notice.cuh"

struct ExqGraph {
  cudaGraph_t nodes = nullptr;
  cudaGraphNode_t last = nullptr;
  cudaGraphExec_t executable = nullptr;
  std::vector<std::pair<void (*)(void*), void*>> notices;
};

namespace exq {
namespace {

cudaError_t append(ExqGraph& graph, const void* kernel, Grid grid, void** arguments, bool overlap) {
  cudaKernelNodeParams parameters{};
  parameters.func = const_cast<void*>(kernel);
  parameters.gridDim = grid.blocks;
  parameters.blockDim = dim3(grid.threads);
  parameters.sharedMemBytes = grid.shared_bytes;
  parameters.kernelParams = arguments;
  const cudaGraphNode_t previous = graph.last;
#if CUDART_VERSION >= 12030
  // An edge of another type than the default needs a 12.3 driver, whatever the runtime is.
  int driver = 0;
  if (overlap && previous && !cudaDriverGetVersion(&driver) && driver >= 12030) {
    if (cudaError_t error = cudaGraphAddKernelNode(&graph.last, graph.nodes, nullptr, 0, &parameters)) return error;
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
    return cudaGraphAddDependencies(graph.nodes, &previous, &graph.last, &edge, 1);
#else
    return cudaGraphAddDependencies_v2(graph.nodes, &previous, &graph.last, &edge, 1);
#endif
  }
#endif
  return cudaGraphAddKernelNode(&graph.last, graph.nodes, previous ? &previous : nullptr, previous ? 1 : 0,
                                &parameters);
}

}  // namespace

cudaError_t configure(const void* kernel, int device, int shared_percent) {
  int limit;
  cudaFuncAttributes attributes;
  if (cudaError_t error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) return error;
  if (cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  limit -= attributes.sharedSizeBytes;
  if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit))
    return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, shared_percent);
}

cudaError_t enqueue(const ExqQueue& queue, const void* kernel, Grid grid, const void* arguments) {
  void* pointers[] = {const_cast<void*>(arguments)};
  const bool overlap = queue.overlap && kArchitecture >= 90;
  if (queue.graph) return append(*queue.graph, kernel, grid, pointers, overlap);

  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = &attribute;
  config.numAttrs = overlap;
  return cudaLaunchKernelExC(&config, kernel, pointers);
}

void before_launch(const ExqQueue& queue, void (*function)(void*), void* data) {
  if (queue.graph) queue.graph->notices.emplace_back(function, data);
  else function(data);
}

}  // namespace exq

int exq_graph_create(ExqGraph** graph) {
  cudaGraph_t nodes;
  if (cudaError_t error = cudaGraphCreate(&nodes, 0)) return error;
  *graph = new ExqGraph{nodes};
  return cudaSuccess;
}

int exq_graph_launch(ExqGraph* graph, void* stream) {
  if (!graph->executable) {
    if (cudaError_t error = cudaGraphInstantiateWithFlags(&graph->executable, graph->nodes, 0)) return error;
  }
  for (const auto& [function, data] : graph->notices) function(data);
  return cudaGraphLaunch(graph->executable, static_cast<cudaStream_t>(stream));
}

void exq_graph_destroy(ExqGraph* graph) {
  if (graph->executable) cudaGraphExecDestroy(graph->executable);
  cudaGraphDestroy(graph->nodes);
  delete graph;
}

int exq_upload(void* to, const void* host, int64_t bytes, void* stream) {
  return cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream));
}

int exq_architecture() { return exq::kArchitecture; }

const char* exq_error_text(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
