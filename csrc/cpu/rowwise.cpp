// The passes over activations that a matmul could not absorb: gathering columns, RMSNorm, the residual and the gate.
#include "cpu/runtime/launch.h"

namespace exq {
namespace {

void gather(Team& team, const ExqGather& args) {
  const int dtype = args.dtype, size = size_of(dtype);
  const Norm norm = Norm::of(args);
  const Scratch<char> scratch(args.order && args.norm ? int64_t(team.size()) * args.inputs * size : 0);
  team.share(args.rows, args.rows * args.columns, [&](int64_t row, int thread) {
    const char* x = at(args.x, dtype, row * args.x_stride);
    char* const out = at(args.out, dtype, row * args.columns);
    if (!args.order) {
      const int count = least(args.inputs, args.columns);
      if (args.norm) norm.apply(out, dtype, x, dtype, count);
      else memcpy(out, x, count * size);
      memset(out + count * size, 0, (args.columns - count) * size);
      return;
    }
    if (args.norm) {
      char* const normed = at(scratch, dtype, int64_t(thread) * args.inputs);
      norm.apply(normed, dtype, x, dtype, args.inputs), x = normed;
    }
    const auto reorder = [&](auto zero) {
      for (int i = 0; i < args.columns; ++i)
        store(out + i * size, args.order[i] < 0 ? zero : load<decltype(zero)>(x + args.order[i] * size));
    };
    dtype == EXQ_F32 ? reorder(uint32_t()) : reorder(uint16_t());
  });
}

void blend(Team& team, const ExqBlend& args) {
  const int dtype = args.dtype, width = args.width;
  const float stream_scale = args.stream_scale ? read_one(args.stream_scale, args.stream_scale_dtype, 0) : 1;
  team.share(args.rows, args.rows * width, [&](int64_t row, int) {
    const char* x = at(args.x, dtype, row * args.x_stride);
    const float scale = args.scale * (args.norm ? inverse_rms(x, dtype, width, args.norm_eps) : 1);
    for (int i = 0; i < width; i += kLanes) {
      Floats values = read(x, dtype, i, width) * scale;
      if (args.norm) values *= read(args.norm, dtype, i, width) + float(args.norm_offset);
      if (args.residual) values += read(at(args.residual, dtype, row * args.out_stride), dtype, i, width);
      write(at(args.out, dtype, row * args.out_stride), dtype, i, width, values * stream_scale);
    }
  });
}

template <bool Sigmoid>
void gate(Team& team, const ExqGate& args) {
  const int dtype = args.dtype, width = args.width;
  team.share(args.rows, args.rows * width, [&](int64_t row, int) {
    for (int i = 0; i < width; i += kLanes) {
      const Floats gates = read(at(args.gates, dtype, row * args.gates_stride), dtype, i, width);
      const Floats ups = read(at(args.ups, dtype, row * args.ups_stride), dtype, i, width);
      const Floats factors = rounded(Sigmoid ? sigmoid(gates) : activate(args.activation, gates), dtype);
      write(at(args.out, dtype, row * width), dtype, i, width, factors * ups);
    }
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_gather(const ExqQueue* queue, const ExqGather* args) { return launch<gather>(*queue, *args); }
int exq_blend(const ExqQueue* queue, const ExqBlend* args) { return launch<blend>(*queue, *args); }
int exq_gate(const ExqQueue* queue, const ExqGate* args) { return launch<gate<false>>(*queue, *args); }
int exq_sigmoid_gate(const ExqQueue* queue, const ExqGate* args) { return launch<gate<true>>(*queue, *args); }
