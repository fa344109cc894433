// Reads scattered rows of a table from its files, on the host.
//
// A row is one system call. Touching a memory map instead costs four times as much for a page that is new to the
// process, counts the page's neighbours as resident, and kills the process if the file has been cut short.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "mapped/exq_mapped.h"

namespace exq {

struct RowFiles {
  const ExqShard* shards;
  int shard_count, row_bytes;
  int* failure;
};

// A thread's own openings of the first few files that it meets. Threads that share one opening contend for its count of
// references, which triples the time of a read. A table in many files spreads that out by itself.
class OwnFiles {
 public:
  explicit OwnFiles(bool is_wanted) : room_(is_wanted ? kMost : 0) {}
  ~OwnFiles() {
    for (int i = 0; i < count_; ++i) {
      if (own_[i] != shared_[i]) close(own_[i]);
    }
  }

  int of(int shared) {
    const int at = std::find(shared_, shared_ + count_, shared) - shared_;
    if (at == room_) return shared;
    if (at == count_) {
      char path[32];
      snprintf(path, sizeof path, "/proc/self/fd/%d", shared);
      const int opened = open(path, O_RDONLY | O_CLOEXEC);
      if (opened >= 0) posix_fadvise(opened, 0, 0, POSIX_FADV_RANDOM);
      shared_[count_] = shared, own_[count_++] = opened < 0 ? shared : opened;
    }
    return own_[at];
  }

 private:
  static constexpr int kMost = 4;
  int room_, count_ = 0, shared_[kMost], own_[kMost];
};

// One lookup's reads, which any number of threads share out.
class Reading {
 public:
  Reading(const RowFiles& files, const int64_t* ids, int count, char* rows, int stride)
      : files_(files), ids_(ids), rows_(rows), count_(count), stride_(stride) {}

  // Takes the rows that are in the page cache, and asks for all others before it waits for the first of them.
  void take_part() {
    std::vector<Row> cold;
    OwnFiles own(count_ >= kRowsForOwnFiles);
    bool can_probe = true;
    for (int first; (first = next_.fetch_add(kRun)) < count_;) {
      for (int i = first; i < std::min(first + kRun, count_); ++i) {
        const int64_t id = ids_[i];
        if (id < 0) continue;
        const ExqShard *begin = files_.shards, *end = begin + files_.shard_count;
        const ExqShard* shard = std::partition_point(begin, end, [&](const ExqShard& each) { return each.end <= id; });
        char* to = rows_ + int64_t(i) * stride_;
        if (shard == end) {
          fail(to, -1);
          continue;
        }
        const int64_t within = id - (shard == begin ? 0 : shard[-1].end);
        const Row row{own.of(shard->descriptor), shard->offset + within * files_.row_bytes, to};
        if (can_probe && read_if_cached(row, can_probe)) continue;
        posix_fadvise(row.descriptor, row.offset, files_.row_bytes, POSIX_FADV_WILLNEED);
        cold.push_back(row);
      }
    }
    for (const Row& row : cold) read(row);
  }

 private:
  static constexpr int kRun = 16, kRowsForOwnFiles = 256;

  struct Row {
    int descriptor;
    int64_t offset;
    char* to;
  };

  // Clears `can_probe` if the file system has no reads that never wait.
  bool read_if_cached(const Row& row, bool& can_probe) const {
    const iovec part{row.to, size_t(files_.row_bytes)};
    const ssize_t got = preadv2(row.descriptor, &part, 1, row.offset, RWF_NOWAIT);
    can_probe = got >= 0 || errno == EAGAIN;
    return got == files_.row_bytes;
  }

  void read(const Row& row) const {
    for (int done = 0; done < files_.row_bytes;) {
      const ssize_t got = pread(row.descriptor, row.to + done, files_.row_bytes - done, row.offset + done);
      if (got > 0) done += got;
      else if (got == 0 || errno != EINTR) return fail(row.to, got ? errno : -1);
    }
  }

  // Bytes of all ones are NaN in every format.
  void fail(char* to, int reason) const {
    memset(to, 0xff, files_.row_bytes);
    __atomic_store_n(files_.failure, reason, __ATOMIC_RELAXED);
  }

  const RowFiles& files_;
  const int64_t* ids_;
  char* rows_;
  int count_, stride_;
  std::atomic<int> next_{0};
};

// Threads that sleep until a lookup has enough rows to share. The caller never waits for one to wake up.
class Readers {
 public:
  // Only one thread may call this.
  void run(Reading& reading, int rows) {
    const int helpers = std::min(most_helpers_, rows / kRowsPerThread - 1);
    if (helpers > 0) share(reading, helpers);
    else reading.take_part();
  }

 private:
  static constexpr int kMostHelpers = 11, kRowsPerThread = 48;

  void share(Reading& reading, int helpers) {
    std::unique_lock lock(mutex_);
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {  // The process may have no more threads, and can do with fewer.
    }
    reading_ = &reading, wanted_ = helpers;
    lock.unlock();
    has_work_.notify_all();
    reading.take_part();
    lock.lock();
    wanted_ = 0;
    lock.unlock();
    while (busy_) std::this_thread::yield();  // Waking from a sleep would take longer than the last rows do.
  }

  void help() {
    for (;;) {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [&] { return wanted_ > 0; });
      --wanted_, ++busy_;
      lock.unlock();
      reading_->take_part();
      --busy_;
    }
  }

  const int most_helpers_ = std::min(kMostHelpers, int(std::thread::hardware_concurrency()) - 1);
  std::mutex mutex_;
  std::condition_variable has_work_;
  Reading* reading_ = nullptr;
  int threads_ = 0, wanted_ = 0;
  std::atomic<int> busy_{0};
};

}  // namespace exq
