// Attention's part of the C ABI. A decode kernel takes one token of each sequence, and rotates it, stores it and
// attends. For longer steps, an append kernel rotates and stores, and a query-tile kernel then attends.
#pragma once

#include "exq.h"

enum ExqAttentionSize {
  EXQ_DECODE_HEADS = 8,       // query heads in a block of the decode kernels
  EXQ_QUERY_TILE = 64,        // the most tokens times query heads in a query tile
  EXQ_PLAIN_HEAD_SIZE = 128,  // the widest head of the plain kernels; wider ones are cut into slices of this
  EXQ_MAX_HEAD_SIZE = 512,
  EXQ_QUERY_TILE_WARPS = 8,  // warps in a block for sliced heads; each has 16 queries of one slice
  EXQ_QUERY_TILE_KEYS = 16,  // keys in each buffer of such a block
  EXQ_QUERY_TILE_BUFFERS = 3,
};

// A contiguous projection whose rows hold the query heads, then the key heads, then the value heads.
struct ExqHeads {
  void* qkv;
  const void* query_norm;  // optional per-head RMSNorm weights
  const void* key_norm;
  int64_t rows;
  int32_t query_heads, kv_heads, head_size, dtype;
  float norm_eps;
};

// A row of a step. A sequence's tokens have slots 0, 1, ..., which lie in its pages in turn.
struct ExqToken {
  int32_t table;     // where its sequence's pages start in the page table
  int32_t slot;      // -1 for a row that only pads the batch to the graph's size
  int32_t first;     // the first slot that is not padding
  int32_t position;  // for RoPE
};

// Locates one layer's part of each page, which is [kv_heads, 2, page_tokens] entries: the keys, then the values. An
// entry is one head of one token, in 16 bits or quantized.
struct ExqPages {
  const uint64_t* table;  // addresses; an entry is read only if the step needs that page
  int64_t offset;         // in bytes
  int32_t table_stride;
  int32_t page_shift;  // page_tokens = 1 << page_shift, at least 16
  int32_t bits;        // 16, 8 or 4
};

// Up to EXQ_QUERY_TILE queries of one sequence, and their share of its keys.
struct ExqQueryTile {
  int32_t row, tokens, slot;  // `row` and `slot` are its first token's
  int32_t table;
  int32_t first, end;  // the slots that are not padding
  int32_t past;        // slots from here on are new in this step, and are read unrounded from `qkv`
  int32_t split, splits;
  int32_t partial;    // the first split's place in `partials`
  int32_t image_end;  // the slot after the image that the tokens are in, or 0
  int32_t unused;
};

// How heads differ from Llama's. Only the `General` kernels read this.
struct ExqVariant {
  int32_t pairs;        // how many pairs RoPE rotates, among a head's first values
  int32_t adjacent;     // RoPE pairs 2i with 2i + 1, and not i with i + pairs
  int32_t norm_offset;  // 1 if the query and key norms multiply by 1 + their weight
  int32_t normalises_values;
  int32_t gated;          // each query head is followed by the logits of its output's gates
  int32_t shares_kv;      // an earlier layer has stored the keys and values, and left them in `qkv`
  int32_t sees_images;    // a token of an image attends to all of that image
  int32_t growth_period;  // queries are multiplied by 1 + query_growth * ln(1 + position / growth_period), unless 0
  float query_growth;
  float soft_cap;                      // the scores' tanh cap; 0 for none
  const void* sinks;                   // optional: one more logit for each query head, which has no value
  uint64_t height_pairs, width_pairs;  // a bit for each pair that is rotated by a token's height, or width
  const int32_t* spatial;              // [rows, 2]: heights and widths; null if they equal the token's position
};

// The batch is on the device, so one graph serves any sequences and lengths.
struct ExqAttention {
  ExqHeads heads;  // the head size is a multiple of 16
  ExqPages pages;
  const ExqToken* tokens;
  const float* frequencies;  // [head_size / 2]
  void* out;                 // [rows, query_heads * head_size]; zeros for a query that has no key
  // The splits' sums, as in softmax.cuh: [rows, query_heads, splits] or [places, kv_heads, queries].
  float* partials;
  int32_t* arrivals;  // counters, zero between launches: [rows, query_heads] or [places, kv_heads]
  int32_t window;     // 0 for none
  int32_t splits;     // the most blocks that share a context, or the blocks that share the query tiles
  float score_scale, rope_scale;
  const ExqQueryTile* tiles;
  const int32_t* tile_count;
  const void* upcoming[2];  // weights that a later kernel reads, 16-byte aligned
  int64_t upcoming_bytes;   // the size of each; may be 0
  ExqVariant variant;
  int32_t buffers;  // the length of the query-tile kernel's ring, for sliced heads
};

enum ExqDirection { EXQ_TO_PAGES = 0, EXQ_FROM_PAGES = 1, EXQ_UNPACKED_FROM_PAGES = 2 };

// Moves slots [slot, slot + columns) between the pages and tensors. Slots before a row's `first` read as zeros.
struct ExqTransfer {
  ExqPages pages;
  const ExqToken* sequences;  // one for each row; only `table` and `first` count
  void* keys;                 // aligned to 4 bytes, and to 8 if unpacked
  void* values;
  int64_t row_bytes, head_bytes, column_bytes;  // the strides of `keys` and `values`
  int32_t rows, slot, columns, kv_heads, head_size, dtype, direction;
};

EXQ_API int exq_decode_quantized(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_transfer(const ExqQueue*, const ExqTransfer*);
