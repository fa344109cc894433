// Prints a team's size in each 10 ms of a made-up clock. Another process takes a core from 1 s to 11 s.
#include <stdio.h>

#include "cpu/runtime/crowding.h"

int main() {
  exq::Crowding crowding;
  for (int step = 0; step < 1500; ++step) {
    const double now = 0.01 * step;
    const int size = crowding.threads(4, now);
    crowding.record(size, 0.01, size == 4 && now >= 1 && now < 11 ? 0.005 : 1e-4, now);
    printf("%d\n", size);
  }
}
