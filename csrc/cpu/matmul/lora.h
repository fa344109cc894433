// Finds the ranks of a band, for LoRA's shrink and for the matmul, which expands. exq_lora.h explains the words.
#pragma once

#include "cpu/vector/values.h"
#include "lora/exq_lora.h"

namespace exq {

constexpr int kBandRanks = EXQ_BAND_RANKS;

// One band of one part, for one row.
struct Band {
  const ExqLora* lora = nullptr;
  int first = 0, count = 0;  // its ranks. It has none if it does not apply, and one, at -1, if it is the bias
  float* values = nullptr;   // scale * a @ x

  Band(const ExqLowRank& low_rank, int part, int band, int64_t row) {
    const ExqAdaptedPart& adapted = low_rank.parts[part];
    lora = &adapted.only, first = band * kBandRanks;
    if (low_rank.mix) {
      const ExqBandList* list = low_rank.mix + row / EXQ_MIX_ROWS * (1 + low_rank.mix_bands);
      const auto use = load<ExqBand>(list + 1 + band);
      if (band >= list->count || !(use.rows >> row % EXQ_MIX_ROWS & 1)) return;
      lora = adapted.loras + use.index, first = use.first_rank;
    }
    count = first < 0 ? lora->bias != nullptr : most(0, least(kBandRanks, lora->rank - first));
    values =
        static_cast<float*>(low_rank.values) + (row * low_rank.band_count + adapted.first_band + band) * kBandRanks;
  }
};

}  // namespace exq
