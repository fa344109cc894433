// Leaves threads out while other processes compete for the cores.
//
// A thread that loses its core holds up a step for a whole time slice, so one thread fewer is then far faster.
#pragma once

#include <time.h>

#include "cpu/vector/values.h"

namespace exq {

inline double seconds_on(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

class Crowding {
 public:
  // Each calling thread has a team of its own.
  static Crowding& own() {
    static thread_local Crowding crowding;
    return crowding;
  }

  int threads(int wanted, double now) {
    if (now > retry_at_) left_out_ = 0;
    return most(1, wanted - left_out_);
  }

  bool leaves_out() const { return left_out_; }

  // Records that a team of `size` ran for `seconds`, of which one of its threads had no core for `lost`.
  void record(int size, double seconds, double lost, double now) {
    seconds_ += seconds, lost_ += lost > kShortestSlice ? lost : 0;
    if (seconds_ < kWindow) return;
    const bool is_crowded = lost_ > kMostLost * seconds_;
    seconds_ = lost_ = 0;
    if (!left_out_) pause_ = is_crowded ? least(2 * pause_, kLongestPause) : kShortestPause;
    if (is_crowded) left_out_ += most(1, size / 8), retry_at_ = now + pause_;
  }

 private:
  static constexpr double kShortestSlice = 5e-4;  // A shorter delay is only a thread that wakes up.
  static constexpr double kWindow = 0.05, kMostLost = 0.3;
  static constexpr double kShortestPause = 0.05, kLongestPause = 2;  // A brief disturbance then costs little.

  int left_out_ = 0;
  double seconds_ = 0, lost_ = 0, retry_at_ = 0, pause_ = kShortestPause;
};

}  // namespace exq
