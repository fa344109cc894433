// A graph is a list of kernels, which one call runs in turn.
#include <new>

#include "cpu/runtime/launch.h"
#include "matmul/exq_matmul.h"

using namespace exq;

int exq_graph_create(ExqGraph** graph) { return (*graph = new (std::nothrow) ExqGraph) ? kNoError : kOutOfMemory; }

int exq_graph_launch(ExqGraph* graph, void* stream) {
  Team team(*static_cast<const ExqThreads*>(stream));
  int error = kNoError;
  team.gathered([&] {
    for (const Node *node = graph->first, *upcoming = node; node && !error; node = node->next) {
      if (upcoming == node) {
        do upcoming = upcoming->next;
        while (upcoming && !upcoming->prefetch);
        team.expect(upcoming);
      }
      if (node->next) prefetch_bytes(node->next, sizeof(Node) + sizeof(ExqMatmul));
      error = node->run(team, node + 1);
    }
  });
  return error;
}

void exq_graph_destroy(ExqGraph* graph) {
  while (Node* const node = graph->first) graph->first = node->next, free(node);
  delete graph;
}

EXQ_API int exq_is_crowded() { return Crowding::own().leaves_out(); }

const char* exq_error_text(int error) {
  return error == kOutOfMemory ? "out of memory" : error ? "only a GPU does this" : "no error";
}
