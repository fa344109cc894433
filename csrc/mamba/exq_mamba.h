// Mamba-2's part of the C ABI. A segment is one sequence's adjacent rows in a step.
//
// For each token, a head's matrix becomes S = exp(-exp(decay_log) time) S + time key value', and the head gives
// S'query + skip value. Mamba's paper calls the values x, the keys B and the queries C. Adjacent heads form a group,
// which shares its keys and queries.
//
// For each layer, a sequence's state holds an fp32 matrix for each head, [value, key], and then each channel's last
// inputs, oldest first. A step reads one state and writes to others, so the one it read stays valid.
#pragma once

#include "exq.h"

enum ExqMambaSize {
  EXQ_MAMBA_KEY_SIZE = 128,
  EXQ_MAMBA_TAPS = 4,
  EXQ_MAMBA_HEAD_STEP = 8,    // a head's size is a multiple of this
  EXQ_MAMBA_GROUP_STEP = 32,  // and a group's values are a multiple of this
  EXQ_MAMBA_MAX_NORM = 16384,
};

// The convolution's channels are all heads' values, each group's key, and then each group's query.
struct ExqMamba {
  const void* projected;  // [rows, values + channels + heads]: the output's gates, the channels, the times' logits
  const void* taps;       // [channels, 4]
  const void* bias;       // optional: [channels]
  const void* decay_log;  // [heads], like the next two
  const void* time_bias;
  const void* skip;
  const void* norm;  // [values]
  const ExqStateToken* tokens;
  const int32_t* segments;  // the number of segments, then each one's first row and number of rows
  float* mixed;             // scratch: [rows, channels + 4 * heads]
  void* out;                // [rows, values]
  int64_t offset;           // this layer's offset in a state, in bytes
  int32_t rows, heads, head_size, groups, dtype, decay_log_dtype, time_bias_dtype, skip_dtype;
  int32_t segment_blocks;  // blocks that share the segments
  int32_t norm_size;       // so many adjacent values are normalised together
  float norm_eps;
  float least_time, most_time;
};

EXQ_API int exq_mamba_decode(const ExqQueue*, const ExqMamba*);  // for one new token of each sequence
EXQ_API int exq_mamba_scan(const ExqQueue*, const ExqMamba*);    // for any number of new tokens
