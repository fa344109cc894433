// Runs a kernel at once, or appends it to a graph. A kernel is a function `void(Team&, const Arguments&)`.
#pragma once

#include <stdlib.h>

#include "cpu/runtime/team.h"

namespace exq {

enum Error { kNoError, kOutOfMemory, kUnsupported };

// Uninitialised scratch, aligned to a cache line. Only the thread that leads may make one, and not within a task.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : values_(static_cast<T*>(aligned_alloc(64, 64 * (count * sizeof(T) / 64 + 1)))) {
    if (!values_) throw kOutOfMemory;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(values_); }

  operator T*() const { return values_; }

 private:
  T* const values_;
};

template <auto Kernel, class Arguments>
int run_kernel(Team& team, const void* arguments) {
  try {
    Kernel(team, *static_cast<const Arguments*>(arguments));
    return kNoError;
  } catch (Error error) {
    return error;
  }
}

}  // namespace exq

struct ExqGraph {
  exq::Node *first = nullptr, **end = &first;
};

namespace exq {

template <auto Kernel, class Arguments>
int launch(const ExqQueue& queue, const Arguments& args, decltype(Node::prefetch) prefetch = nullptr) {
  if (!queue.graph) {
    Team team(*static_cast<const ExqThreads*>(queue.stream));
    return run_kernel<Kernel, Arguments>(team, &args);
  }
  Node* const node = static_cast<Node*>(malloc(sizeof(Node) + sizeof args));
  if (!node) return kOutOfMemory;
  *node = {run_kernel<Kernel, Arguments>, prefetch, nullptr};
  memcpy(static_cast<void*>(node + 1), &args, sizeof args);
  *queue.graph->end = node, queue.graph->end = &node->next;
  return kNoError;
}

}  // namespace exq
