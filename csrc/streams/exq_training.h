// The backwards of the passes over the streams. exq_streams.h has their forwards. All tensors are contiguous.
#pragma once

#include "streams/exq_streams.h"

// The backward of adding a branch to each stream. The streams' own gradient is `grad` itself.
struct ExqStreamsAddBackward {
  const void* grad;    // [rows, count * width]
  void* branch;        // [rows, width]. It becomes its own gradient
  const void* logits;  // [rows, count], like the next
  void* logit_grads;
  int32_t rows, count, width, dtype;
};

struct ExqStreamsMeanBackward {
  const void* grad;  // [rows, width]
  void* gates;       // [rows, count * width], like the next two. They become their own gradient
  const void* normed;
  void* normed_grad;
  int32_t rows, count, width, dtype;
};

EXQ_API int exq_add_to_streams_backward(const ExqQueue*, const ExqStreamsAddBackward*);
EXQ_API int exq_mean_of_streams_backward(const ExqQueue*, const ExqStreamsMeanBackward*);
// `out` holds the gradient of the result, and becomes that of x.
EXQ_API int exq_activate_streams_backward(const ExqQueue*, const ExqStreamsActivation*);
