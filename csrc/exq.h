// The C ABI. hf_exq/ops/abi.py mirrors these structs, and hf_exq/ops validates everything it puts in them.
// Functions return a cudaError_t. Strides count elements. Pointers are on the current device.
#pragma once

#include <stdint.h>

#define EXQ_API extern "C" __attribute__((visibility("default")))

enum ExqDtype { EXQ_F16, EXQ_BF16, EXQ_F32 };

// Sizes that launch shapes depend on. abi.py reads them from here.
enum ExqSize {
  EXQ_NARROW_ROWS = 16,     // the most that the narrow matmul takes
  EXQ_WARPGROUP_TILES = 2,  // of weights, in the Hopper matmul
  EXQ_RING_SLOTS = 8,       // the most that it has
  EXQ_SLICE_RANKS = 4,
  EXQ_PIECE_COLUMNS = 512,
  EXQ_MIX_ROWS = 16,     // that share a list of slices
  EXQ_DECODE_HEADS = 8,  // query heads in a block of the decode kernels
  EXQ_QUERY_TILE = 64,   // tokens times query heads, in a block of exq_attend_tiles
  EXQ_MAX_HEAD_SIZE = 128,
  EXQ_MAX_TOP_K = 1024,
};

// Where a kernel goes: onto the end of `graph` if there is one, else onto `stream`.
struct ExqQueue {
  void* stream;
  struct ExqGraph* graph;
  // The kernel may start, and read weights and biases, before the one ahead of it ends. No kernel in flight may write
  // them.
  int32_t overlap;
};

struct ExqWeight {
  const void* records;
  const void* bias;                  // optional, in the activations' dtype
  int32_t outputs;                   // 0 for an unused slot
  int32_t first_tile, first_output;  // tiles and outputs in the parts before
};

// Up to three weights of one format that read the same input. Their outputs lie side by side.
struct ExqWeights {
  int32_t tiles, stages, bits, span, scale_dtype, has_zeros, scale_row_bytes, code_bytes, tile_bytes, stage_bytes;
  ExqWeight parts[3];
};

// One LoRA on one weight, in PEFT's own tensors. Its rank is 0 where an adapter leaves the weight alone.
struct ExqLora {
  const void* a;     // [rank, inputs], aligned
  const void* b;     // [outputs, rank]
  const void* bias;  // optional
  int32_t rank, dtype;
  float scale;
};

// Four ranks of the adapter in a slot, and the rows of a block of EXQ_MIX_ROWS that they apply to.
struct ExqSlice {
  uint16_t slot;
  int16_t first_rank;  // -1 for the bias
  uint32_t rows;       // a bit each
};

// scale * a * x for each slice, on its way from A to B.
struct ExqLowRank {
  uint64_t* values;  // [rows, slice_count, 4, pieces], to be added up over the pieces; null without adapters
  // [row blocks, 1 + mix_slices]: the count of a block's slices in `rows`, then those slices, then zeros. It is on the
  // device, so one graph serves every mix of adapters. Null if each part has its `only` LoRA, on all rows.
  const ExqSlice* mix;
  struct {
    const float* output_scale;  // optional; applies before the bias
    const ExqLora* slots;       // with a mix
    int32_t first_slice, slices;
    ExqLora only;  // it has no bias
  } parts[3];
  int32_t mix_slices, slice_count, pieces;
  int32_t shrinking_blocks;  // of a narrow matmul, that compute the values in pieces; 0 after exq_lora_shrink
  uint32_t tag;              // marks values as written, so no older value may have it
};

// Computes the values whole, after an optional RMSNorm.
struct ExqShrink {
  ExqLowRank low_rank;
  const void* x;  // rows are 16-byte aligned
  const void* norm;
  int64_t x_stride, rows;
  int32_t row_splits;  // the blocks that share a row block
  int32_t inputs, dtype;
  float norm_eps;
};

struct ExqMatmul {
  const void* x;     // rows are 16-byte aligned
  const void* norm;  // optional RMSNorm weight applied to x first; one row only
  void* out;
  const void* residual;  // optional; strided like `out`, which it may be
  int64_t x_stride, out_stride, rows;
  int32_t inputs;  // a multiple of 8; later columns count as zero
  int32_t dtype;
  int32_t gated;  // out = silu(first part) * second part
  float norm_eps;
  int32_t block_rows, blocks, warps, depth, splits, shared_bytes, grid;  // see hf_exq/ops/launch_shapes.py
  ExqWeights weights;
  float* partials;  // [splits, rows, 32 * tiles]: for `expand`, or between a matmul's splits
  ExqLowRank low_rank;
};

// Writes outputs [first, first + count) as a dense [count, 128 * stages] matrix.
struct ExqDequantize {
  ExqWeights weights;
  void* out;
  int32_t first, count, dtype;
};

// out[r, c] = x[r, order[c]], zero where that is -1 or past `inputs`, after an optional RMSNorm.
struct ExqGather {
  const void* x;         // any alignment, but 16 bytes with a norm
  void* out;             // [rows, columns]
  const int32_t* order;  // optional; 16-byte aligned
  const void* norm;
  int64_t x_stride, rows;
  int32_t inputs, columns, dtype;
  float norm_eps;
};

// out = silu(x[:, :width]) * x[:, width:], both contiguous; width is a multiple of 8.
struct ExqGate {
  const void* x;
  void* out;
  int64_t rows;
  int32_t width, dtype;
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
  int32_t slot;      // -1 for a row that only fills the graph's size
  int32_t first;     // the first slot that is not padding
  int32_t position;  // for RoPE
};

// One layer's part of each page: [kv_heads, keys or values, page_tokens] heads or quantized entries.
struct ExqPages {
  const uint64_t* table;  // addresses; an entry is read only if the step needs that page
  int64_t offset;         // in bytes
  int32_t table_stride;
  int32_t page_shift;  // page_tokens = 1 << page_shift, at least 16
  int32_t bits;        // 16, 8 or 4
};

// Up to EXQ_QUERY_TILE queries of one sequence, and their share of its keys.
struct ExqQueryTile {
  int32_t row, tokens, slot;  // of its first token
  int32_t table;
  int32_t first, end;  // the slots that are not padding
  int32_t past;        // slots from here on are new in this step, and are read unrounded from `qkv`
  int32_t split, splits;
  int32_t partial;  // the first split's place in `partials`
};

// The batch is on the device, so one graph serves any sequences and lengths.
struct ExqAttention {
  ExqHeads heads;  // their size is a multiple of 16
  ExqPages pages;
  const ExqToken* tokens;
  const float* frequencies;  // [head_size / 2]
  void* out;                 // [rows, query_heads * head_size]; zeros for a query that has no key
  float* partials;           // sums of head_size + 4 floats: [rows, query_heads, splits], or [places, kv_heads, tile]
  int32_t* arrivals;         // [rows, query_heads], or [places, kv_heads]; zero before and after
  int32_t window;            // 0 for none
  int32_t splits;            // the most blocks that share a context, or the blocks that share the tiles
  float score_scale, rope_scale;
  const ExqQueryTile* tiles;
  const int32_t* tile_count;
  const void* upcoming[2];  // weights that a later kernel reads, 16-byte aligned
  int64_t upcoming_bytes;   // of each; may be 0
};

enum ExqDirection { EXQ_TO_PAGES = 0, EXQ_FROM_PAGES = 1, EXQ_UNPACKED_FROM_PAGES = 2 };

// Moves slots [slot, slot + columns) between the pages and tensors. Slots before a row's `first` read as zeros.
struct ExqTransfer {
  ExqPages pages;
  const ExqToken* sequences;  // one for each row; only `table` and `first` count
  void* keys;                 // aligned to 4 bytes, and to 8 if unpacked
  void* values;
  int64_t row_bytes, head_bytes, column_bytes;  // their strides
  int32_t rows, slot, columns, kv_heads, head_size, dtype, direction;
};

// Top-k, then top-p, then min-p, then the token with the largest probability / noise.
struct ExqSample {
  const float* scores;   // [rows, vocabulary]
  const float* noise;    // of the same shape, contiguous
  uint64_t* candidates;  // scratch, likewise; only for top-k
  int64_t* tokens;
  int32_t* failed;  // set if a row has a NaN, +inf or no finite score
  int64_t scores_stride;
  int32_t rows, vocabulary;
  int32_t top_k;       // 0 for none
  float dropped_mass;  // 1 - top_p
  float min_p;
};

EXQ_API int exq_matmul_narrow(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_tiled(const ExqQueue*, const ExqMatmul*);
EXQ_API int exq_matmul_hopper(const ExqQueue*, const ExqMatmul*);  // a library for sm_90a has it in place of the last
EXQ_API int exq_matmul_dense(const ExqQueue*, const ExqMatmul*);   // records are [outputs, inputs], in x's dtype
EXQ_API int exq_lora_shrink(const ExqQueue*, const ExqShrink*);
EXQ_API int exq_lora_expand(const ExqQueue*, const ExqMatmul*);  // completes any but the narrow one, with adapters
EXQ_API int exq_dequantize(const ExqQueue*, const ExqDequantize*);
EXQ_API int exq_gather(const ExqQueue*, const ExqGather*);
EXQ_API int exq_gate(const ExqQueue*, const ExqGate*);
// These two take one token of each sequence: they rotate it, store it and attend. The first has heads of 64 and 128.
EXQ_API int exq_decode(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_decode_quantized(const ExqQueue*, const ExqAttention*);
EXQ_API int exq_append(const ExqQueue*, const ExqAttention*);        // rotates any tokens in place, and stores them
EXQ_API int exq_attend_tiles(const ExqQueue*, const ExqAttention*);  // follows it
EXQ_API int exq_transfer(const ExqQueue*, const ExqTransfer*);
EXQ_API int exq_argmax(const ExqQueue*, const ExqSample*);  // reads scores, writes tokens
EXQ_API int exq_sample(const ExqQueue*, const ExqSample*);

EXQ_API int exq_graph_create(ExqGraph**);
EXQ_API int exq_graph_launch(ExqGraph*, void* stream);
EXQ_API void exq_graph_destroy(ExqGraph*);

EXQ_API int exq_upload(void* to, const void* host, int64_t bytes, void* stream);  // `host` may be reused at once

EXQ_API int exq_architecture();  // that the library was built for, as in 90
EXQ_API const char* exq_error_text(int error);
