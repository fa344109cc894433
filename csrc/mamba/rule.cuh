// The steps of Mamba-2 for one token, which its kernels share, and the gated norm that follows them. A block of the
// recurrence takes 32 values, which have one group but may have several heads.
#pragma once

#include "common/launch.cuh"
#include "common/recurrence.cuh"
#include "mamba/exq_mamba.h"

namespace exq::mamba {
namespace {

using namespace recurrence;

constexpr int kBlockColumns = EXQ_MAMBA_GROUP_STEP, kWarps = kBlockColumns / kWarpColumns;
constexpr int kNormThreads = 1024, kNormRounds = EXQ_MAMBA_MAX_NORM / (4 * kNormThreads);
static_assert(EXQ_MAMBA_KEY_SIZE == kColumnSize && EXQ_MAMBA_TAPS == kTaps && EXQ_MAMBA_HEAD_STEP == kWarpColumns);

__host__ __device__ inline int value_count(const ExqMamba& args) { return args.heads * args.head_size; }
__host__ __device__ inline int channel_count(const ExqMamba& args) {
  return value_count(args) + 2 * args.groups * kColumnSize;
}
__device__ inline int group_size(const ExqMamba& args) { return value_count(args) / args.groups; }

// Returns the first channel of the key that goes with a value, or of its query.
__device__ inline int shared_channel(const ExqMamba& args, int value, bool is_query) {
  return value_count(args) + (is_query * args.groups + value / group_size(args)) * kColumnSize;
}

template <class T>
__device__ const T* projected_row(const ExqMamba& args, int64_t row) {
  return static_cast<const T*>(args.projected) + row * (value_count(args) + channel_count(args) + args.heads);
}

// The recurrence's outputs replace the values, with which a row of the scratch starts.
__device__ inline float* mixed_row(const ExqMamba& args, int64_t row) {
  return args.mixed + row * (channel_count(args) + 4 * args.heads);
}

// Convolves four channels, and applies the bias and SiLU. Padding gives zeros, in spite of the bias.
template <class T>
class Convolution : public Window<T> {
 public:
  __device__ __forceinline__ Convolution(const ExqMamba& args, const ExqStateToken& token, int channel)
      : Window<T>(args.taps, token, args.offset + 4 * int64_t(value_count(args)) * kColumnSize, channel),
        column_(value_count(args) + channel),
        bias_(args.bias ? vector_at<4>(static_cast<const T*>(args.bias) + channel) : Vector<T, 4>{}) {}

  __device__ __forceinline__ Vector<float, 4> apply(const ExqMamba& args, int row, const ExqStateToken& token) {
    Vector<float, 4> out = this->convolve(token.index, [&](int back) {
      const Vector<T, 4> input = vector_at<4>(projected_row<T>(args, row - back) + column_);
      return (back ? args.tokens[row - back].is_padding : token.is_padding) ? Vector<T, 4>{} : input;
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = out.at[i] + to_float(bias_.at[i]);
      out.at[i] = token.is_padding ? 0 : sum * sigmoid(sum);
    }
    return out;
  }

 private:
  const int column_;
  const Vector<T, 4> bias_;
};

// How a token changes one head's state, and where the new state is stored.
struct alignas(16) Update {
  float decay, time;
  char* later;
};

template <class T>
class Rates {
 public:
  __device__ Rates(const ExqMamba& args, int head)
      : column_(value_count(args) + channel_count(args) + head),
        speed_(expf(read_float<T>(args.decay_log, args.decay_log_dtype, head))),
        bias_(read_float<T>(args.time_bias, args.time_bias_dtype, head)) {}

  // transformers limits the time in a prompt, but not in a step from one kept state to the next, such as a draft's.
  __device__ Update of(const ExqMamba& args, int row, const ExqStateToken& token) const {
    const bool is_step = token.later && (token.index ? args.tokens[row - 1].later : token.earlier);
    float time = softplus((token.is_padding ? 0 : to_float(projected_row<T>(args, row)[column_])) + bias_);
    if (!is_step) time = time < args.least_time ? args.least_time : time > args.most_time ? args.most_time : time;
    return {expf(-speed_ * time), time, token.later};
  }

 private:
  const int column_;
  const float speed_, bias_;
};

// What a block of the recurrence needs of one token.
struct alignas(16) StagedToken {
  float key[kColumnSize], query[kColumnSize], values[kBlockColumns];
  Update updates[kWarps];
};

// A warp's eight values of the recurrence.
template <class T>
class Recurrence : public Columns {
 public:
  __device__ __forceinline__ Recurrence(const ExqMamba& args, const char* state, int first)
      : Columns(state, args.offset, first), skip_(read_float<T>(args.skip, args.skip_dtype, first / args.head_size)) {}

  // `out` is the place of the block's first value.
  __device__ __forceinline__ void step(const StagedToken& token, float* out) {
    const int column = warp_index() * kWarpColumns + own_column();
    const Update& update = token.updates[warp_index()];
    const Vector<float, 2> value = vector_at<2>(token.values + column);
    add(update.decay, token.key, {update.time * value.at[0], update.time * value.at[1]});
    const float2 recalled = times(token.query);
    const Vector<float, 2> output = {fmaf(skip_, value.at[0], recalled.x), fmaf(skip_, value.at[1], recalled.y)};
    if (lane_index() % 8 == 0) vector_at<2>(out + column) = output;
  }

 private:
  const float skip_;
};

// out = norm * rms_norm(outputs * silu(gates)). A block takes the values of one row that are normalised together.
template <class T, int SharedPercent, int Rounds>
__global__ void __launch_bounds__(kNormThreads) gated_norm(const __grid_constant__ ExqMamba args) {
  let_next_kernel_start();
  const int row = blockIdx.x, first = blockIdx.y * args.norm_size;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0) return;
  auto own = [&](int round) { return 4 * int(round * blockDim.x + threadIdx.x); };
  auto column = [&](int round) { return first + min(own(round), args.norm_size - 4); };
  Vector<T, 4> weights[Rounds];
#pragma unroll
  for (int round = 0; round < Rounds; ++round)
    weights[round] = vector_at<4>(static_cast<const T*>(args.norm) + column(round));
  wait_for_previous_kernel();

  Vector<float, 4> values[Rounds];
  float squares = 0;
#pragma unroll
  for (int round = 0; round < Rounds; ++round) {
    values[round] = vector_at<4>(mixed_row(args, row) + column(round));
    const Vector<T, 4> gates = vector_at<4>(projected_row<T>(args, row) + column(round));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gate = token.is_padding ? 0 : to_float(gates.at[i]);
      const float value = values[round].at[i] *= gate * sigmoid(gate);
      squares += own(round) < args.norm_size ? value * value : 0;
    }
  }
  const float scale = rsqrtf(block_reduce(squares, Add()) / args.norm_size + args.norm_eps);
#pragma unroll
  for (int round = 0; round < Rounds; ++round) {
    Vector<T, 4> out;
#pragma unroll
    for (int i = 0; i < 4; ++i) out.at[i] = from_float<T>(values[round].at[i] * scale * to_float(weights[round].at[i]));
    if (own(round) < args.norm_size)
      vector_at<4>(static_cast<T*>(args.out) + int64_t(row) * value_count(args) + column(round)) = out;
  }
}

template <class T, int SharedPercent>
cudaError_t launch_gated_norm(const ExqQueue& queue, const ExqMamba& args) {
  return with_constant<1, kNormRounds>(args.norm_size <= kNormThreads ? 1 : kNormRounds, [&](auto rounds) {
    constexpr int kRounds = decltype(rounds)::value;
    const Grid grid{dim3(args.rows, value_count(args) / args.norm_size),
                    int(32 * ceil_div(args.norm_size, 4 * 32 * kRounds))};
    return launch<gated_norm<T, SharedPercent, kRounds>, SharedPercent>(queue, grid, args);
  });
}

}  // namespace
}  // namespace exq::mamba
