// The part of CUDA's runtime that calls functions on the host, and orders streams.
#pragma once

struct cudaHostNodeParams {
  void (*fn)(void*);
  void* userData;
};

inline cudaError_t cudaLaunchHostFunc(cudaStream_t, void (*function)(void*), void* data) {
  return function(data), cudaSuccess;
}
cudaError_t cudaGraphAddHostNode(cudaGraphNode_t*, cudaGraph_t, const void*, int, const cudaHostNodeParams*);

// All work is done when its call returns, so streams and events have nothing to order.
using cudaEvent_t = void*;
enum { cudaStreamNonBlocking, cudaEventDisableTiming };
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) { return *stream = stream, cudaSuccess; }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) { return *event = event, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t) { return cudaSuccess; }
inline void cudaStreamSynchronize(cudaStream_t) {}
inline void cudaStreamDestroy(cudaStream_t) {}
inline void cudaEventDestroy(cudaEvent_t) {}
