// The cluster that is running, as the stand-ins for instructions see it. Most launches have clusters of one block.
#pragma once

#include <vector>

#include "cuda_runtime.h"

namespace emulator {

constexpr int kMostClusterBlocks = 8;
constexpr int kMostThreads = 1024;
constexpr int kMostSharedBytes = 227 << 10;

struct Launch {
  std::function<void()> kernel;
  dim3 blocks, threads;
  int shared_bytes;
  unsigned cluster_blocks = 1;  // along x
};

struct Barrier {
  int members, arrived = 0, votes = 0, result = 0;
  unsigned round = 0;

  void release_if_full() {
    if (arrived && arrived == members) result = votes, arrived = votes = 0, ++round;
  }
};

struct Copy {
  void* to;
  const void* from;
  int commit;
};

struct Thread {
  void* stack_pointer;
  bool done = false;
  const unsigned* watched = nullptr;  // it sleeps while this holds `seen`
  unsigned seen = 0;
  int commits = 0;
  std::vector<Copy> copies;
};

struct Warp {
  Barrier barrier{32};
  char slots[2][32 * 32];
  float products[2][16][8];
  unsigned multiplied_round = ~0u;
};

struct Block {
  int rank;
  char* shared;
  Barrier barrier;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
};

struct Cluster {
  const Launch* launch;
  Barrier barrier;
  Block blocks[kMostClusterBlocks];
};

extern Cluster cluster;
extern Block* my_block;

inline Thread& me() { return my_block->threads[threadIdx.x]; }
inline Warp& my_warp() { return my_block->warps[threadIdx.x / 32]; }

[[noreturn]] void fail(const char* why);

// Runs the blocks from blockIdx on, to their end.
void run_cluster(const Launch& launch);
void wait_for_change(const unsigned& counter, unsigned seen);
int wait_at(Barrier& barrier, int vote = 0);

// When a block's last thread has ended.
void end_transfers();
void end_products();

}  // namespace emulator
