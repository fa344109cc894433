#include "attention/append.cuh"
#include "general_attention/exq_general_attention.h"

int exq_general_append(const ExqQueue* queue, const ExqAttention* args) {
  return exq::attention::append::run<true, 128, 256, 512>(*queue, *args);
}
