// Reads and applies LoRA's factors on experts and routers. They are rounded to the activations' dtype as they are read,
// as PEFT's own layer rounds them, so B gives the same bits in place and from its copy.
#pragma once

#include "cpu/experts/choices.h"

namespace exq::experts {

inline int low_width(const ExqExpertTerm& term) { return (term.rank + 7) & -8; }

// Reads `count` values that lie `step` apart, and rounds them to `dtype`. Zeros fill the last vector of `to`.
inline void read_factor(float* to, int dtype, const char* from, int from_dtype, int64_t step, int count) {
  for (int i = 0; i < count; i += kLanes) {
    Floats values = {};
    if (step == 1) values = read(from, from_dtype, i, count);
    else
      for (int lane = 0; lane < least(kLanes, count - i); ++lane)
        values[lane] = read_one(from, from_dtype, (i + lane) * step);
    store(to + i, from_dtype == dtype ? values : rounded(values, dtype));
  }
}

// Fills an adapter's `low` for some batches. `row_at` returns the row of x for a place.
template <class BatchAt, class RowAt>
void shrink(Team& team, const ExqExpertTerm& term, int inputs, int dtype, int batches, int64_t rows, BatchAt batch_at,
            RowAt row_at) {
  const int64_t width = low_width(term), room = ceil_div(inputs, kLanes) * kLanes;
  const Scratch<float> scratch(team.size() * room);
  team.share(batches * width, rows * term.rank * inputs, [&](int64_t task, int thread) {
    const ExqExpertBatch batch = batch_at(task / width);
    const int rank = task % width;
    float* const a = scratch + thread * room;
    if (batch.rows && rank < term.rank) {
      const char* first = at(term.a, term.dtype, batch.expert * term.a_strides[0] + rank * term.a_strides[1]);
      read_factor(a, dtype, first, term.dtype, term.a_strides[2], inputs);
    }
    for (int place = batch.first; place < batch.first + batch.rows; ++place)
      write_one(term.low, dtype, place * width + rank, rank < term.rank ? dot(row_at(place), dtype, a, inputs) : 0);
  });
}

constexpr int kTermOutputs = 32;

// Adds the adapters to up to kTermOutputs sums for each row of a batch. Those rows are kTermOutputs apart. The sums are
// of every `step`-th of B's outputs, from `first` on.
inline void add_terms(const ExqExpertTerm (&terms)[EXQ_EXPERT_TERMS], int dtype, ExqExpertBatch batch, int64_t first,
                      int step, int outputs, float* sums) {
  constexpr int kBand = 32;
  for (const ExqExpertTerm& term : terms) {
    if (!term.rank) break;
    const char* const copies = term.copies ? static_cast<const char*>(*term.copies) : nullptr;
    const int b_dtype = copies ? dtype : term.dtype;
    const char* const b = copies
                              ? at(copies + term.copy_offset, dtype, int64_t(batch.expert) * term.outputs * term.rank)
                              : at(term.b, b_dtype, batch.expert * term.b_strides[0]);
    const int64_t output_stride = copies ? term.rank : term.b_strides[1], rank_stride = copies ? 1 : term.b_strides[2];
    for (int rank = 0; rank < term.rank; rank += kBand) {
      const int ranks = least(kBand, term.rank - rank);
      alignas(64) float band[kTermOutputs][kBand], low[kBand];
      for (int output = 0; output < outputs; ++output) {
        const char* from = at(b, b_dtype, (first + output * step) * output_stride + rank * rank_stride);
        read_factor(band[output], dtype, from, b_dtype, rank_stride, ranks);
      }
      for (int row = 0; row < batch.rows; ++row) {
        read_factor(low, dtype, at(term.low, dtype, int64_t(batch.first + row) * low_width(term) + rank), dtype, 1,
                    ranks);
        for (int output = 0; output < outputs; ++output) {
          Floats products = load<Floats>(band[output]) * load<Floats>(low);
          for (int i = kLanes; i < ranks; i += kLanes)
            products = fma(load<Floats>(band[output] + i), load<Floats>(low + i), products);
          sums[row * kTermOutputs + output] += term.scale * sum(products);
        }
      }
    }
  }
}

}  // namespace exq::experts
