// Multiplies each head's means of latents by the expansion's value rows. A task takes one head and some rows.
#include "cpu/formats/format.h"
#include "cpu/latent/entries.h"

namespace exq::latent {
namespace {

constexpr int kTaskRows = 48;

void unfold(Team& team, const WithFormat<ExqUnfold>& given) {
  const ExqUnfold& args = given.args;
  const ExqLatentHeads& heads = args.heads;
  const ExqExpansion& expansion = args.expansion;
  const ExqWeight& weight = expansion.weights.parts[0];
  ExqWeights weights = expansion.weights;
  if (weights.bits == kDenseBits) weights.span = kStage;  // as for a linear layer
  const int dtype = heads.dtype, latent = heads.latent, inputs = expansion.order ? weights.stages * kStage : latent;

  const Scratch<bool> has_mean(args.rows);
  memset(has_mean, 0, args.rows);
  for (const ExqQueryTile* tile = args.means.tiles; tile < args.means.tiles + *args.means.tile_count; ++tile)
    for (int row = tile->row - args.first_row, end = row + tile->tokens; row < end; ++row)
      if (0 <= row && row < args.rows) has_mean[row] = true;

  const int64_t room = least(kTaskRows, args.rows) * Block(*given.format, weights, inputs, dtype, 0).row_bytes();
  const Scratch<char> staged(team.size() * room);
  const int64_t operations = int64_t(args.rows) * heads.count * heads.value * latent;
  team.share(ceil_div(args.rows, kTaskRows) * heads.count, operations, [&](int64_t task, int thread) {
    const int64_t head = task % heads.count, first_row = task / heads.count * kTaskRows;
    const int rows = least<int64_t>(kTaskRows, args.rows - first_row);
    const auto index_of = [&](int64_t row) { return (first_row + row) * heads.count + head; };
    const Block block(*given.format, weights, inputs, dtype, rows, staged + thread * room);
    for (int row = 0; row < rows; ++row) {
      float mean[EXQ_LATENT_STAGES * kStage], ordered[EXQ_LATENT_STAGES * kStage];
      const char* const from = at(args.means.means, dtype, index_of(args.first_row + row) * latent);
      if (has_mean[first_row + row]) convert(mean, EXQ_F32, from, dtype, latent);
      else memset(mean, 0, latent * sizeof(float));
      if (args.merged) convert(at(args.merged, dtype, index_of(row) * latent), dtype, mean, EXQ_F32, latent);
      for (int i = 0; expansion.order && i < inputs; ++i)
        ordered[i] = expansion.order[i] < 0 ? 0 : mean[expansion.order[i]];
      block.stage(row, expansion.order ? ordered : mean);
    }
    const int first_value = first_output(heads, head) + heads.plain;
    for (int first = 0; first < heads.value; first += kTile) {
      TileSums sums[kTaskRows];
      block.multiply(weight.records, (first_value + first) / kTile, weight.outputs, sums);
      for (int i = 0, output = first_value + first; i < kTile; i += kLanes, output += kLanes) {
        const Floats scales = expansion.output_scale ? load<Floats>(expansion.output_scale + output) : splat(1);
        const Floats biases = weight.bias ? load_floats(at(weight.bias, dtype, output), dtype) : Floats{};
        for (int row = 0; row < rows; ++row) {
          char* const to = at(args.out, dtype, index_of(row) * heads.value + first + i);
          store_floats(to, dtype, fma(load<Floats>(sums[row].at + i), scales, biases));
        }
      }
    }
  });
}

}  // namespace
}  // namespace exq::latent

using namespace exq;

EXQ_API int exq_latent_unfold_any(const ExqQueue* queue, const ExqUnfold* args, FormatOf format_of) {
  return launch<latent::unfold>(*queue, WithFormat<ExqUnfold>{*args, format_of(&args->expansion.weights)});
}
