// Looks up rows of a table that stays in its files, on a branch beside the step. One kernel posts the ids in pinned
// memory, a host function reads the rows into it, and a second kernel decodes them, 4 KiB in each block.
#include "common/branch.cuh"
#include "common/launch.cuh"
#include "mapped/formats.cuh"
#include "mapped/reader.h"

struct ExqMailbox {
  exq::RowFiles files;
  int stride;     // between rows, a multiple of 16 bytes
  char* rows;     // the start of the pinned memory
  int64_t* post;  // the number of ids, then the ids
  std::mutex queueing;  // Two threads may share a stream.
  exq::Branch branch;
};

namespace exq {
namespace {

constexpr int kThreads = 256, kBlockBytes = kThreads * sizeof(uint4);

struct Arguments : ExqLookup {
  int64_t* post;
  const char* rows;
  int stride, block_rows;
};

__global__ void __launch_bounds__(kThreads) post_ids(const __grid_constant__ Arguments args) {
  const int at = blockIdx.x * kThreads + threadIdx.x;
  if (at == 0) args.post[0] = args.count;
  if (at < args.count) args.post[1 + at] = args.ids[at];
}

void read_rows(void* data) {
  const ExqMailbox& mailbox = *static_cast<ExqMailbox*>(data);
  Reading reading(mailbox.files, mailbox.post + 1, mailbox.post[0], mailbox.rows, mailbox.stride);
  Readers::run(reading, mailbox.post[0]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) decode_rows(const __grid_constant__ Arguments args) {
  const int64_t first = blockIdx.x * args.block_rows;
  const int rows = min(args.block_rows, int(args.count - first));
  const uint4* stored = reinterpret_cast<const uint4*>(args.rows + first * args.stride);
  char* staged = dynamic_shared();
  for (int i = threadIdx.x; i < rows * args.stride / 16; i += kThreads) reinterpret_cast<uint4*>(staged)[i] = stored[i];
  __syncthreads();
  T* out = static_cast<T*>(args.out) + first * args.width;
  for (int i = threadIdx.x; i < rows * args.width; i += kThreads) {
    const int row = i / args.width;
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(staged) + row * args.stride;
    const float value = args.ids[first + row] < 0 ? 0 : args.scale * row_value(bytes, args.format, i % args.width);
    if constexpr (std::is_same_v<T, float>) out[i] = value;
    else out[i] = from_float<T>(value);
  }
}

cudaError_t enqueue_lookup(const ExqQueue& queue, const Arguments& args) {
  if (cudaError_t error = launch<post_ids>(queue, {dim3(ceil_div(args.count, kThreads)), kThreads}, args)) return error;
  if (cudaError_t error = enqueue_host_call(queue, read_rows, args.mailbox)) return error;
  const Grid grid{dim3(ceil_div(args.count, args.block_rows)), kThreads, args.block_rows * args.stride};
  if (args.dtype == EXQ_F32) return launch<decode_rows<float>>(queue, grid, args);
  return with_dtype(args.dtype, [&](auto dtype) { return launch<decode_rows<decltype(dtype)>>(queue, grid, args); });
}

}  // namespace
}  // namespace exq

int exq_mailbox_create(ExqMailbox** mailbox, const ExqShard* shards, int shard_count, int row_bytes, int most_rows,
                       int* failure) {
  const int64_t stride = exq::ceil_div(row_bytes, 16) * 16;
  void* memory;
  if (cudaError_t error = cudaHostAlloc(&memory, (stride + 8) * most_rows + 8, cudaHostAllocMapped)) return error;
  char* rows = static_cast<char*>(memory);
  int64_t* post = reinterpret_cast<int64_t*>(rows + stride * most_rows);
  *mailbox = new ExqMailbox{{shards, shard_count, row_bytes, failure}, int(stride), rows, post};
  return cudaSuccess;
}

int exq_mailbox_destroy(ExqMailbox* mailbox) {
  const cudaError_t error = cudaFreeHost(mailbox->rows);  // This waits for all that the device has been given.
  delete mailbox;
  return error;
}

int exq_start_lookup(const ExqQueue* queue, const ExqLookup* lookup) {
  using namespace exq;
  ExqMailbox& mailbox = *lookup->mailbox;
  const Arguments args{*lookup, mailbox.post, mailbox.rows, mailbox.stride, std::max(1, kBlockBytes / mailbox.stride)};
  const std::lock_guard lock(mailbox.queueing);
  ExqQueue beside;
  if (cudaError_t error = mailbox.branch.enter(*queue, beside)) return error;
  if (cudaError_t error = enqueue_lookup(beside, args)) return error;
  return mailbox.branch.leave(*queue);
}

int exq_await_lookup(const ExqQueue* queue, const ExqLookup* lookup) {
  const std::lock_guard lock(lookup->mailbox->queueing);
  return lookup->mailbox->branch.join(*queue);
}
