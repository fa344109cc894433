// Looks up rows of a table that stays in its files. One block posts the ids in pinned memory, and the host reads the
// rows into that while other kernels run. A second kernel waits for them, and its blocks decode 4 KiB at a time.
#include <cuda_runtime_api.h>

#include "common/launch.cuh"
#include "common/notice.cuh"
#include "mapped/clerk.h"
#include "mapped/formats.cuh"

namespace exq {
namespace {

constexpr int kThreads = 512, kBlockBytes = kThreads * sizeof(uint64_t), kMostBlocks = 128;

struct Arguments : ExqLookup {
  ExqMailbox box;
  int block_rows;
};

__global__ void __launch_bounds__(kThreads) post_ids(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
#pragma unroll 4
  for (int i = threadIdx.x; i < args.count; i += kThreads) args.box.ids[i] = args.ids[i];
  if (threadIdx.x < args.count) __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *static_cast<volatile int32_t*>(&args.box.post->count) = args.count;
}

__device__ void wait_for_answer(const Post* post) {
  if (threadIdx.x == 0) {
    const volatile Post* polled = post;
    while (polled->count && !polled->is_closed) __nanosleep(500);
    __threadfence_system();
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kThreads) decode_rows(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  wait_for_answer(args.box.post);
  const int stride = args.box.stride;
  uint64_t* staged = reinterpret_cast<uint64_t*>(dynamic_shared());
  for (int64_t first = blockIdx.x * args.block_rows; first < args.count; first += gridDim.x * args.block_rows) {
    const int rows = min(args.block_rows, int(args.count - first));
    // A cache may still hold the last lookup's rows, so the loads are volatile.
    const volatile uint64_t* stored = reinterpret_cast<const uint64_t*>(args.box.rows + first * stride);
    for (int i = threadIdx.x; i < rows * stride / 8; i += kThreads) staged[i] = stored[i];
    __syncthreads();
    T* out = static_cast<T*>(args.out) + first * args.width;
    for (int i = threadIdx.x; i < rows * args.width; i += kThreads) {
      const int row = i / args.width;
      const uint8_t* bytes = reinterpret_cast<const uint8_t*>(staged) + row * stride;
      const float value = args.ids[first + row] < 0 ? 0 : args.scale * row_value(bytes, args.format, i % args.width);
      if constexpr (std::is_same_v<T, float>) out[i] = value;
      else out[i] = from_float<T>(value);
    }
    __syncthreads();
  }
}

Arguments arguments_of(const ExqLookup& lookup) {
  return {lookup, *lookup.mailbox, std::max(1, kBlockBytes / lookup.mailbox->stride)};
}

}  // namespace
}  // namespace exq

int exq_mailbox_create(ExqMailbox** mailbox, const ExqShard* shards, int shard_count, int row_bytes, int most_rows,
                       int* failure) {
  using namespace exq;
  try {
    Clerk::of_process();
  } catch (const std::system_error&) {  // The process may have no more threads.
    return cudaErrorMemoryAllocation;
  }
  const int64_t stride = ceil_div(row_bytes, 16) * 16, bytes = sizeof(Post) + (stride + sizeof(int64_t)) * most_rows;
  void* memory;
  if (cudaError_t error = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped)) return error;
  Post* post = new (memory) Post{};
  char* rows = reinterpret_cast<char*>(post + 1);
  int64_t* ids = reinterpret_cast<int64_t*>(rows + stride * most_rows);
  *mailbox = new ExqMailbox{{shards, shard_count, row_bytes, failure}, post, rows, ids, int(stride)};
  return cudaSuccess;
}

int exq_mailbox_destroy(ExqMailbox* mailbox) {
  cudaDeviceSynchronize();
  exq::Clerk::of_process().forget(mailbox);
  const cudaError_t error = cudaFreeHost(mailbox->post);
  delete mailbox;
  return error;
}

int exq_post_ids(const ExqQueue* queue, const ExqLookup* lookup) {
  using namespace exq;
  const auto announce = [](void* mailbox) { Clerk::of_process().expect(static_cast<ExqMailbox*>(mailbox)); };
  before_launch(*queue, announce, lookup->mailbox);
  return launch<post_ids>(*queue, {dim3(1), kThreads}, arguments_of(*lookup));
}

int exq_take_rows(const ExqQueue* queue, const ExqLookup* lookup) {
  using namespace exq;
  const Arguments args = arguments_of(*lookup);
  const int blocks = std::min<int>(kMostBlocks, ceil_div(args.count, args.block_rows));
  const Grid grid{dim3(blocks), kThreads, args.block_rows * args.box.stride};
  if (args.dtype == EXQ_F32) return launch<decode_rows<float>>(*queue, grid, args);
  return with_dtype(args.dtype, [&](auto dtype) { return launch<decode_rows<decltype(dtype)>>(*queue, grid, args); });
}
