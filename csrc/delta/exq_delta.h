// The gated delta net's part of the C ABI. A segment is one sequence's adjacent rows in a step.
//
// For each delta layer, a sequence's state holds an fp32 matrix for each value head, [value, key], and then each
// channel's last inputs, oldest first. A step reads one state and writes to others, so the one it read stays valid.
#pragma once

#include "exq.h"

enum ExqDeltaSize {
  EXQ_DELTA_HEAD_SIZE = 128,  // for both keys and values
  EXQ_DELTA_TAPS = 4,
  EXQ_DELTA_SCRATCHES = 5,
};

// The heads of the convolution's channels are the queries', the keys' and then the values'.
struct ExqDelta {
  const void* projected;  // [rows, channels + value_heads * 128]: the channels, then the output's gates
  const void* rates;      // [rows, 2 * value_heads]: the logits of beta, then those of the decay
  const void* taps;       // [channels, 4]
  const void* decay_log;  // [value_heads], like the next
  const void* decay_bias;
  const void* norm;  // [128]
  const ExqStateToken* tokens;
  const int32_t* segments;  // the number of segments, then each one's first row and number of rows
  float* mixed;             // scratch for exq_delta_scan: [rows, channels + 4 * value_heads]
  void* out;                // [rows, value_heads * 128]
  int64_t offset;           // this layer's offset in a state, in bytes
  int32_t rows, key_heads, value_heads, dtype, decay_log_dtype, decay_bias_dtype;
  int32_t segment_blocks;  // blocks that share the segments
  float norm_eps;
  int32_t sigmoid_gate;  // whether the output's gate is a sigmoid, and not SiLU
};

// A layer in training, where every segment starts from zeros and no state is kept. training.cu has the formulas.
struct ExqDeltaTraining {
  ExqDelta layer;
  void* raw;      // [rows, value_heads * 128]: the output before its gated norm. The forward writes this and the next
  float* errors;  // the same shape: each value, less what the state recalled for its key
  const void* grad;      // the same shape: the gradient of the output. Only the backward has this and the rest
  float* scratch;        // [EXQ_DELTA_SCRATCHES, rows, value_heads * 128]
  void* convolved_grad;  // [rows, channels]: the gradient of the convolution's output
  void* projected_grad;
  float* rate_grads;  // [2, value_heads, rows]: the gradients of beta, and of the running sum of log(decay)
};

EXQ_API int exq_delta_forward(const ExqQueue*, const ExqDeltaTraining*);
EXQ_API int exq_delta_backward(const ExqQueue*, const ExqDeltaTraining*);
EXQ_API int exq_delta_decode(const ExqQueue*, const ExqDelta*);  // for one new token of each sequence
EXQ_API int exq_delta_scan(const ExqQueue*, const ExqDelta*);    // for any number of new tokens
