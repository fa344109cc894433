// Moves a layer's keys and values between the pages and ordinary tensors. A warp takes one head of one token.
#include "attention/pages.cuh"
#include "common/launch.cuh"

namespace exq {
namespace {

constexpr int kWarps = 8;

template <class T, int Width>
__global__ void __launch_bounds__(32 * kWarps) transfer(const __grid_constant__ ExqTransfer args) {
  wait_for_previous_kernel();
  const int64_t number = int64_t(blockIdx.x) * kWarps + warp_index();
  const int column = number % args.columns, row = number / args.columns, head = blockIdx.y, slot = args.slot + column;
  if (row >= args.rows) return;
  const ExqToken sequence = args.sequences[row];
  const int bits = args.pages.bits, size = args.head_size;
  const bool unpacks = args.direction == EXQ_UNPACKED_FROM_PAGES && bits != 16, stored = slot >= sequence.first;
  const PagedHead paged(args.pages, sequence.table, head, entry_bytes(bits, size));
  char* const key = stored ? paged.key(slot) : nullptr;
  const int64_t offset = row * args.row_bytes + head * args.head_bytes + column * args.column_bytes;
  char *const outside_key = static_cast<char*>(args.keys) + offset, *const outside_value =
                                                                        static_cast<char*>(args.values) + offset;
  if (unpacks && stored) {
#pragma unroll(Width > EXQ_PLAIN_HEAD_SIZE ? 1 : 2)
    for (int is_value = 0; is_value < 2; ++is_value) {
      T* const head = reinterpret_cast<T*>(is_value ? outside_value : outside_key);
      load_head<Width>(head, key + is_value * paged.to_values(), bits, size);
    }
    return;
  }

  auto word = [](char* first, int byte) -> uint32_t& { return *reinterpret_cast<uint32_t*>(first + byte); };
  for (int byte = 4 * lane_index(); byte < entry_bytes(unpacks ? 16 : bits, size); byte += 128) {
    if (args.direction != EXQ_TO_PAGES) {
      const uint2 pair = stored ? uint2{word(key, byte), word(key, paged.to_values() + byte)} : uint2{};
      word(outside_key, byte) = pair.x, word(outside_value, byte) = pair.y;
    } else if (stored) {
      const uint2 pair = {word(outside_key, byte), word(outside_value, byte)};
      word(key, byte) = pair.x, word(key, paged.to_values() + byte) = pair.y;
    }
  }
}

}  // namespace
}  // namespace exq

int exq_transfer(const ExqQueue* queue, const ExqTransfer* args) {
  using namespace exq;
  const Grid grid{dim3(ceil_div(int64_t(args->rows) * args->columns, kWarps), args->kv_heads), 32 * kWarps};
  return with_dtype(args->dtype, [&](auto dtype) {
    using T = decltype(dtype);
    if (args->head_size <= EXQ_PLAIN_HEAD_SIZE) return launch<transfer<T, EXQ_PLAIN_HEAD_SIZE>>(*queue, grid, *args);
    return launch<transfer<T, EXQ_MAX_HEAD_SIZE>>(*queue, grid, *args);
  });
}
