#include "attention/decode_unquantized.cuh"
#include "general_attention/exq_general_attention.h"

int exq_general_decode(const ExqQueue* queue, const ExqAttention* args) {
  return exq::attention::decode::run<true, 64, 128, 256, 512>(*queue, *args);
}
