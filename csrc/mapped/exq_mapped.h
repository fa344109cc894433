// The C ABI for tables that stay in their files. Within a step, the host reads the rows that the device asks for.
#pragma once

#include "exq.h"

// How a row is stored. The first three are ExqDtype's, and those after FP8 are GGUF's blocks of 32 values.
enum ExqRowFormat {
  EXQ_ROW_F16 = 0,
  EXQ_ROW_BF16 = 1,
  EXQ_ROW_F32 = 2,
  EXQ_ROW_FP8 = 3,
  EXQ_ROW_Q8_0 = 4,
  EXQ_ROW_Q4_0 = 5,
  EXQ_ROW_Q4_1 = 6,
  EXQ_ROW_Q5_0 = 7,
  EXQ_ROW_Q5_1 = 8,
  EXQ_ROW_IQ4_NL = 9,
  EXQ_ROW_MXFP4 = 10,
};

enum ExqRowSize {
  EXQ_MAX_ROW_BYTES = 32768,
};

// A run of adjacent rows in a file.
struct ExqShard {
  int64_t end;     // the number of rows in this shard and those before it
  int64_t offset;  // of its first row in the file
  int32_t descriptor;
};

// out[i] = scale * row ids[i] of the mailbox's table. A negative id gives zeros, and a row that cannot be read NaN.
struct ExqLookup {
  struct ExqMailbox* mailbox;
  const int64_t* ids;
  void* out;  // [count, width]
  int32_t count, width, format, dtype;
  float scale;
};

// A mailbox is pinned memory for the ids and rows of one lookup at a time. `shards` and `failure` must outlive it.
// A read that fails sets `failure` to its errno, or to -1 if the file or the table ends before the row.
EXQ_API int exq_mailbox_create(ExqMailbox**, const ExqShard* shards, int shard_count, int row_bytes, int most_rows,
                               int* failure);
EXQ_API int exq_mailbox_destroy(ExqMailbox*);  // waits for the device

// Other kernels may run between these two, while the host reads. The first needs only `mailbox`, `ids` and `count`.
EXQ_API int exq_post_ids(const ExqQueue*, const ExqLookup*);
EXQ_API int exq_take_rows(const ExqQueue*, const ExqLookup*);
