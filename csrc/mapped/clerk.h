// The host's thread that watches mailboxes, and answers the ids that kernels post there.
//
// It polls. A host node would take 200 to 300 us to wake CUDA's own thread, which is a tenth of a step.
#pragma once

#include <stdlib.h>

#include <chrono>

#include "mapped/reader.h"

namespace exq {

// The start of a mailbox's pinned memory.
struct alignas(128) Post {
  int32_t count;  // A kernel sets this once it has posted that many ids, and the clerk clears it once it has answered.
  int32_t is_closed;  // The process is ending, and no answer will come.
};

}  // namespace exq

struct ExqMailbox {
  exq::RowFiles files;
  exq::Post* post;
  char* rows;
  int64_t* ids;
  int stride;  // between rows, a multiple of 16 bytes
};

namespace exq {

class Clerk {
 public:
  // A forked process has no threads of its parent's. A clerk is never destroyed, as its thread never ends.
  static Clerk& of_process() {
    static std::mutex mutex;
    static Clerk* clerk = nullptr;
    const std::lock_guard lock(mutex);
    if (!clerk || clerk->process_ != getpid()) {
      clerk = new Clerk;
      atexit([] { clerk->close(); });
    }
    return *clerk;
  }

  // Each post must be announced once, before its kernel is launched.
  void expect(ExqMailbox* mailbox) {
    while (!mutex_.try_lock()) std::this_thread::yield();  // The lock is held for far less time than a sleep takes.
    expected_.push_back(mailbox), active_at_ = Clock::now();
    mutex_.unlock();
    has_work_.notify_one();
  }

  // Call this once the device has finished. A launch that failed has left its announcement behind.
  void forget(ExqMailbox* mailbox) {
    std::unique_lock lock(mutex_);
    expected_.erase(std::remove(expected_.begin(), expected_.end(), mailbox), expected_.end());
    lock.unlock();
    while (answering_ == mailbox) std::this_thread::yield();
  }

 private:
  using Clock = std::chrono::steady_clock;
  // The thread stays awake from one step to the next. It dozes while it waits behind longer work.
  static constexpr std::chrono::microseconds kAwake{5000}, kDoze{100};

  Clerk() {
    std::thread([this] { work(); }).detach();
  }

  void work() {
    const auto has_post = [](ExqMailbox* each) { return __atomic_load_n(&each->post->count, __ATOMIC_ACQUIRE) > 0; };
    for (;; std::this_thread::yield()) {
      std::unique_lock lock(mutex_);
      if (const auto found = std::find_if(expected_.begin(), expected_.end(), has_post); found != expected_.end()) {
        ExqMailbox& mailbox = *(answering_ = *found);
        expected_.erase(found);
        lock.unlock();
        Reading reading(mailbox.files, mailbox.ids, mailbox.post->count, mailbox.rows, mailbox.stride);
        readers_.run(reading, mailbox.post->count);
        __atomic_store_n(&mailbox.post->count, 0, __ATOMIC_RELEASE);
        answering_ = nullptr;
        lock.lock();
        active_at_ = Clock::now();
      } else if (Clock::now() - active_at_ > kAwake) {
        if (expected_.empty()) has_work_.wait(lock);
        else has_work_.wait_for(lock, kDoze);
      }
    }
  }

  // CUDA unmaps the pinned memory as the process ends, and may first wait for the kernels.
  void close() {
    if (process_ != getpid()) return;
    std::unique_lock lock(mutex_);
    for (ExqMailbox* each : expected_) __atomic_store_n(&each->post->is_closed, 1, __ATOMIC_RELEASE);
    expected_.clear();
    lock.unlock();
    while (answering_) std::this_thread::yield();
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::vector<ExqMailbox*> expected_;
  std::atomic<ExqMailbox*> answering_{nullptr};
  Clock::time_point active_at_;
  Readers readers_;
};

}  // namespace exq
