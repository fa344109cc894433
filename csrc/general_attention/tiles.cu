#include "attention/tiles.cuh"
#include "general_attention/exq_general_attention.h"

int exq_general_attend_tiles(const ExqQueue* queue, const ExqAttention* args) {
  return exq::attention::tiles::run<true, 128, 256, 512>(*queue, *args);
}
