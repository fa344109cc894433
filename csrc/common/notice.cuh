// Tells the host that a queue's work is about to be launched. launch.cu defines this.
#pragma once

#include "exq.h"

namespace exq {

// Calls the function now for a stream, and before each launch for a graph.
void before_launch(const ExqQueue& queue, void (*function)(void*), void* data);

}  // namespace exq
