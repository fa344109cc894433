// The passes over Qwen4's residual streams that stand between their matmuls.
#include "cpu/runtime/launch.h"
#include "streams/exq_streams.h"

namespace exq {
namespace {

// A task takes one stream of one row. Without `summed`, the sum waits in `normed` for its norm.
void add_and_norm(Team& team, const ExqStreams& args) {
  const int dtype = args.dtype, width = args.width;
  const int64_t streams = int64_t(args.rows) * args.count;
  team.share(streams, 2 * streams * width, [&](int64_t stream, int) {
    const int64_t row = stream / args.count, first = stream % args.count * width;
    const char* values = at(args.values, dtype, row * args.values_stride + first);
    char* const normed = args.norm ? at(args.normed, dtype, stream * width) : nullptr;
    char* const summed = args.summed ? at(args.summed, dtype, row * args.summed_stride + first) : normed;
    if (args.branch) {
      const Floats share = rounded(2 * sigmoid(splat(read_one(args.logits, dtype, stream) / args.count)), dtype);
      for (int i = 0; i < width; i += kLanes) {
        const Floats branch = read(at(args.branch, dtype, row * width), dtype, i, width);
        write(summed, dtype, i, width, fma(share, branch, read(values, dtype, i, width)));
      }
    } else {
      memcpy(summed, values, width * size_of(dtype));
    }
    if (!args.norm) return;
    const float scale = inverse_rms(summed, dtype, width, args.norm_eps);
    for (int i = 0; i < width; i += kLanes) {
      const Floats gains = 1 + read(at(args.norm, dtype, first), dtype, i, width);
      write(normed, dtype, i, width, read(summed, dtype, i, width) * scale * gains);
    }
  });
}

void activation(Team& team, const ExqStreamsActivation& args) {
  constexpr int64_t kTaskValues = 4096;
  team.share(ceil_div(args.size, kTaskValues), args.size, [&](int64_t task, int) {
    const int64_t end = least((task + 1) * kTaskValues, args.size);
    for (int64_t i = task * kTaskValues; i < end; i += kLanes) {
      const Floats low = read(args.x, args.dtype, i, end) / float(args.count);
      write(args.out, args.dtype, i, end, low * sigmoid(low));
    }
  });
}

void mean(Team& team, const ExqStreamsMean& args) {
  const int dtype = args.dtype, width = args.width;
  team.share(args.rows, int64_t(args.rows) * args.count * width, [&](int64_t row, int) {
    for (int i = 0; i < width; i += kLanes) {
      Floats sums = {};
      for (int64_t stream = row * args.count; stream < (row + 1) * args.count; ++stream) {
        const Floats gates = read(at(args.gates, dtype, stream * width), dtype, i, width);
        sums = fma(sigmoid(gates), read(at(args.normed, dtype, stream * width), dtype, i, width), sums);
      }
      write(at(args.out, dtype, row * args.out_stride), dtype, i, width, sums / float(args.count));
    }
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_add_to_streams(const ExqQueue* queue, const ExqStreams* args) { return launch<add_and_norm>(*queue, *args); }
int exq_mean_of_streams(const ExqQueue* queue, const ExqStreamsMean* args) { return launch<mean>(*queue, *args); }
int exq_activate_streams(const ExqQueue* queue, const ExqStreamsActivation* args) {
  return launch<activation>(*queue, *args);
}
