// LoRA's part of the C ABI.
#pragma once

#include "exq.h"

enum ExqLoraSize {
  EXQ_SLICE_RANKS = 4,
  EXQ_PIECE_COLUMNS = 512,
  EXQ_MIX_ROWS = 16,  // that share a list of slices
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

struct ExqAdaptedPart {
  const float* output_scale;  // optional; applies before the bias
  const ExqLora* slots;       // with a mix
  int32_t first_slice, slices;
  ExqLora only;  // it has no bias
};

// scale * a * x for each slice, on its way from A to B.
struct ExqLowRank {
  uint64_t* values;  // [rows, slice_count, 4, pieces], to be added up over the pieces; null without adapters
  // [row blocks, 1 + mix_slices]: the count of a block's slices in `rows`, then those slices, then zeros. It is on the
  // device, so one graph serves every mix of adapters. Null if each part has its `only` LoRA, on all rows.
  const ExqSlice* mix;
  ExqAdaptedPart parts[3];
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
  int32_t norm_offset;
};

EXQ_API int exq_lora_shrink(const ExqQueue*, const ExqShrink*);
