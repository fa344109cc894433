// The causal convolution of every layer that keeps its last inputs in a state.
//
// Taps and states have each channel's values side by side, while a vector holds adjacent channels. So they are read and
// written with a stride, once for a whole block of rows.
#pragma once

#include "cpu/runtime/launch.h"

namespace exq {

constexpr int kRunChannels = 128, kRunRows = 16;

// Up to kRunChannels adjacent channels of up to kRunRows adjacent rows. It is one task of a convolution.
struct Run {
  int first_row, end_row, channel, size;

  static int64_t count(int rows, int channels) { return ceil_div(rows, kRunRows) * ceil_div(channels, kRunChannels); }

  static Run of(int64_t task, int rows, int channels) {
    const int across = ceil_div(channels, kRunChannels);
    const int row = task / across * kRunRows, channel = task % across * kRunChannels;
    return {row, least(row + kRunRows, rows), channel, least(kRunChannels, channels - channel)};
  }
};

struct Window {
  const ExqStateToken* tokens;
  const void* taps;  // [channels, count], oldest first
  int64_t offset;    // of channel 0's inputs in a state, in bytes
  int dtype, count;
  int kept;  // how many inputs a state has for each channel
  int dilation = 1;

  // `input(row, i)` returns a row's inputs from the run's channel `i` on, with values that `dtype` can hold.
  // `output(row, sums)` is given the run's results for each row that belongs to a sequence, and may overwrite them.
  template <class Input, class Output>
  void convolve(const Run& run, Input input, Output output) const {
    alignas(64) float sums[kRunRows][kRunChannels], weights[kRunChannels], inputs[kRunChannels];
    const auto fetch = [&](int row, int back) {
      const ExqStateToken& token = tokens[row];
      if (back <= token.index) {
        for (int i = 0; i < kRunChannels; i += kLanes) store(inputs + i, input(row - back, i));
      } else if (token.earlier) {
        gather(inputs, token.earlier + offset, run, kept, kept - back + token.index);
      } else {
        memset(inputs, 0, sizeof inputs);
      }
    };
    memset(sums, 0, (run.end_row - run.first_row) * sizeof sums[0]);
    for (int tap = 0; tap < count; ++tap) {
      gather(weights, taps, run, count, tap);
      for (int row = run.first_row; row < run.end_row; ++row) {
        if (tokens[row].index < 0) continue;
        fetch(row, (count - 1 - tap) * dilation);
        float* const own = sums[row - run.first_row];
        for (int i = 0; i < kRunChannels; i += kLanes)
          store(own + i, fma(load<Floats>(weights + i), load<Floats>(inputs + i), load<Floats>(own + i)));
      }
    }
    for (int row = run.first_row; row < run.end_row; ++row) {
      if (tokens[row].index < 0) continue;
      for (int back = 0; tokens[row].later && back < kept; ++back)
        fetch(row, back), scatter(tokens[row].later + offset, inputs, run, kept - 1 - back);
      output(row, sums[row - run.first_row]);
    }
  }

 private:
  template <class T>
  static void copy(void* to, int to_stride, const void* from, int from_stride, int size) {
#pragma GCC unroll 8
    for (int i = 0; i < size; ++i)
      store(static_cast<T*>(to) + i * to_stride, load<T>(static_cast<const T*>(from) + i * from_stride));
  }

  // Reads value `index` of each of the run's channels, which have `stride` values each.
  __attribute__((noinline)) void gather(float* to, const void* from, const Run& run, int stride, int index) const {
    alignas(64) char adjacent[4 * kRunChannels];
    from = at(from, dtype, int64_t(run.channel) * stride + index);
    (dtype == EXQ_F32 ? copy<uint32_t> : copy<uint16_t>)(adjacent, 1, from, stride, run.size);
    for (int i = 0; i < kRunChannels; i += kLanes) store(to + i, read(adjacent, dtype, i, run.size));
  }

  __attribute__((noinline)) void scatter(void* to, const float* from, const Run& run, int index) const {
    alignas(64) char adjacent[4 * kRunChannels];
    convert(adjacent, dtype, from, EXQ_F32, kRunChannels);
    to = at(to, dtype, int64_t(run.channel) * kept + index);
    (dtype == EXQ_F32 ? copy<uint32_t> : copy<uint16_t>)(to, kept, adjacent, 1, run.size);
  }
};

EXQ_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

}  // namespace exq
