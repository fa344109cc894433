// Multiplies each choice's row by its own expert's weight, with the bias, the adapters and the gate.
//
// A batch is some choices of the same expert, so only chosen experts are read, and each once for all of its rows. A
// task is the tiles that make a few times 32 outputs, for one batch. Adjacent tasks read adjacent memory.
#include "cpu/experts/terms.h"
#include "cpu/matmul/product.h"

namespace exq::experts {
namespace {

constexpr int kSlabRows = 6 * kBlockRows;  // rows that are staged at a time, which bounds the scratch
static_assert(kBlockRows >= 96, "CPU_BATCH_ROWS in hf_exq/ops/launch/shapes.py must fit a block");
static_assert(kTermOutputs == kTile);

// Writes one part's outputs for a tile, as its own linear gives them.
void linear(const ExqExpertMatmul& args, const Block& block, ExqExpertBatch batch, int part, int tile, TileSums* sums) {
  const ExqExpertPart& own = args.parts[part];
  const int dtype = block.dtype, count = least(kTile, args.outputs - tile * kTile);
  const int64_t first = own.first + int64_t(tile) * kTile * own.step;  // among the outputs of the bias and of B
  const int64_t expert_bytes = int64_t(args.weights.tiles) * args.weights.tile_bytes;
  block.multiply(static_cast<const char*>(own.records) + batch.expert * expert_bytes, tile, args.outputs, sums);
  if (args.terms[0].rank) add_terms(args.terms, dtype, batch, first, own.step, count, reinterpret_cast<float*>(sums));
  TileSums bias = {};
  if (args.bias)
    read_factor(bias.at, dtype, at(args.bias, dtype, batch.expert * args.bias_stride + first), dtype, own.step, count);
  for (int row = 0; row < batch.rows; ++row)
    for (int i = 0; i < kTile; i += kLanes)
      store(sums[row].at + i, rounded(load<Floats>(sums[row].at + i) + load<Floats>(bias.at + i), dtype));
}

// Clamps and gates. A NaN survives the comparisons.
EXQ_INLINE Floats gate_of(const ExqGating& gating, Floats gates, Floats ups, int dtype) {
  const Floats limit = splat(gating.limit);
  gates = select(gates > limit, limit, gates), ups = select(ups > limit, limit, select(ups < -limit, -limit, ups));
  return rounded(activate(gating.activation, gates), dtype) * (ups + gating.up_offset);
}

// Writes a tile's outputs, given its first part's.
void finish_tile(const ExqExpertMatmul& args, const Block& block, ExqExpertBatch batch, int tile,
                 const TileSums* sums) {
  const int dtype = block.dtype, width = args.weights.tiles * kTile, count = args.outputs - tile * kTile;
  TileSums ups[kBlockRows];
  if (args.gated) linear(args, block, batch, 1, tile, ups);
  for (int row = 0; row < batch.rows; ++row) {
    const int64_t first = int64_t(choice_at(args.choices, batch.first + row)) * width + tile * kTile;
    for (int i = 0; i < kTile; i += kLanes) {
      Floats values = load<Floats>(sums[row].at + i);
      if (args.gated) values = gate_of(args.gating, values, load<Floats>(ups[row].at + i), dtype);
      else if (args.gates_itself) values = gate_of(args.gating, values, values, dtype);
      else if (args.gates)
        values = gate_of(args.gating, load_floats(at(args.gates, dtype, first + i), dtype), values, dtype);
      store_floats(at(args.out, dtype, first + i), dtype, values);
    }
    if (count < kTile) memset(at(args.out, dtype, first + count), 0, (kTile - count) * size_of(dtype));
  }
}

// A batch, and the first of its rows among the staged ones.
struct Staged {
  ExqExpertBatch batch;
  int first_row;
  bool is_repeat;  // Its lone row is that of the batch before, as when one token goes to several experts.
};

void matmul(Team& team, const WithFormat<ExqExpertMatmul>& given) {
  const ExqExpertMatmul& args = given.args;
  const ExqExpertInput& input = args.input;
  const ExqChoices& choices = args.choices;
  const int64_t columns = args.weights.stages * kStage, tiles = args.weights.tiles;
  const int64_t row_bytes = Block(*given.format, args.weights, input.inputs, input.dtype, 0).row_bytes();
  const Scratch<char> memory(least(choices.count, kSlabRows) * row_bytes);
  const Scratch<float> values(team.size() * columns);
  const auto x_of = [&](ExqExpertBatch batch, int row) { return row_of(input, choice_at(choices, batch.first + row)); };
  const auto block_of = [&](const Staged& own) {
    return Block(*given.format, args.weights, input.inputs, input.dtype, own.batch.rows,
                 memory + own.first_row * row_bytes);
  };

  for (int next = 0; next < choices.batch_count;) {
    Staged slab[kSlabRows];
    int count = 0, staged_rows = 0, rows = 0, most_rows = 1;
    for (; next < choices.batch_count; ++next) {
      const ExqExpertBatch batch = batch_at(choices, next);
      if (!batch.rows) continue;
      if (rows + batch.rows > kSlabRows) break;
      const bool is_repeat = count && batch.rows == 1 && slab[count - 1].batch.rows == 1 &&
                             x_of(batch, 0) == x_of(slab[count - 1].batch, 0);
      if (!is_repeat) staged_rows += batch.rows;
      slab[count++] = {batch, staged_rows - batch.rows, is_repeat}, rows += batch.rows;
      most_rows = most(most_rows, batch.rows);
    }
    team.share(count, staged_rows * columns, [&](int64_t task, int thread) {
      const Staged& own = slab[task];
      float* const row_values = values + thread * columns;
      for (int row = 0; !own.is_repeat && row < own.batch.rows; ++row) {
        convert(row_values, EXQ_F32, x_of(own.batch, row), input.dtype, input.inputs);
        block_of(own).stage(row, row_values);
      }
    });
    const int64_t step = args.gated ? units_in_task(count * tiles, most_rows, team.size()) : 1,
                  tasks = ceil_div(tiles, step);
    team.share(count * tasks, rows * columns * tiles * kTile / 4, [&](int64_t task, int) {
      const Staged& own = slab[task / tasks];
      const Block block = block_of(own);
      const int first = task % tasks * step, end = least(first + step, tiles);
      TileSums sums[kBlockRows];
      for (int tile = first; tile < end; ++tile)
        linear(args, block, own.batch, 0, tile, sums + (tile - first) * block.rows);
      for (int tile = first; tile < end; ++tile)
        finish_tile(args, block, own.batch, tile, sums + (tile - first) * block.rows);
    });
  }
}

}  // namespace
}  // namespace exq::experts

using namespace exq;

EXQ_API int exq_experts(const ExqQueue* queue, const ExqExpertMatmul* args, FormatOf format_of) {
  return launch<experts::matmul>(*queue, WithFormat<ExqExpertMatmul>{*args, format_of(&args->weights)});
}
