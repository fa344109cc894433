// The product of staged rows and one tile of a weight. The linears' and the experts' matmuls are built from it.
//
// One thread computes all of an output, in a fixed order, so the number of threads changes no bit of a result.
#pragma once

#include "cpu/runtime/launch.h"
#include "matmul/exq_matmul.h"

namespace exq {

constexpr int kTile = 32;
constexpr int kStage = 128;
constexpr int kBlockRows = 96;  // the most rows that share one reading of a tile

struct Format;

// Each family of formats exports one of these, as `exq_format` and its suffix. A kernel that reads weights is given it
// as a third argument.
using FormatOf = const Format* (*)(const ExqWeights*);

template <class Arguments>
struct WithFormat {
  Arguments args;
  const Format* format;
};

// One row's outputs for one tile, in their order.
struct alignas(64) TileSums {
  float at[kTile];
};

// Up to kBlockRows rows of activations, in the form that a format multiplies.
class Block {
 public:
  // `dtype` is the activations'. With 16 bits they are staged as int16 where the format allows, and otherwise as fp32.
  Block(const Format& format, const ExqWeights& weights, int inputs, int dtype, int rows, void* memory = nullptr);

  // Returns the memory that one row takes. A block needs that for each row, aligned to 64 bytes.
  int64_t row_bytes() const;

  // Stages a row from its `inputs` floats. `values` has room for whole stages, and is overwritten.
  void stage(int row, float* values) const;

  // Writes each row's product with a tile. `records` is the weight, and `outputs` how many it has in all.
  void multiply(const void* records, int tile, int outputs, TileSums* sums) const;

  const Format& format;
  const ExqWeights& weights;
  const int inputs, dtype, rows;
  const bool is_integer;
  char* const memory;
};

// Returns how many of a gated matmul's `units` a task takes. It reads all their gates before their ups, as the
// processor's prefetching starts anew at each jump. Each thread still gets several tasks, so that all end together.
inline int units_in_task(int64_t units, int64_t rows, int threads) {
  return most<int64_t>(1, least(least<int64_t>(8, kBlockRows / rows), units / (6 * threads)));
}

// Writes `count` outputs' weights from `first` on, which lie in one tile, as rows of 128 * stages floats.
void dequantize_outputs(const Format& format, const ExqWeights& weights, const void* records, int first, int count,
                        float* out);

}  // namespace exq
