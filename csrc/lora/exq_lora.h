// LoRA's part of the C ABI.
#pragma once

#include "exq.h"

enum ExqLoraSize {
  EXQ_BAND_RANKS = 16,
  EXQ_PIECE_COLUMNS = 512,
  EXQ_SHRINK_ROWS = 4,  // that a block of the narrow kernel takes at a time
  EXQ_MIX_ROWS = 16,    // that share a list of bands
};

// One LoRA on one weight, in PEFT's own tensors. Its rank is 0 where an adapter leaves the weight alone.
struct ExqLora {
  const void* a;     // [rank, inputs], aligned
  const void* b;     // [outputs, rank]
  const void* bias;  // optional
  int32_t rank, dtype;
  float scale;
};

// 16 ranks of the adapter in a slot, and the rows of a block of EXQ_MIX_ROWS that they apply to.
struct ExqBand {
  uint16_t slot;
  int16_t first_rank;  // -1 for the bias
  uint32_t rows;       // a bit each
};

// It stands before a row block's bands, which zeros fill up to `mix_bands`.
struct ExqBandList {
  int32_t count, earlier;  // the second counts those of all blocks before it
};

struct ExqAdaptedPart {
  const float* output_scale;  // optional; applies before the bias
  const ExqLora* slots;       // with a mix
  int32_t first_band, bands;
  ExqLora only;  // it has no bias
};

// scale * a * x for each band, on its way from A to B.
struct ExqLowRank {
  // [rows, band_count, 16] floats, or tagged words with one more dimension of pieces. Null without adapters.
  void* values;
  // A list for each row block. It is on the device, so one graph serves every mix of adapters. Null if each part has
  // its `only` LoRA, on all rows.
  const ExqBandList* mix;
  int32_t mix_bands, band_count, pieces;
  int32_t shrinking_blocks;  // of a narrow matmul, that compute the values in pieces; 0 after a shrink
  int32_t spare_warps;       // of each of its tiles, that multiply no weights
  uint32_t tag;              // marks pieces as written, so no older one may have it
  ExqAdaptedPart parts[3];
};

// Computes the values whole, after an optional RMSNorm.
struct ExqShrink {
  ExqLowRank low_rank;
  const void* x;  // rows are 16-byte aligned
  const void* norm;
  int64_t x_stride, rows;
  int32_t row_splits;       // the narrow kernel's blocks for a row block
  int32_t multiprocessors;  // which the wide kernel fills
  int32_t inputs, dtype;
  float norm_eps;
  int32_t norm_offset;
};

EXQ_API int exq_lora_shrink_narrow(const ExqQueue*, const ExqShrink*);
EXQ_API int exq_lora_shrink_wide(const ExqQueue*, const ExqShrink*);
