// Work that runs beside a queue's own, and may call the host. launch.cu defines all of this.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "exq.h"

namespace exq {

// A stream of its own, or a fork of a graph. One branch serves one stream, or one place in one graph.
class Branch {
 public:
  ~Branch();  // waits for its stream

  // Gives a queue whose work follows what `from` has so far. `from` takes nothing more until `leave`.
  cudaError_t enter(const ExqQueue& from, ExqQueue& beside);
  cudaError_t leave(const ExqQueue& from);
  // Makes the next kernel of `from` wait for the branch.
  cudaError_t join(const ExqQueue& from);

 private:
  cudaStream_t stream_ = nullptr;
  cudaEvent_t forked_ = nullptr, ended_ = nullptr;
  cudaGraphNode_t node_ = nullptr;       // the fork until `leave`, and then the branch's last node
  std::vector<cudaGraphNode_t> joined_;  // what else the fork's next node was to wait for
};

// The function must make no CUDA call, and the next kernel must not overlap.
cudaError_t enqueue_host_call(const ExqQueue& queue, void (*function)(void*), void* data);

}  // namespace exq
