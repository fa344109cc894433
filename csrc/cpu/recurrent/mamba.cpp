// Mamba-2, for any number of new tokens in each sequence. exq_mamba.h has the formulas and the layouts.
//
// A row of the scratch has the convolution's outputs, and then each head's decay and time. The recurrence's outputs
// replace the values there.
#include "cpu/recurrent/columns.h"
#include "cpu/recurrent/window.h"
#include "mamba/exq_mamba.h"

namespace exq {
namespace {

static_assert(EXQ_MAMBA_KEY_SIZE == kColumnSize && EXQ_MAMBA_GROUP_STEP % Columns::kCount == 0);
static_assert(EXQ_MAMBA_HEAD_STEP % Columns::kAtOnce == 0);

struct Layer : ExqMamba {
  int value_count() const { return heads * head_size; }
  int channels() const { return value_count() + 2 * groups * kColumnSize; }
  float* mixed_row(int64_t row) const { return mixed + row * (channels() + 4 * heads); }
  float* rates_of(int row, int head) const { return mixed_row(row) + channels() + 2 * head; }

  const char* projected_at(int64_t row, int column) const {
    return at(projected, dtype, row * (value_count() + channels() + heads) + column);
  }

  // transformers limits the time in a prompt, but not in a step from one kept state to the next, such as a draft's.
  void write_rates(int row, int head) const {
    const ExqStateToken& token = tokens[row];
    const bool is_step = token.later && (token.index ? tokens[row - 1].later : token.earlier);
    const float logit = token.is_padding ? 0 : read_one(projected_at(row, value_count() + channels()), dtype, head);
    float time = softplus(logit + read_one(time_bias, time_bias_dtype, head));
    if (!is_step) time = time < least_time ? least_time : time > most_time ? most_time : time;
    rates_of(row, head)[0] = decay_of(expf(read_one(decay_log, decay_log_dtype, head)), time);
    rates_of(row, head)[1] = time;
  }

  // Convolves, and applies the bias and SiLU. Padding gives zeros, in spite of the bias. A head's rates are found with
  // its first value.
  void convolve(const Run& run) const {
    const int64_t start = offset + 4 * int64_t(value_count()) * kColumnSize;
    const Window window{tokens, taps, start, dtype, EXQ_MAMBA_TAPS, EXQ_MAMBA_TAPS};
    const int end_head = least<int>(heads, ceil_div(run.channel + run.size, head_size));
    const auto input = [&](int row, int i) {
      return tokens[row].is_padding ? Floats{}
                                    : read(projected_at(row, value_count() + run.channel), dtype, i, run.size);
    };
    window.convolve(run, input, [&](int row, const float* sums) {
      for (int i = 0; i < run.size; i += kLanes) {
        const Floats biases = bias ? read(at(bias, dtype, run.channel), dtype, i, run.size) : Floats{};
        const Floats values = tokens[row].is_padding ? Floats{} : silu(load<Floats>(sums + i) + biases);
        write(mixed_row(row) + run.channel, EXQ_F32, i, run.size, values);
      }
      for (int head = ceil_div(run.channel, head_size); head < end_head; ++head) write_rates(row, head);
    });
  }

  void scan(Segment segment, int value) const {
    const int key = value_count() + value / (value_count() / groups) * kColumnSize, query = key + groups * kColumnSize;
    Columns columns(tokens[segment.first].earlier, offset + 4 * int64_t(value) * kColumnSize);
    int head_of[Columns::kCount];
    float skips[Columns::kCount], change[Columns::kCount], recalled[Columns::kCount];
    for (int i = 0; i < Columns::kCount; ++i)
      head_of[i] = (value + i) / head_size, skips[i] = read_one(skip, skip_dtype, head_of[i]);
    for (int row = segment.first; row < segment.end; ++row) {
      float *const own = mixed_row(row), *const values = own + value;
      const float* rates = rates_of(row, 0);
      for (int i = 0; i < Columns::kCount; ++i) change[i] = rates[2 * head_of[i] + 1] * values[i];
      columns.start_token(tokens[row].later);
      for (int first = 0; first < Columns::kCount; first += Columns::kAtOnce)
        columns.update(first, rates[2 * head_of[first]], own + key, change, {own + query}, {recalled});
      for (int i = 0; i < Columns::kCount; ++i) values[i] = skips[i] * values[i] + recalled[i];
    }
  }

  // out = norm * rms_norm(outputs * silu(gates)), for the values from `first` on that are normalised together.
  void gate(int64_t row, int first) const {
    float* const values = mixed_row(row) + first;
    for (int i = 0; i < norm_size; i += kLanes) {
      const Floats gates = tokens[row].is_padding ? Floats{} : read(projected_at(row, first), dtype, i, norm_size);
      write(values, EXQ_F32, i, norm_size, read(values, EXQ_F32, i, norm_size) * silu(gates));
    }
    const float scale = inverse_rms(values, EXQ_F32, norm_size, norm_eps);
    for (int i = 0; i < norm_size; i += kLanes) {
      const Floats weights = read(at(norm, dtype, first), dtype, i, norm_size);
      write(at(out, dtype, row * value_count() + first), dtype, i, norm_size,
            read(values, EXQ_F32, i, norm_size) * scale * weights);
    }
  }
};

void mamba(Team& team, const ExqMamba& args) {
  const Layer layer{args};
  const int64_t rows = args.rows, values = layer.value_count();
  const int64_t blocks = values / Columns::kCount, norms = values / args.norm_size;
  team.share(Run::count(rows, layer.channels()), 16 * rows * layer.channels(),
             [&](int64_t task, int) { layer.convolve(Run::of(task, rows, layer.channels())); });
  team.share(args.segments[0] * blocks, 4 * rows * values * kColumnSize, [&](int64_t task, int) {
    layer.scan(Segment(args.segments, task / blocks), task % blocks * Columns::kCount);
  });
  team.share(rows * norms, 2 * rows * values, [&](int64_t task, int) {
    if (args.tokens[task / norms].index >= 0) layer.gate(task / norms, task % norms * args.norm_size);
  });
}

}  // namespace
}  // namespace exq

int exq_mamba_scan(const ExqQueue* queue, const ExqMamba* args) { return exq::launch<exq::mamba>(*queue, *args); }
