// The matmul, with its norm, adapters, gate and residual, and dequantizing.
//
// A unit is the tiles that make 32 outputs: two if gated, else one. A task is a few units for one block of rows.
#include "cpu/matmul/expand.h"
#include "cpu/formats/format.h"

namespace exq {
namespace {

constexpr int kSlabBlocks = 8;  // blocks that are staged at a time, which bounds the scratch
constexpr int kRowStep = 12;    // A block's rows are multiplied so many at a time, or a divisor of that.

// Writes a tile's outputs as its own linear gives them, for the block's rows from `first_row` on.
void linear(const ExqMatmul& args, const Block& block, int64_t first_row, int part, int tile, TileSums* sums) {
  const ExqWeight& weight = args.weights.parts[part];
  const int first = tile * kTile;
  const bool is_adapted = args.low_rank.values;
  if (is_adapted) prefetch_adapters(args.low_rank, part, first_row, first);
  block.multiply(weight.records, tile, weight.outputs, sums);
  for (int row = 0; is_adapted && row < block.rows; ++row)
    expand(args.low_rank, part, first_row + row, first, least(kTile, weight.outputs - first), sums[row]);
  const float* output_scale = is_adapted ? args.low_rank.parts[part].output_scale : nullptr;
  for (int i = 0; i < kTile; i += kLanes) {
    const Floats scales = output_scale ? read(output_scale, EXQ_F32, first + i, weight.outputs) : splat(1);
    const Floats biases = weight.bias ? read(weight.bias, args.dtype, first + i, weight.outputs) : Floats{};
    for (int row = 0; row < block.rows; ++row)
      store(sums[row].at + i, rounded(fma(load<Floats>(sums[row].at + i), scales, biases), args.dtype));
  }
}

int part_of(const ExqMatmul& args, int unit) {
  return args.gated ? 0 : (unit >= args.weights.parts[1].first_tile) + (unit >= args.weights.parts[2].first_tile);
}

// Prefetches one piece of a part's tiles [first, end). The first piece is the first tile's scale rows.
void prefetch_piece(const ExqWeights& weights, int part, int64_t first, int64_t end, int64_t piece) {
  const int64_t start = piece ? (piece - 1) * kPieceBytes : weights.code_bytes;
  const int64_t stop = least(start + kPieceBytes, (piece ? end - first : 1) * weights.tile_bytes);
  prefetch_bytes(static_cast<const char*>(weights.parts[part].records) + first * weights.tile_bytes + start,
                 stop - start);
}

// A thread starts with the norm, and with the units of its own share.
void prefetch_share(const void* arguments, int thread, int threads, int piece) {
  const ExqMatmul& args = static_cast<const WithFormat<ExqMatmul>*>(arguments)->args;
  if (!piece && args.norm) prefetch_bytes(args.norm, args.inputs * size_of(args.dtype));
  const int units = args.weights.tiles >> args.gated, unit = ceil_div(units * thread, threads);
  const int part = part_of(args, unit), first = unit - args.weights.parts[part].first_tile;
  const int64_t end = least(first + ceil_div(units, threads), ceil_div(args.weights.parts[part].outputs, kTile));
  if (!args.gated) return prefetch_piece(args.weights, part, first, end, piece);
  for (int half = 0; half < 2; ++half) prefetch_piece(args.weights, half, first, end, piece);
}

// Applies the gate and the residual to one row of a unit, and writes it.
EXQ_INLINE void finish(const ExqMatmul& args, int64_t row, int unit, const TileSums& sums, const TileSums& ups) {
  const ExqWeight& part = args.weights.parts[part_of(args, unit)];
  const int64_t start = row * args.out_stride + part.first_output;
  const int dtype = args.dtype;
  for (int i = 0, output = (unit - part.first_tile) * kTile; i < kTile; i += kLanes, output += kLanes) {
    Floats values = load<Floats>(sums.at + i);
    if (args.gated) values = rounded(activate(args.activation, values), dtype) * load<Floats>(ups.at + i);
    if (args.residual) values += read(at(args.residual, dtype, start), dtype, output, part.outputs);
    write(at(args.out, dtype, start), dtype, output, part.outputs, values);
  }
}

// Multiplies `count` units, as `units_in_task` describes.
void multiply_units(const ExqMatmul& args, const Block& block, int64_t first_row, int first_unit, int count) {
  const ExqWeight* parts = args.weights.parts;
  TileSums sums[kBlockRows], ups[kBlockRows];
  for (int unit = first_unit; unit < first_unit + count; ++unit) {
    const int part = part_of(args, unit);
    if (!args.gated && part < 2 && unit + 1 == parts[part + 1].first_tile && parts[part + 1].outputs)
      for (int piece = 0; piece <= kPrefetchBytes / kPieceBytes; ++piece)
        prefetch_piece(args.weights, part + 1, 0, 1, piece);
    const int tile = unit - parts[part].first_tile;
    for (int64_t row = first_row; row < first_row + block.rows; ++row)
      __builtin_prefetch(at(args.out, args.dtype, row * args.out_stride + parts[part].first_output + tile * kTile), 1,
                         2);
    linear(args, block, first_row, part, tile, sums + (unit - first_unit) * block.rows);
  }
  for (int unit = first_unit; unit < first_unit + count; ++unit) {
    if (args.gated) linear(args, block, first_row, 1, unit, ups);
    for (int row = 0; row < block.rows; ++row)
      finish(args, first_row + row, unit, sums[(unit - first_unit) * block.rows + row], ups[row]);
  }
}

// Each thread stages the row for itself, which takes less time than to fetch it from another core.
void multiply_one_row(Team& team, const WithFormat<ExqMatmul>& given) {
  const ExqMatmul& args = given.args;
  const int64_t columns = args.weights.stages * kStage;
  const int64_t row_bytes = Block(*given.format, args.weights, args.inputs, args.dtype, 0).row_bytes();
  const int64_t own_bytes = kPieceBytes * ceil_div(row_bytes + columns * sizeof(float), kPieceBytes);
  const Scratch<char> scratch(team.size() * own_bytes);
  const int units = args.weights.tiles >> args.gated, step = args.gated ? units_in_task(units, 1, team.size()) : 1;
  const auto run = [&given, &team, memory = static_cast<char*>(scratch), own_bytes, row_bytes, units, step](
                       int64_t task, int thread) {
    const ExqMatmul& args = given.args;
    const Block block(*given.format, args.weights, args.inputs, args.dtype, 1, memory + thread * own_bytes);
    if (team.is_first_task(thread)) {
      float* const values = reinterpret_cast<float*>(block.memory + row_bytes);
      Norm::of(args).apply(values, EXQ_F32, args.x, args.dtype, args.inputs);
      block.stage(0, values);
    }
    multiply_units(args, block, 0, task * step, least<int>(step, units - task * step));
  };
  team.share(ceil_div(units, step), columns * args.weights.tiles * kTile / 4, run);
}

void matmul(Team& team, const WithFormat<ExqMatmul>& given) {
  const ExqMatmul& args = given.args;
  if (args.rows == 1) return multiply_one_row(team, given);
  const int64_t columns = args.weights.stages * kStage, units = args.weights.tiles >> args.gated;
  const int64_t block_rows = kRowStep * ceil_div(args.rows, kRowStep * ceil_div(args.rows, kBlockRows));
  const int64_t slab_rows = least(args.rows, kSlabBlocks * block_rows);
  const int64_t row_bytes = Block(*given.format, args.weights, args.inputs, args.dtype, 0).row_bytes();
  const Scratch<char> staged(slab_rows * row_bytes);
  const Scratch<float> values(team.size() * columns);
  for (int64_t first = 0; first < args.rows; first += slab_rows) {
    const int64_t rows = least(slab_rows, args.rows - first);
    const auto block = [&](int64_t index) {
      const int64_t before = index * block_rows;
      return Block(*given.format, args.weights, args.inputs, args.dtype, least(block_rows, rows - before),
                   staged + before * row_bytes);
    };
    team.share(rows, 4 * rows * columns, [&](int64_t row, int thread) {
      float* const own = values + thread * columns;
      Norm::of(args).apply(own, EXQ_F32, at(args.x, args.dtype, (first + row) * args.x_stride), args.dtype,
                           args.inputs);
      block(row / block_rows).stage(row % block_rows, own);
    });
    const int64_t step = args.gated ? units_in_task(units, least(rows, block_rows), team.size()) : 1;
    const int64_t tasks = ceil_div(units, step);
    team.share(ceil_div(rows, block_rows) * tasks, rows * columns * units * kTile / 4, [&](int64_t task, int) {
      const int64_t index = task / tasks, unit = task % tasks * step;
      multiply_units(args, block(index), first + index * block_rows, unit, least(step, units - unit));
    });
  }
}

void dequantize(Team& team, const WithFormat<ExqDequantize>& given) {
  const ExqDequantize& args = given.args;
  const ExqWeight* parts = args.weights.parts;
  const int64_t columns = args.weights.stages * kStage, task_rows = args.ids ? 1 : kTile;
  const Scratch<float> scratch(team.size() * task_rows * columns);
  team.share(ceil_div(args.count, task_rows), args.count * columns, [&](int64_t task, int thread) {
    float* const values = scratch + thread * task_rows * columns;
    for (int64_t row = task * task_rows, end = least<int64_t>(row + task_rows, args.count), count; row < end;
         row += count) {
      const int64_t output = args.ids ? args.ids[row] : args.first + row;
      const ExqWeight& part =
          parts[args.ids ? 0 : (output >= parts[1].first_output) + (output >= parts[2].first_output)];
      const int64_t first = output - part.first_output;
      if (first < 0 || first >= part.outputs) {
        count = 1, memset(values, 0xff, columns * sizeof(float));  // NaN
      } else {
        count = least(least(end - row, part.outputs - first), kTile - first % kTile);
        dequantize_outputs(*given.format, args.weights, part.records, first, count, values);
      }
      convert(at(args.out, args.dtype, row * columns), args.dtype, values, EXQ_F32, count * columns);
    }
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

EXQ_API int exq_matmul_general(const ExqQueue* queue, const ExqMatmul* args, FormatOf format_of) {
  if (args->update.ranks || args->ungated) return kUnsupported;
  return launch<matmul>(*queue, WithFormat<ExqMatmul>{*args, format_of(&args->weights)},
                        args->weights.bits == kDenseBits ? nullptr : prefetch_share);
}

EXQ_API int exq_dequantize_any(const ExqQueue* queue, const ExqDequantize* args, FormatOf format_of) {
  if (args->a.ranks) return kUnsupported;  // This and the matmul's updates are for the fused training step.
  return launch<dequantize>(*queue, WithFormat<ExqDequantize>{*args, format_of(&args->weights)});
}
