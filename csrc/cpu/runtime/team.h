// Shares a kernel's tasks among threads.
//
// The threads are those of torch's OpenMP runtime. A pool of our own would compete with them, as they spin for a while
// after each of torch's operators. They join once for a whole graph, and then go back to that runtime, and to sleep.
//
// The caller leads. It waits for tasks to end, and never for a thread to arrive, so a thread that has lost its core
// holds up only the task that it is in.
#pragma once

#include <fenv.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>

#include "cpu/runtime/crowding.h"

// On the CPU, an ExqQueue's `stream` points to this. hf_exq/ops/launch/cpu.py mirrors it.
struct ExqThreads {
  // GOMP_parallel, which every OpenMP runtime has: runs `body(data)` on up to `count` threads, the caller among them.
  void (*parallel)(void (*body)(void*), void* data, unsigned count, unsigned flags);
  int32_t count;
};

namespace exq {

// A kernel in a graph. Its arguments follow it in memory.
struct alignas(16) Node {
  int (*run)(class Team&, const void* arguments);
  // Optional. It prefetches one more piece of the weights that a thread will start with.
  void (*prefetch)(const void* arguments, int thread, int threads, int piece);
  Node* next;
};

class Team {
 public:
  static constexpr int kMaxThreads = 128;

  explicit Team(const ExqThreads& threads)
      : parallel_(threads.parallel),
        size_(Crowding::own().threads(least<int>(threads.count, kMaxThreads), seconds_on(CLOCK_MONOTONIC))) {}

  // For scratch, and for the size of tasks. No result may depend on it.
  int size() const { return size_; }

  // Calls `run(task, thread)` for each of `tasks`, and returns once all have ended. A thread starts with a run of
  // adjacent tasks. `operations` is about how many values all of them touch: little work stays on this thread.
  template <class Run>
  void share(int64_t tasks, int64_t operations, Run run) {
    if (size_ == 1 || tasks <= 1 || operations < (is_gathered_ ? kFewWhenGathered : kFewWhenApart)) {
      for (int64_t& task = shares_[0].done = 0; task < tasks; ++task) run(task, 0);
      return;
    }
    if constexpr (sizeof run > sizeof(Job::captures)) {
      share(tasks, operations, [&run](int64_t task, int thread) { run(task, thread); });
    } else {
      static_assert(__is_trivially_copyable(Run));
      Job job{[](void* captures, int64_t task, int thread) { (*static_cast<Run*>(captures))(task, thread); }, {}};
      memcpy(job.captures, &run, sizeof run);
      gathered([&] { lead(job, tasks); });
    }
  }

  // Whether the task that this thread is in is its first since `share` was called.
  bool is_first_task(int thread) const { return !shares_[thread].done; }

  // Threads that wait will prefetch for this kernel, so that the memory is busy while they are not.
  void expect(const Node* upcoming) { upcoming_.store(upcoming, std::memory_order_release); }

  // Runs `body` on this thread, while the others stand by for its calls of `share`.
  template <class Body>
  void gathered(Body body) {
    if (is_gathered_ || size_ == 1) return body();
    gather([](void* data) { (*static_cast<Body*>(data))(); }, &body);
  }

 private:
  static constexpr int64_t kFewWhenGathered = 1 << 14, kFewWhenApart = 1 << 16;
  static constexpr int kFewestPieces = 3, kMostPieces = 64;
  static constexpr int kSpins = 512;  // A thread that has waited for longer lets others have its core.

  struct Job {
    void (*run)(void* captures, int64_t task, int thread);
    uint64_t captures[6];
  };

  // The tasks that are left of one thread's share. The next is in the low half of the word, and the end in the high.
  struct alignas(128) Share {
    std::atomic<uint64_t> tasks;
    Job job;       // It comes in the same cache line, as each line takes long to reach another core.
    int64_t done;  // how many tasks its own thread has done
    double lost;   // the seconds for which that thread had no core
  };

  static bool has_task(uint64_t tasks) { return uint32_t(tasks) != tasks >> 32; }

  // How far a thread has prefetched.
  struct Progress {
    const Node* node = nullptr;
    int pieces = 0;
  };

  template <class Condition>
  void wait_until(int thread, Progress& progress, Condition holds) {
    const Node* const node = upcoming_.load(std::memory_order_acquire);
    if (node != progress.node) progress = {node, 0};
    while (node && progress.pieces < kMostPieces && (progress.pieces < kFewestPieces || !holds()))
      node->prefetch(node + 1, thread, size_, progress.pieces++);
    for (int spins = 0; !holds();) spins < kSpins ? (++spins, relax()) : void(sched_yield());
  }

  __attribute__((noinline)) void gather(void (*body)(void*), void* data) {
    fenv_t float_mode;  // torch.set_flush_denormal reaches only the thread that calls it.
    fegetenv(&float_mode);
    const pthread_t leader = pthread_self();
    std::atomic<int> arrivals{0};
    for (int thread = 0; thread < size_; ++thread) shares_[thread].tasks.store(0, std::memory_order_relaxed);
    const double start = seconds_on(CLOCK_MONOTONIC);
    auto take_part = [&] {
      const int thread = pthread_equal(pthread_self(), leader) ? 0 : ++arrivals;
      const double used = seconds_on(CLOCK_THREAD_CPUTIME_ID);
      if (thread) follow(thread, float_mode);
      else body(data), is_gathered_ = false;
      shares_[thread].lost = seconds_on(CLOCK_MONOTONIC) - start - (seconds_on(CLOCK_THREAD_CPUTIME_ID) - used);
    };
    is_gathered_ = true;
    parallel_([](void* part) { (*static_cast<decltype(take_part)*>(part))(); }, &take_part, size_, 0);
    double lost = 0;
    for (int thread = 0; thread <= arrivals; ++thread) lost = most(lost, shares_[thread].lost);
    const double end = seconds_on(CLOCK_MONOTONIC);
    Crowding::own().record(size_, end - start, lost, end);
  }

  __attribute__((noinline)) void lead(const Job& job, int64_t tasks) {
    posted_ += tasks;
    for (int thread = size_ - 1; thread >= 0; --thread) {
      const uint64_t first = ceil_div(tasks * thread, size_), end = ceil_div(tasks * (thread + 1), size_);
      shares_[thread].job = job;
      shares_[thread].tasks.store(first | end << 32, std::memory_order_release);
    }
    work(0);
    wait_until(0, leaders_progress_, [&] { return ended_.load(std::memory_order_acquire) == posted_; });
  }

  void follow(int thread, const fenv_t& float_mode) {
    fenv_t own_mode;
    fegetenv(&own_mode), fesetenv(&float_mode);
    for (Progress progress; is_gathered_;) {
      wait_until(thread, progress,
                 [&] { return has_task(shares_[thread].tasks.load(std::memory_order_relaxed)) || !is_gathered_; });
      work(thread);
    }
    fesetenv(&own_mode);
  }

  // Does the thread's own share, and then what is left of the others'.
  void work(int thread) {
    int64_t& ended = shares_[thread].done = 0;
    for (int step = 0; step < size_; ++step) {
      Share& share = shares_[(thread + step) % size_];
      for (uint64_t tasks = share.tasks.load(std::memory_order_relaxed); has_task(tasks);) {
        if (!share.tasks.compare_exchange_weak(tasks, tasks + 1, std::memory_order_acquire)) continue;
        share.job.run(share.job.captures, uint32_t(tasks), thread);  // Holding a task keeps the job from changing.
        ++ended, ++tasks;
      }
    }
    if (ended) ended_.fetch_add(ended, std::memory_order_release);
  }

  const decltype(ExqThreads::parallel) parallel_;
  const int size_;
  std::atomic<bool> is_gathered_{false};
  alignas(128) std::atomic<const Node*> upcoming_{nullptr};
  alignas(128) Progress leaders_progress_;
  int64_t posted_ = 0;  // the tasks of all jobs so far
  alignas(128) std::atomic<int64_t> ended_{0};
  Share shares_[kMaxThreads];
};

}  // namespace exq
