// Multiplies rows by LoRA's A.
#include "cpu/matmul/lora.h"
#include "cpu/runtime/launch.h"

namespace exq {
namespace {

constexpr int kTaskRanks = 8, kBandTasks = kBandRanks / kTaskRanks;

void shrink(Team& team, const ExqShrink& args) {
  const ExqLowRank& low_rank = args.low_rank;
  const int64_t inputs = args.inputs, row_tasks = low_rank.band_count * kBandTasks;
  const Scratch<float> x(args.rows * inputs);
  team.share(args.rows, args.rows * inputs, [&](int64_t row, int) {
    Norm::of(args).apply(x + row * inputs, EXQ_F32, at(args.x, args.dtype, row * args.x_stride), args.dtype, inputs);
  });
  team.share(args.rows * row_tasks, 2 * args.rows * row_tasks * kTaskRanks * inputs, [&](int64_t task, int) {
    const int64_t row = task % args.rows, index = task / args.rows / kBandTasks;
    const int part = (index >= low_rank.parts[1].first_band) + (index >= low_rank.parts[2].first_band);
    const Band band(low_rank, part, index - low_rank.parts[part].first_band, row);
    if (!band.count || band.first < 0) return;
    const ExqLora& lora = *band.lora;
    for (int rank = task / args.rows % kBandTasks * kTaskRanks, end = rank + kTaskRanks; rank < end; ++rank) {
      const char* a = at(lora.a, lora.dtype, (band.first + rank) * inputs);
      band.values[rank] = rank < band.count ? lora.scale * dot(a, lora.dtype, x + row * inputs, inputs) : 0;
    }
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_lora_shrink_narrow(const ExqQueue* queue, const ExqShrink* args) { return launch<shrink>(*queue, *args); }
