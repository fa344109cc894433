// A stand-in for GOMP_parallel, on plain threads. ThreadSanitizer cannot see how OpenMP's own are ordered.
#include <pthread.h>

extern "C" __attribute__((visibility("default"))) void parallel(void (*body)(void*), void* data, unsigned count,
                                                                unsigned) {
  struct Part {
    void (*body)(void*);
    void* data;
    pthread_barrier_t start;
  } part{body, data, {}};
  const auto run = [](void* given) -> void* {
    Part& part = *static_cast<Part*>(given);
    pthread_barrier_wait(&part.start);
    return part.body(part.data), nullptr;
  };
  pthread_t threads[128];
  pthread_barrier_init(&part.start, nullptr, count);
  for (unsigned i = 1; i < count; ++i) pthread_create(threads + i, nullptr, run, &part);
  run(&part);
  for (unsigned i = 1; i < count; ++i) pthread_join(threads[i], nullptr);
  pthread_barrier_destroy(&part.start);
}
