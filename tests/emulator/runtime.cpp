// Runs a kernel's threads as coroutines (x86-64), switching at barriers and warp-wide instructions.
#include <stdio.h>
#include <stdlib.h>

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stack(void** save, void* resume);
asm("switch_stack: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

namespace {

constexpr int kStackBytes = 32 << 10;

struct Launch {
  std::function<void()> kernel;
  dim3 blocks, threads;
  int shared_bytes;
};
struct Copy {
  void* to;
  const void* from;
  int commit;
};

struct Barrier {
  int members, arrived = 0, votes = 0, result = 0;
  unsigned round = 0;

  void release_if_full() {
    if (arrived && arrived == members) result = votes, arrived = votes = 0, ++round;
  }
};

struct Warp {
  Barrier barrier{32};
  char slots[2][32 * 32];
  float products[2][16][8];
  unsigned multiplied_round = ~0u;
};

struct Thread {
  void* stack_pointer;
  bool done = false;
  Barrier* waiting_at = nullptr;
  unsigned waiting_round = 0;
  int commits = 0;
  std::vector<Copy> copies;
};

std::mutex one_launch_at_a_time;
const Launch* current;
std::vector<Thread> threads;
std::vector<Warp> warps;
Barrier block_barrier;
void* scheduler;
alignas(128) char shared[256 << 10];
alignas(16) char stacks[1024][kStackBytes];

Thread& me() { return threads[threadIdx.x]; }
Warp& my_warp() { return warps[threadIdx.x / 32]; }

int wait_at(Barrier& barrier, int vote) {
  me().waiting_at = &barrier, me().waiting_round = barrier.round;
  ++barrier.arrived, barrier.votes += vote != 0;
  barrier.release_if_full();
  switch_stack(&me().stack_pointer, scheduler);
  return barrier.result;
}

void run_thread() {
  current->kernel();
  me().done = true;
  for (Barrier* barrier : {&block_barrier, &my_warp().barrier}) --barrier->members, barrier->release_if_full();
  switch_stack(&me().stack_pointer, scheduler);
}

void fail(const char* why) { fprintf(stderr, "emulator: %s\n", why), abort(); }

void run_block() {
  constexpr int kGuardBytes = 4096;
  memset(shared, 0xff, current->shared_bytes + kGuardBytes);  // NaNs
  threads.assign(blockDim.x, {});
  warps.assign(blockDim.x / 32, {});
  block_barrier = {int(blockDim.x)};
  for (unsigned i = 0; i < blockDim.x; ++i) {
    void** top = reinterpret_cast<void**>(stacks[i] + kStackBytes - i % 64 * 64);
    top[-2] = reinterpret_cast<void*>(run_thread);
    threads[i].stack_pointer = top - 8;
  }
  // A warp runs as far ahead as it can, which exposes a missing barrier.
  while (block_barrier.members) {
    bool any = false;
    for (unsigned first = 0; first < blockDim.x; first += 32) {
      for (bool moved = true; moved; any |= moved) {
        moved = false;
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
          if (me().done || (me().waiting_at && me().waiting_at->round == me().waiting_round)) continue;
          switch_stack(&scheduler, me().stack_pointer);
          moved = true;
        }
      }
    }
    if (!any) fail("deadlock");
  }
  for (int i = 0; i < kGuardBytes; ++i) {
    if (shared[current->shared_bytes + i] != char(0xff)) fail("write past the end of shared memory");
  }
}

cudaError_t run(const Launch& launch) {
  const dim3 blocks = launch.blocks;
  if (!blocks.x || !blocks.y || !blocks.z || blocks.y > 65535 || blocks.z > 65535) return cudaErrorInvalidValue;
  const std::lock_guard lock(one_launch_at_a_time);
  current = &launch, gridDim = blocks, blockDim = launch.threads;
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block();
  return cudaSuccess;
}

Launch describe(const void* kernel, dim3 blocks, dim3 threads, int shared_bytes, void** arguments) {
  return {(*static_cast<const exq::BindArgument*>(kernel))(arguments[0]), blocks, threads, shared_bytes};
}

}  // namespace

struct EmulatedGraph : std::deque<Launch> {};

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return run(describe(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, arguments));
}
cudaError_t cudaGraphCreate(cudaGraph_t* graph, int) { return *graph = new EmulatedGraph, cudaSuccess; }
void cudaGraphDestroy(cudaGraph_t graph) { delete graph; }
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const void*, int,
                                   const cudaKernelNodeParams* p) {
  *node = &graph->emplace_back(describe(p->func, p->gridDim, p->blockDim, p->sharedMemBytes, p->kernelParams));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const Launch& launch : *graph) {
    if (cudaError_t error = run(launch)) return error;
  }
  return cudaSuccess;
}

int __syncthreads_count(int predicate) { return wait_at(block_barrier, predicate); }
void __syncwarp() { wait_at(my_warp().barrier, 0); }

const char* share_with_warp(const void* mine, int bytes) {
  char* slots = my_warp().slots[my_warp().barrier.round % 2];
  memcpy(slots + threadIdx.x % 32 * 32, mine, bytes);
  __syncwarp();
  return slots;
}

namespace exq {

const void* remember_kernel(const void* kernel, BindArgument bind) {
  static std::mutex mutex;
  static std::map<const void*, BindArgument> kernels;
  const std::lock_guard lock(mutex);
  return &kernels.try_emplace(kernel, bind).first->second;
}

char* dynamic_shared() { return shared; }

// A copy spoils its target at once and lands as late as it may, which exposes a missing wait on either side.
void copy_async(void* to, const void* from, bool present) {
  if ((uintptr_t(to) | uintptr_t(from)) % 16) fail("misaligned copy");
  memset(to, 0xff, 16);
  me().copies.push_back({to, present ? from : nullptr, me().commits});
}

void commit_copies() { ++me().commits; }

void wait_for_copies(int pending) {
  auto& copies = me().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commit < me().commits - pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, 16) : memset(copy->to, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

// The fragment layouts of mma.m16n8k16, from the PTX manual.
void emulate_mma(float2 (*widen)(uint32_t), float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Warp& warp = my_warp();
  const unsigned round = warp.barrier.round;
  const uint32_t mine[] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto lanes = reinterpret_cast<const uint32_t (*)[8]>(share_with_warp(mine, sizeof mine));
  auto& product = warp.products[round % 2];
  if (warp.multiplied_round != round) {
    warp.multiplied_round = round;
    float left[16][16], right[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      for (int r = 0; r < 6; ++r) {
        const float2 pair = widen(lanes[lane][r]);
        const int k = 2 * (lane % 4) + 8 * (r < 4 ? r / 2 : r - 4), index = lane / 4 + (r < 4 ? 8 * (r % 2) : 0);
        if (r < 4) left[index][k] = pair.x, left[index][k + 1] = pair.y;
        else right[k][index] = pair.x, right[k + 1][index] = pair.y;
      }
    }
    for (int m = 0; m < 16; ++m) {
      float row[8] = {};
      for (int k = 0; k < 16; ++k)
        for (int n = 0; n < 8; ++n) row[n] += left[m][k] * right[k][n];
      memcpy(product[m], row, sizeof row);
    }
  }
  const int lane = threadIdx.x % 32;
  for (int r = 0; r < 4; ++r) sum[r] += product[lane / 4 + 8 * (r / 2)][2 * (lane % 4) + r % 2];
}

}  // namespace exq
