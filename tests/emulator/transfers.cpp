// Box copies and writes to other blocks. Each spoils its target at once, and lands only when its barrier is waited for.
#include <map>

#include "cluster.h"
#include "hopper.h"

namespace emulator {
namespace {

struct Transfer {
  int bytes;
  std::function<void()> land;
};

struct Inbound {
  std::multimap<const exq::ByteBarrier*, Transfer> transfers;
  unsigned events = 0;  // that may end a wait
};

Inbound inbound[kMostClusterBlocks];

void start_transfer(int rank, void* to, const exq::ByteBarrier* barrier, Transfer transfer) {
  memset(to, 0xff, transfer.bytes);
  inbound[rank].transfers.emplace(barrier, std::move(transfer)), ++inbound[rank].events;
}

void land_box(char* shared, int offset, const exq::BoxedMatrix& matrix, int64_t first_row, int first_column) {
  for (int64_t row = first_row; row < first_row + matrix.box_rows; ++row) {
    for (int column = first_column; column < first_column + exq::kBoxColumns; column += 8, offset += 16) {
      char* const piece = shared + swizzled(offset);
      memset(piece, 0, 16);
      if (row >= 0 && row < matrix.rows && column >= 0 && column < matrix.columns)
        memcpy(piece, matrix.first + row * matrix.stride + column, 2 * min(8, matrix.columns - column));
    }
  }
}

}  // namespace

int shared_offset(const void* pointer, int bytes, int alignment) {
  const int64_t offset = static_cast<const char*>(pointer) - my_block->shared;
  if (offset < 0 || offset + bytes > cluster.launch->shared_bytes) fail("address outside shared memory");
  if (offset % alignment) fail("misaligned address in shared memory");
  return offset;
}

void end_transfers() {
  if (!inbound[my_block->rank].transfers.empty()) fail("a block ended with bytes on their way to it");
}

}  // namespace emulator

namespace exq {

using namespace emulator;

void ByteBarrier::reset() {
  shared_offset(this, sizeof *this, 8);
  mark_ = kIntact, parity_ = announced_ = missing_bytes_ = 0;
}

void ByteBarrier::check() const {
  if (mark_ != kIntact) fail("a barrier was never reset, or was overwritten");
}

void ByteBarrier::end_phase_if_full() {
  if (announced_ && !missing_bytes_) announced_ = false, parity_ ^= 1;
}

void ByteBarrier::expect(int bytes) {
  check();
  if (announced_) fail("a barrier was told to expect bytes twice in a phase");
  if (bytes < 0 || bytes >= 1 << 20) fail("a barrier cannot count so many bytes");
  announced_ = true, missing_bytes_ = bytes, ++inbound[my_block->rank].events;
  end_phase_if_full();
}

void ByteBarrier::wait(int phase_parity) {
  auto& [transfers, events] = inbound[my_block->rank];
  while (check(), parity_ == phase_parity) {
    if (!announced_ || transfers.find(this) == transfers.end()) {
      wait_for_change(events, events);
      continue;
    }
    const auto newest = std::prev(transfers.upper_bound(this));  // transfers keep no order
    newest->second.land(), missing_bytes_ -= newest->second.bytes;
    transfers.erase(newest);
    end_phase_if_full();
  }
}

// The limits of cuTensorMapEncodeTiled.
cudaError_t describe_boxes(BoxedMatrix& matrix, const void* first, int64_t rows, int columns, int64_t stride,
                           int box_rows) {
  if (!first || uintptr_t(first) % 16 || rows < 1 || rows > int64_t(1) << 32 || columns < 1 || stride % 8 ||
      stride < columns || 2 * stride >= int64_t(1) << 40 || box_rows < 1 || box_rows > 256)
    return cudaErrorInvalidValue;
  matrix = {static_cast<const uint16_t*>(first), rows, stride, columns, box_rows};
  return cudaSuccess;
}

void copy_box(void* to, const BoxedMatrix& matrix, int row, int column, ByteBarrier& barrier) {
  if (column % 8) fail("misaligned box in global memory");
  const int bytes = 2 * kBoxColumns * matrix.box_rows, offset = shared_offset(to, bytes, 1024);
  char* const shared = my_block->shared;
  start_transfer(my_block->rank, to, &barrier, {bytes, [=] { land_box(shared, offset, matrix, row, column); }});
}

void meet_cluster() { wait_at(cluster.barrier); }

void send_to_block(int rank, float* to, const float* values, ByteBarrier& barrier) {
  if (unsigned(rank) >= cluster.launch->cluster_blocks) fail("no such block in the cluster");
  const Block& block = cluster.blocks[rank];
  if (!block.barrier.members) fail("a write to a block that has ended");
  char* const there = block.shared + shared_offset(to, 16, 16);
  const auto its_barrier = reinterpret_cast<const ByteBarrier*>(block.shared + shared_offset(&barrier, 8, 8));
  its_barrier->check();
  const float4 sent{values[0], values[1], values[2], values[3]};
  start_transfer(rank, there, its_barrier, {sizeof sent, [=] { memcpy(there, &sent, sizeof sent); }});
}

}  // namespace exq
