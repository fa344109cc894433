// Multiplies rows by LoRA's A.
#include "cpu/matmul/lora.h"
#include "cpu/formats/format.h"

namespace exq {
namespace {

constexpr int kRunValues = 256;  // so many are read between two prefetches
constexpr int kTaskRanks = 8, kBandTasks = kBandRanks / kTaskRanks;

// A task is some ranks of one band, for one row.
struct Task {
  Task(const ExqShrink& args, int64_t index)
      : row(index % args.rows),
        first(index / args.rows % kBandTasks * kTaskRanks),
        band(band_at(args.low_rank, index / args.rows / kBandTasks, row)),
        count(band.first < 0 ? 0 : most(0, least(kTaskRanks, band.count - first))),
        a(count ? at(band.lora->a, band.lora->dtype, int64_t(band.first + first) * args.inputs) : nullptr),
        row_bytes(args.inputs * size_of(band.lora->dtype)) {}

  static Band band_at(const ExqLowRank& low_rank, int index, int64_t row) {
    const int part = (index >= low_rank.parts[1].first_band) + (index >= low_rank.parts[2].first_band);
    return Band(low_rank, part, index - low_rank.parts[part].first_band, row);
  }

  const int64_t row;
  const int first;
  const Band band;
  const int count;
  const char* const a;
  const int64_t row_bytes;
};

int64_t task_count(const ExqShrink& args) { return args.rows * args.low_rank.band_count * kBandTasks; }

void prefetch_share(const void* arguments, int thread, int threads, int piece) {
  const ExqShrink& args = *static_cast<const ExqShrink*>(arguments);
  const int64_t index = ceil_div(task_count(args) * thread, threads);
  if (!piece && args.norm) prefetch_bytes(args.norm, args.inputs * size_of(args.dtype));
  if (index == task_count(args)) return;
  if (const Task task(args, index); task.count)
    prefetch_bytes(task.a + piece * kPieceBytes,
                   least<int64_t>(kPieceBytes, task.count * task.row_bytes - piece * kPieceBytes));
}

void shrink(Team& team, const ExqShrink& args) {
  const int64_t inputs = args.inputs;
  const Scratch<float> scratch(args.rows * inputs);
  float* const x = scratch;
  team.share(args.rows, args.rows * inputs, [&](int64_t row, int) {
    Norm::of(args).apply(x + row * inputs, EXQ_F32, at(args.x, args.dtype, row * args.x_stride), args.dtype, inputs);
  });
  team.share(task_count(args), 4 * task_count(args) * kTaskRanks * inputs, [&args, x](int64_t index, int) {
    const Task task(args, index);
    if (!task.band.count) return;
    const ExqLora& lora = *task.band.lora;
    const int64_t bytes = task.count * task.row_bytes, step = kRunValues * size_of(lora.dtype);
    for (int64_t byte = 0; byte < bytes; byte += 4096) __builtin_prefetch(task.a + byte);  // to look up the pages
    float values[kTaskRanks] = {};
    for (int i = 0; i < task.count; ++i) {
      for (int64_t first = 0, byte = i * task.row_bytes; first < args.inputs; first += kRunValues, byte += step) {
        prefetch_bytes(task.a + byte + kPrefetchBytes, least(step, bytes - byte - kPrefetchBytes));
        values[i] += dot(task.a + byte, lora.dtype, x + task.row * args.inputs + first,
                         least<int64_t>(kRunValues, args.inputs - first));
      }
      values[i] *= lora.scale;
    }
    memcpy(task.band.values + task.first, values, sizeof values);
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_lora_shrink_narrow(const ExqQueue* queue, const ExqShrink* args) {
  return launch<shrink>(*queue, *args, prefetch_share);
}
