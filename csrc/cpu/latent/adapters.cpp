// Adds the expansion's LoRAs to what fold.cpp or unfold.cpp has computed without them.
//
// A folded query gains A.T @ B.T @ query, with B's key rows. An output gains B @ A @ mean, with B's value rows. A bias
// of the keys moves all of a head's scores alike, so only that of the values counts. A task is one head of one row.
#include "cpu/latent/entries.h"
#include "cpu/matmul/lora.h"
#include "cpu/runtime/launch.h"

namespace exq::latent {
namespace {

// sums += factor * row
void add_row(float* sums, float factor, const void* row, int dtype, int size) {
  for (int i = 0; i < size; i += kLanes)
    store(sums + i, fma(read(row, dtype, i, size), factor, load<Floats>(sums + i)));
}

void adapt_head(const ExqAdaptLatent& args, int64_t row, int head) {
  const ExqLatentHeads& heads = args.heads;
  const ExqAdaptedPart& part = args.low_rank.parts[0];
  const bool to_outputs = args.to_outputs;
  const int dtype = heads.dtype, latent = heads.latent, first = first_output(heads, head) + to_outputs * heads.plain;
  const int inputs = to_outputs ? latent : heads.plain, outputs = to_outputs ? heads.value : latent;
  const auto scales = [&](int i) { return part.output_scale ? load<Floats>(part.output_scale + first + i) : splat(1); };
  const char* const from =
      at(args.from, dtype, row * args.from_stride + head * (to_outputs ? latent : heads.plain + heads.rotary));
  float given[EXQ_MAX_LATENT], sums[EXQ_MAX_LATENT] = {};
  for (int i = 0; i < inputs; i += kLanes)
    store(given + i, load_floats(at(from, dtype, i), dtype) * (to_outputs ? splat(1) : scales(i)));

  const auto add_bias = [&](const ExqLora& lora) {
    if (to_outputs && lora.bias) add_row(sums, lora.scale, at(lora.bias, lora.dtype, first), lora.dtype, outputs);
  };
  if (!args.low_rank.mix) add_bias(part.only);
  for (int index = 0; index < part.bands; ++index) {
    const Band band(args.low_rank, 0, index, row);
    if (!band.count) continue;
    const ExqLora& lora = *band.lora;
    const auto a = [&](int rank) { return at(lora.a, lora.dtype, int64_t(band.first + rank) * latent); };
    const auto b = [&](int output) { return at(lora.b, lora.dtype, int64_t(first + output) * lora.rank + band.first); };
    float lows[kBandRanks] = {};
    if (band.first < 0) {
      add_bias(lora);
    } else if (to_outputs) {
      for (int rank = 0; rank < band.count; ++rank) lows[rank] = lora.scale * dot(a(rank), lora.dtype, given, latent);
      for (int i = 0; i < outputs; ++i) sums[i] += dot(b(i), lora.dtype, lows, band.count);
    } else {
      for (int i = 0; i < inputs; ++i) add_row(lows, given[i], b(i), lora.dtype, band.count);
      for (int rank = 0; rank < band.count; ++rank) add_row(sums, lora.scale * lows[rank], a(rank), lora.dtype, latent);
    }
  }

  char* const to = at(args.to, dtype, (row * heads.count + head) * (to_outputs ? heads.value : width_of(heads)));
  for (int i = 0; i < outputs; i += kLanes) {
    const Floats more = load<Floats>(sums + i) * (to_outputs ? scales(i) : splat(1));
    store_floats(at(to, dtype, i), dtype, load_floats(at(to, dtype, i), dtype) + more);
  }
}

void adapt(Team& team, const ExqAdaptLatent& args) {
  const int64_t heads = args.heads.count, tasks = args.rows * heads;
  team.share(tasks, tasks * kBandRanks * args.heads.latent,
             [&](int64_t task, int) { adapt_head(args, task / heads, task % heads); });
}

}  // namespace
}  // namespace exq::latent

using namespace exq;

int exq_latent_adapt(const ExqQueue* queue, const ExqAdaptLatent* args) { return launch<latent::adapt>(*queue, *args); }
