// Looks up rows of a table that stays in its files. The kernel reads them itself, so a mailbox only lists the files.
//
// A row is one system call. A memory map would kill the process if the file had been cut short.
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include <new>

#include "cpu/mapped/formats.h"
#include "cpu/runtime/launch.h"

struct ExqMailbox {
  const ExqShard* shards;
  int shard_count, row_bytes;
  int* failure;
};

namespace exq {
namespace {

constexpr int64_t kCallOperations = 4096;  // about what a system call costs
constexpr int kPastTheEnd = -1;

struct Place {
  int descriptor;  // -1 if the table has no such row
  int64_t offset;
};

Place place_of(const ExqMailbox& table, int64_t id) {
  int low = 0;
  for (int high = table.shard_count; low < high;) {
    const int middle = (low + high) / 2;
    table.shards[middle].end <= id ? low = middle + 1 : high = middle;
  }
  if (id < 0 || low == table.shard_count) return {-1, 0};
  const ExqShard* shard = table.shards + low;
  return {shard->descriptor, shard->offset + (id - (low ? shard[-1].end : 0)) * table.row_bytes};
}

// Returns 0, or the reason why the row cannot be read.
int read_row(const ExqMailbox& table, int64_t id, uint8_t* to) {
  const Place place = place_of(table, id);
  if (place.descriptor < 0) return kPastTheEnd;
  for (int done = 0; done < table.row_bytes;) {
    const ssize_t got = pread(place.descriptor, to + done, table.row_bytes - done, place.offset + done);
    if (got > 0) done += got;
    else if (got == 0 || errno != EINTR) return got ? errno : kPastTheEnd;
  }
  return 0;
}

// The disk then works on all rows at once, while the kernels before `take_rows` run.
void post_ids(Team& team, const ExqLookup& args) {
  team.share(args.count, args.count * kCallOperations, [&](int64_t row, int) {
    const Place place = place_of(*args.mailbox, args.ids[row]);
    if (place.descriptor < 0) return;
#ifdef __APPLE__
    radvisory advice{place.offset, args.mailbox->row_bytes};
    fcntl(place.descriptor, F_RDADVISE, &advice);
#else
    posix_fadvise(place.descriptor, place.offset, args.mailbox->row_bytes, POSIX_FADV_WILLNEED);
#endif
  });
}

void take_rows(Team& team, const ExqLookup& args) {
  const int dtype = args.dtype, width = args.width;
  team.share(args.count, args.count * (kCallOperations + width), [&](int64_t row, int) {
    char* const out = at(args.out, dtype, row * width);
    if (args.ids[row] < 0) return void(memset(out, 0, width * size_of(dtype)));
    uint8_t stored[EXQ_MAX_ROW_BYTES];
    if (const int reason = read_row(*args.mailbox, args.ids[row], stored)) {
      __atomic_store_n(args.mailbox->failure, reason, __ATOMIC_RELAXED);
      return void(memset(out, 0xff, width * size_of(dtype)));  // That is NaN in every dtype.
    }
    for (int first = 0; first < width; first += kRowBlock) {
      float values[kRowBlock] = {};
      decode_block(values, stored, args.format, first, least(kRowBlock, width - first));
      for (int i = 0; i < kRowBlock; i += kLanes)
        write(out, dtype, first + i, width, load<Floats>(values + i) * args.scale);
    }
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_mailbox_create(ExqMailbox** mailbox, const ExqShard* shards, int shard_count, int row_bytes, int,
                       int* failure) {
  *mailbox = new (std::nothrow) ExqMailbox{shards, shard_count, row_bytes, failure};
  return *mailbox ? kNoError : kOutOfMemory;
}

int exq_mailbox_destroy(ExqMailbox* mailbox) { return delete mailbox, kNoError; }
int exq_post_ids(const ExqQueue* queue, const ExqLookup* args) { return launch<post_ids>(*queue, *args); }
int exq_take_rows(const ExqQueue* queue, const ExqLookup* args) { return launch<take_rows>(*queue, *args); }
