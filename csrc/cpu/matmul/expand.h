// Multiplies LoRA's low-rank values by B, for one tile of the matmul.
#pragma once

#include "cpu/matmul/lora.h"
#include "cpu/matmul/product.h"

namespace exq {

// Returns each vector's sum, in that vector's lane.
EXQ_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i)
      vectors[i] = interleave<0>(vectors[i], vectors[i + half]) + interleave<1>(vectors[i], vectors[i + half]);
  return vectors[0];
}

// Returns a whole band's product with B, for kLanes outputs.
template <int Dtype>
Floats expand_whole(const char* b, int64_t rank, const float* values) {
  Floats products[kLanes] = {};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kBandRanks; j += kLanes)
      products[i] = fma(load_floats(at(b, Dtype, i * rank + j), Dtype), load<Floats>(values + j), products[i]);
  return sum_each(products);
}

// The same for any band, and for `count` outputs from `first` on.
inline Floats expand_band(const Band& band, int first, int count) {
  const ExqLora& lora = *band.lora;
  if (band.first < 0) return lora.scale * read(lora.bias, lora.dtype, first, first + count);
  const char* b = at(lora.b, lora.dtype, int64_t(first) * lora.rank + band.first);
  const auto expand = lora.dtype == EXQ_F32    ? expand_whole<EXQ_F32>
                      : lora.dtype == EXQ_BF16 ? expand_whole<EXQ_BF16>
                                               : expand_whole<EXQ_F16>;
  if (count >= kLanes && band.count == kBandRanks) return expand(b, lora.rank, band.values);
  float padded[kLanes][kBandRanks] = {};
  const int bytes = size_of(lora.dtype);
  for (int i = 0; i < least(count, kLanes); ++i)
    memcpy(at(padded, lora.dtype, i * kBandRanks), b + i * lora.rank * bytes, band.count * bytes);
  return expand(at(padded, lora.dtype, 0), kBandRanks, band.values);
}

// Adds one row's adapters to `count` outputs of a part, from `first` on.
inline void expand(const ExqLowRank& low_rank, int part, int64_t row, int first, int count, TileSums& sums) {
  for (int index = 0; index < low_rank.parts[part].bands; ++index) {
    const Band band(low_rank, part, index, row);
    for (int i = 0; band.count && i < count; i += kLanes)
      store(sums.at + i, load<Floats>(sums.at + i) + expand_band(band, first + i, count - i));
  }
}

inline void prefetch_adapters(const ExqLowRank& low_rank, int part, int64_t row, int first) {
  for (int index = 0; index < low_rank.parts[part].bands; ++index) {
    const Band band(low_rank, part, index, row);
    if (!band.count || band.first) continue;
    const int bytes = kTile * band.lora->rank * size_of(band.lora->dtype);
    const char* b = at(band.lora->b, band.lora->dtype, int64_t(first) * band.lora->rank);
    prefetch_bytes(b, bytes), __builtin_prefetch(b + bytes + 4096);  // The processor then looks up the next page.
  }
}

}  // namespace exq
