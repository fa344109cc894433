// The kernels for heads like Llama's: up to 128 wide, and with no ExqVariant. general_attention/ has the others.
#include "attention/append.cuh"
#include "attention/decode_unquantized.cuh"
#include "attention/tiles.cuh"

using namespace exq::attention;

int exq_decode(const ExqQueue* queue, const ExqAttention* args) { return decode::run<false, 64, 128>(*queue, *args); }

int exq_append(const ExqQueue* queue, const ExqAttention* args) { return append::run<false, 128>(*queue, *args); }

int exq_attend_tiles(const ExqQueue* queue, const ExqAttention* args) {
  return tiles::run<false, 64, 128>(*queue, *args);
}
