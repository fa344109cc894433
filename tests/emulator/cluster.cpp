// Runs a cluster's threads as coroutines (x86-64), switching at barriers and warp-wide instructions.
#include "cluster.h"

#include <stdio.h>
#include <stdlib.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stack(void** save, void* resume);
asm("switch_stack: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

namespace emulator {

Cluster cluster;
Block* my_block;

namespace {

constexpr int kStackBytes = 32 << 10;
constexpr int kGuardBytes = 4096;

void* scheduler;
alignas(1024) char shared[kMostClusterBlocks][kMostSharedBytes + kGuardBytes];
alignas(16) char stacks[kMostClusterBlocks * kMostThreads][kStackBytes];

void run_thread() {
  cluster.launch->kernel();
  me().done = true;
  for (Barrier* barrier : {&cluster.barrier, &my_block->barrier, &my_warp().barrier})
    --barrier->members, barrier->release_if_full();
  switch_stack(&me().stack_pointer, scheduler);
}

void start_block(int rank) {
  Block& block = cluster.blocks[rank];
  block.rank = rank, block.shared = shared[rank], block.barrier = {int(blockDim.x)};
  memset(block.shared, 0xff, cluster.launch->shared_bytes + kGuardBytes);  // NaNs
  block.threads.assign(blockDim.x, {});
  block.warps.assign(blockDim.x / 32, {});
  for (unsigned i = 0; i < blockDim.x; ++i) {
    void** top = reinterpret_cast<void**>(stacks[rank * blockDim.x + i] + kStackBytes - i % 64 * 64);
    top[-2] = reinterpret_cast<void*>(run_thread);
    block.threads[i].stack_pointer = top - 8;
  }
}

void end_block() {
  end_transfers(), end_products();
  for (int i = 0; i < kGuardBytes; ++i) {
    if (my_block->shared[cluster.launch->shared_bytes + i] != char(0xff)) fail("write past the end of shared memory");
  }
}

// Each of these says whether any thread moved.
bool advance_warp(unsigned first_thread) {
  bool moved = false;
  for (threadIdx.x = first_thread; threadIdx.x < first_thread + 32; ++threadIdx.x) {
    const Thread& thread = me();
    if (thread.done || (thread.watched && *thread.watched == thread.seen)) continue;
    switch_stack(&scheduler, thread.stack_pointer);
    moved = true;
  }
  return moved;
}

// A warp runs as far ahead as it can, and so does a block, which exposes a missing barrier.
bool advance_block() {
  bool moved = false;
  for (unsigned first_thread = 0; first_thread < blockDim.x; first_thread += 32) {
    while (advance_warp(first_thread)) moved = true;
  }
  if (moved && !my_block->barrier.members) end_block();
  return moved;
}

}  // namespace

void fail(const char* why) { fprintf(stderr, "emulator: %s\n", why), abort(); }

void run_cluster(const Launch& launch) {
  const unsigned first_block = blockIdx.x;
  cluster.launch = &launch, cluster.barrier = {int(launch.cluster_blocks * blockDim.x)};
  for (unsigned rank = 0; rank < launch.cluster_blocks; ++rank) start_block(rank);
  while (cluster.barrier.members) {
    bool moved = false;
    for (unsigned rank = 0; rank < launch.cluster_blocks; ++rank) {
      my_block = &cluster.blocks[rank], blockIdx.x = first_block + rank;
      while (my_block->barrier.members && advance_block()) moved = true;
    }
    if (!moved) fail("deadlock");
  }
  blockIdx.x = first_block;
}

void wait_for_change(const unsigned& counter, unsigned seen) {
  Thread& thread = me();
  thread.watched = &counter, thread.seen = seen;
  switch_stack(&thread.stack_pointer, scheduler);
}

int wait_at(Barrier& barrier, int vote) {
  const unsigned round = barrier.round;
  ++barrier.arrived, barrier.votes += vote != 0;
  barrier.release_if_full();
  wait_for_change(barrier.round, round);
  return barrier.result;
}

}  // namespace emulator

using namespace emulator;

int __syncthreads_count(int predicate) { return wait_at(my_block->barrier, predicate); }
void __syncwarp() { wait_at(my_warp().barrier); }

const char* share_with_warp(const void* mine, int bytes) {
  char* slots = my_warp().slots[my_warp().barrier.round % 2];
  memcpy(slots + threadIdx.x % 32 * 32, mine, bytes);
  __syncwarp();
  return slots;
}
