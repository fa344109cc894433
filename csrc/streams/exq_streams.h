// Qwen4's residual streams and its n-gram layer. A row holds `count` streams of `width` values, side by side.
#pragma once

#include "matmul/exq_matmul.h"

enum ExqStreamsSize {
  EXQ_MAX_STREAMS = 8,
  EXQ_NARROW_STREAMS = 4,  // the only count that exq_mix_streams_narrow takes
};

// Adds a branch to each stream, times 2 sigmoid(logit / count), and then normalises each stream by itself.
struct ExqStreams {
  const void* values;
  const void* branch;  // optional: [rows, width]
  const void* logits;  // [rows, count], with a branch
  const void* norm;    // [count * width]; it multiplies by 1 + weight. Optional, with `normed`
  void* summed;        // optional; it may not be `values`
  void* normed;        // [rows, count * width]
  int64_t values_stride, summed_stride;
  int32_t rows, count, width, dtype;
  float norm_eps;
};

// out = silu(x / count), for contiguous values whose number is a multiple of 8. `out` may be x.
struct ExqStreamsActivation {
  const void* x;
  void* out;
  int64_t size;
  int32_t count, dtype;
};

// out = the mean over the streams of sigmoid(gates) * normed.
struct ExqStreamsMean {
  const void* gates;  // [rows, count * width], like the next
  const void* normed;
  void* out;
  int64_t out_stride;
  int32_t rows, count, width, dtype;
};

// All of that in two launches, with the linears between. It writes no `normed`, and needs `summed` with a branch.
// `down` and `up` have one format: integers, or dense.
struct ExqStreamsMix {
  ExqStreams streams;
  ExqWeights down, up;
  const void* inject;  // optional, with `logits`: dense [count, count * width]
  float* partials;     // scratch: [rows, count, 32 * (down.tiles + 1)]
  void* logits;        // [rows, count]
  void* out;
  int64_t out_stride;
};

// Finds each token's rows of the n-gram table. A state holds the last `size - 1` tokens as int64, oldest first.
struct ExqNgramRows {
  const ExqStateToken* tokens;
  const void* ids;             // one int64 for each row
  const int64_t* multipliers;  // [size]
  const int64_t* moduli;       // [(size - 1) * heads], like the next
  const int64_t* firsts;
  int64_t* out;  // [rows, (size - 1) * heads]; -1 for a row that only pads the batch
  int64_t ids_stride, offset, end_token;
  int32_t rows, size, heads;
};

// Gates the n-grams' value into each stream, and adds a dilated convolution of that. A state holds each channel's last
// (taps - 1) * dilation inputs, oldest first.
struct ExqNgrams {
  const ExqStateToken* tokens;
  const void* values;
  const void* projected;  // [rows, (count + 1) * width]: a key for each stream, and then the value
  const void* key_norm;   // [count * width], like the next two
  const void* query_norm;
  const void* output_norm;
  const void* filters;  // [count * width, taps]
  void* inputs;         // scratch for the convolution's inputs: [rows, count * width], like the next
  void* out;
  int64_t values_stride, offset;
  int32_t rows, count, width, taps, dilation, dtype;
  float norm_eps;
};

EXQ_API int exq_add_to_streams(const ExqQueue*, const ExqStreams*);
EXQ_API int exq_activate_streams(const ExqQueue*, const ExqStreamsActivation*);
EXQ_API int exq_mean_of_streams(const ExqQueue*, const ExqStreamsMean*);
EXQ_API int exq_mix_streams_narrow(const ExqQueue*, const ExqStreamsMix*);
EXQ_API int exq_ngram_rows(const ExqQueue*, const ExqNgramRows*);
EXQ_API int exq_add_ngrams(const ExqQueue*, const ExqNgrams*);
