// Shares tasks in each way that kernels do, for ThreadSanitizer to watch. Each round reads what other threads wrote in
// the last. With an argument, the tasks also race, to show that this would be noticed.
#include <stdio.h>

#include "cpu/runtime/launch.h"
#include "parallel.cpp"

int main(int argument_count, char**) {
  constexpr int kTasks = 37, kRounds = 40;
  for (const int threads : {2, 3, 5}) {
    exq::Team team(ExqThreads{parallel, threads});
    int values[2][kTasks] = {}, calls[5] = {}, raced = 0;
    const auto rounds = [&] {
      for (int round = 0; round < kRounds; ++round) {
        team.share(kTasks, 1 << 30, [&](int64_t task, int thread) {
          values[(round + 1) % 2][task] = values[round % 2][(task + kTasks / 2) % kTasks] + 1;
          ++calls[thread];
          if (argument_count > 1) ++raced;
          sched_yield();
        });
      }
    };
    rounds();
    team.gathered(rounds);
    int total = 0;
    for (int task = 0; task < kTasks; ++task) total += values[0][task];
    printf("%d %d\n", total, calls[0] + calls[1] + calls[2] + calls[3] + calls[4]);
  }
}
