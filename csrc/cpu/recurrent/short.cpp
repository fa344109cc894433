// LFM2's gated short convolution.
#include "convolution/exq_convolution.h"
#include "cpu/recurrent/window.h"

namespace exq {
namespace {

void short_convolution(Team& team, const ExqShortConvolution& args) {
  const int dtype = args.dtype, channels = args.channels;
  const Window window{args.tokens, args.taps, args.offset, dtype, args.count, args.count};
  team.share(Run::count(args.rows, channels), 16 * int64_t(args.rows) * channels, [&](int64_t task, int) {
    const Run run = Run::of(task, args.rows, channels);
    const auto projected = [&](int64_t row, int part, int i) {
      if (args.tokens[row].is_padding) return Floats{};
      return read(at(args.projected, dtype, (3 * row + part) * channels + run.channel), dtype, i, run.size);
    };
    const auto input = [&](int row, int i) { return rounded(projected(row, 0, i) * projected(row, 2, i), dtype); };
    window.convolve(run, input, [&](int64_t row, const float* sums) {
      for (int i = 0; i < run.size; i += kLanes) {
        const Floats values = projected(row, 1, i) * rounded(load<Floats>(sums + i), dtype);
        write(at(args.out, dtype, row * channels + run.channel), dtype, i, run.size, values);
      }
    });
  });
}

}  // namespace
}  // namespace exq

int exq_short_convolution(const ExqQueue* queue, const ExqShortConvolution* args) {
  return exq::launch<exq::short_convolution>(*queue, *args);
}
