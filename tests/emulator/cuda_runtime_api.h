// The part of CUDA's runtime that calls functions on the host.
#pragma once

struct cudaHostNodeParams {
  void (*fn)(void*);
  void* userData;
};

inline cudaError_t cudaLaunchHostFunc(cudaStream_t, void (*function)(void*), void* data) {
  return function(data), cudaSuccess;
}
cudaError_t cudaGraphAddHostNode(cudaGraphNode_t*, cudaGraph_t, const void*, int, const cudaHostNodeParams*);
