// Runs a function on the host in a queue's order. launch.cu defines this.
#pragma once

#include <cuda_runtime_api.h>

#include "exq.h"

namespace exq {

// The function must make no CUDA call, and the next kernel must not overlap.
cudaError_t enqueue_host_call(const ExqQueue& queue, void (*function)(void*), void* data);

}  // namespace exq
