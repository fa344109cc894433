// The gated delta net, for any number of new tokens in each sequence. exq_delta.h describes the layouts.
//
// A row of the scratch has the convolution's outputs, and then each head's decay and beta. The recurrence's outputs
// replace the values there.
#include "cpu/recurrent/columns.h"
#include "cpu/recurrent/window.h"
#include "delta/exq_delta.h"

namespace exq {
namespace {

constexpr int kSize = EXQ_DELTA_HEAD_SIZE;
static_assert(kSize == kColumnSize && kSize == kRunChannels);
constexpr float kLengthEps = 1e-6f;  // is added to the squared length of a query or key

struct Layer : ExqDelta {
  int channels() const { return (2 * key_heads + value_heads) * kSize; }
  int values_start() const { return 2 * key_heads * kSize; }
  int64_t mixed_stride() const { return channels() + 4 * value_heads; }
  float* mixed_row(int64_t row) const { return mixed + row * mixed_stride(); }
  float* rates_of(int row, int head) const { return mixed_row(row) + channels() + 2 * head; }

  Floats projected_at(int64_t row, int column) const {
    if (tokens[row].is_padding) return Floats{};
    return load_floats(at(projected, dtype, row * (channels() + value_heads * kSize) + column), dtype);
  }

  void write_rates(int64_t row, int head) const {
    const auto logit = [&](int part) {
      return tokens[row].is_padding ? 0 : read_one(rates, dtype, (2 * row + part) * value_heads + head);
    };
    const float time = softplus(logit(1) + read_one(decay_bias, decay_bias_dtype, head));
    rates_of(row, head)[0] = decay_of(expf(read_one(decay_log, decay_log_dtype, head)), time);
    rates_of(row, head)[1] = 1 / (1 + expf(-logit(0)));
  }

  // Convolves a head and applies SiLU. Queries and keys are scaled to length 1, and queries get the scores' scale.
  void convolve(const Run& run) const {
    const int64_t start = offset + 4 * int64_t(value_heads) * kSize * kSize;
    const Window window{tokens, taps, start, dtype, EXQ_DELTA_TAPS, EXQ_DELTA_TAPS};
    const int head = run.channel / kSize;
    const auto input = [&](int row, int i) { return projected_at(row, run.channel + i); };
    window.convolve(run, input, [&](int row, float* sums) {
      for (int i = 0; i < kSize; i += kLanes) store(sums + i, silu(load<Floats>(sums + i)));
      float scale = 1;
      if (head >= 2 * key_heads) write_rates(row, head - 2 * key_heads);
      else scale = 1 / sqrtf((dot(sums, EXQ_F32, sums, kSize) + kLengthEps) * (head < key_heads ? kSize : 1));
      for (int i = 0; i < kSize; i += kLanes) store(mixed_row(row) + run.channel + i, load<Floats>(sums + i) * scale);
    });
  }

  // For each token, S = decay S and then S += beta k (v - S'k)', and the output is S'q. A token's pass over S also
  // finds S'k for the next token.
  void scan(Segment segment, int value) const {
    const int head = value / kSize, query = head / (value_heads / key_heads) * kSize, key = query + key_heads * kSize;
    Columns columns(tokens[segment.first].earlier, offset + 4 * int64_t(value) * kSize);
    float recalled[Columns::kCount], change[Columns::kCount];
    columns.times(mixed_row(segment.first) + key, recalled);
    for (int row = segment.first; row < segment.end; ++row) {
      const float *own = mixed_row(row), *next = mixed_row(least(row + 1, segment.end - 1));
      const float decay = rates_of(row, head)[0], beta = rates_of(row, head)[1];
      float* const values = mixed_row(row) + values_start() + value;
      for (int i = 0; i < Columns::kCount; ++i) change[i] = beta * (values[i] - decay * recalled[i]);
      columns.start_token(tokens[row].later);
      for (int first = 0; first < Columns::kCount; first += Columns::kAtOnce)
        columns.update(first, decay, own + key, change, {own + query, next + key}, {values, recalled});
    }
  }

  // out = norm * rms_norm(outputs) * silu(gates), or * sigmoid(gates).
  void gate(int64_t row, int head) const {
    const float* outputs = mixed_row(row) + values_start() + head * kSize;
    const float scale = inverse_rms(outputs, EXQ_F32, kSize, norm_eps);
    for (int i = 0; i < kSize; i += kLanes) {
      const Floats gates = projected_at(row, channels() + head * kSize + i);
      const Floats normed = load<Floats>(outputs + i) * scale * load_floats(at(norm, dtype, i), dtype);
      store_floats(at(out, dtype, (row * value_heads + head) * kSize + i), dtype,
                   normed * (sigmoid_gate ? sigmoid(gates) : silu(gates)));
    }
  }
};

void delta(Team& team, const ExqDelta& args) {
  Layer layer{args};
  const Scratch<float> scratch(args.mixed ? 0 : args.rows * layer.mixed_stride());
  if (!args.mixed) layer.mixed = scratch;
  const int64_t rows = args.rows, heads = args.value_heads, blocks = heads * kSize / Columns::kCount;
  team.share(Run::count(rows, layer.channels()), 16 * rows * layer.channels(),
             [&](int64_t task, int) { layer.convolve(Run::of(task, rows, layer.channels())); });
  team.share(args.segments[0] * blocks, 4 * rows * heads * kSize * kSize, [&](int64_t task, int) {
    layer.scan(Segment(args.segments, task / blocks), task % blocks * Columns::kCount);
  });
  team.share(rows * heads, 2 * rows * heads * kSize, [&](int64_t task, int) {
    if (args.tokens[task / heads].index >= 0) layer.gate(task / heads, task % heads);
  });
}

}  // namespace
}  // namespace exq

int exq_delta_scan(const ExqQueue* queue, const ExqDelta* args) { return exq::launch<exq::delta>(*queue, *args); }
