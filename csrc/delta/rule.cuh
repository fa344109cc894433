// The steps of the gated delta net for one token, which its kernels share. A warp holds a head, with four values in
// each lane.
#pragma once

#include "common/launch.cuh"
#include "common/recurrence.cuh"
#include "delta/exq_delta.h"

namespace exq::delta {

using recurrence::kTaps, recurrence::kWarpColumns, recurrence::sigmoid;

constexpr int kSize = EXQ_DELTA_HEAD_SIZE;
static_assert(kSize == recurrence::kColumnSize && kTaps == EXQ_DELTA_TAPS);
constexpr float kLengthEps = 1e-6f;  // is added to the squared length of a query or key

__host__ __device__ inline int channel_heads(const ExqDelta& args) { return 2 * args.key_heads + args.value_heads; }
__device__ inline int key_head_of(const ExqDelta& args, int head) { return head / (args.value_heads / args.key_heads); }

// Returns this lane's four values of one head of the projection.
template <class T>
__device__ Vector<T, 4> read_projected(const ExqDelta& args, int64_t row, int head) {
  const int64_t at = (row * (channel_heads(args) + args.value_heads) + head) * kSize + 4 * lane_index();
  return args.tokens[row].is_padding ? Vector<T, 4>{} : vector_at<4>(static_cast<const T*>(args.projected) + at);
}

// The causal convolution over one head's channels. The constructor reads nothing that this step writes.
template <class T>
class Convolution : public recurrence::Window<T> {
 public:
  __device__ __forceinline__ Convolution(const ExqDelta& args, const ExqStateToken& token, int head)
      : recurrence::Window<T>(args.taps, token, args.offset + 4 * int64_t(args.value_heads) * kSize * kSize,
                              head * kSize + 4 * lane_index()),
        head_(head) {}

  // Convolves and applies SiLU. Queries and keys are scaled to length 1, and queries also get the scores' scale.
  __device__ __forceinline__ Vector<float, 4> apply(const ExqDelta& args, int64_t row, int index) {
    Vector<float, 4> out = this->convolve(index, [&](int back) { return read_projected<T>(args, row - back, head_); });
    float squares = 0;
#pragma unroll
    for (float& value : out.at) value *= sigmoid(value), squares += value * value;
    if (head_ >= 2 * args.key_heads) return out;
    const float scale = rsqrtf((warp_reduce(squares, Add()) + kLengthEps) * (head_ < args.key_heads ? kSize : 1));
#pragma unroll
    for (float& value : out.at) value *= scale;
    return out;
  }

 private:
  const int head_;
};

// How a token changes one head's state, and where the new state is stored.
struct alignas(16) Update {
  float decay, beta;
  char* later;
};

template <class T>
class Rates {
 public:
  __device__ Rates(const ExqDelta& args, int head)
      : head_(head),
        speed_(expf(read_float<T>(args.decay_log, args.decay_log_dtype, head))),
        bias_(read_float<T>(args.decay_bias, args.decay_bias_dtype, head)) {}

  __device__ Update of(const ExqDelta& args, int64_t row, const ExqStateToken& token) const {
    const T* logits = static_cast<const T*>(args.rates) + 2 * row * args.value_heads + head_;
    const float beta = token.is_padding ? 0 : to_float(logits[0]);
    const float time = (token.is_padding ? 0 : to_float(logits[args.value_heads])) + bias_;
    return {expf(-speed_ * recurrence::softplus(time)), sigmoid(beta), token.later};
  }

 private:
  const int head_;
  const float speed_, bias_;
};

// A warp's eight columns of a head's state.
class Columns : public recurrence::Columns {
 public:
  Columns() = default;

  __device__ __forceinline__ Columns(const ExqDelta& args, const char* state, int head, int first)
      : recurrence::Columns(state, args.offset, head * kSize + first) {}

  // Applies S = decay S, then S += beta k (v - S'k)', and returns S'q for this lane's two columns. `values` are the
  // warp's eight.
  __device__ __forceinline__ float2 step(const float* query, const float* key, const float* values, Update update) {
    const float2 recalled = times(key);
    const Vector<float, 2> value = vector_at<2>(values + own_column());
    const float change[] = {update.beta * (value.at[0] - update.decay * recalled.x),
                            update.beta * (value.at[1] - update.decay * recalled.y)};
    add(update.decay, key, change);
    if (update.later) store(update.later);
    return times(query);
  }
};

template <class T>
__device__ T* output_of(const ExqDelta& args, int64_t row, int head) {
  return static_cast<T*>(args.out) + (row * args.value_heads + head) * kSize;
}

// One warp writes norm * rms_norm(values) * silu(gates), or * sigmoid(gates).
template <class T>
__device__ void write_gated(const ExqDelta& args, int64_t row, int head, Vector<float, 4> values, Vector<T, 4> gates,
                            Vector<T, 4> norm) {
  float squares = 0;
#pragma unroll
  for (float value : values.at) squares += value * value;
  const float scale = rsqrtf(warp_reduce(squares, Add()) / kSize + args.norm_eps);
  Vector<T, 4> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gate = to_float(gates.at[i]);
    out.at[i] =
        from_float<T>(values.at[i] * scale * to_float(norm.at[i]) * (args.sigmoid_gate ? 1 : gate) * sigmoid(gate));
  }
  vector_at<4>(output_of<T>(args, row, head) + 4 * lane_index()) = out;
}

template <class T>
__device__ Vector<T, 4> read_norm(const ExqDelta& args) {
  return vector_at<4>(static_cast<const T*>(args.norm) + 4 * lane_index());
}

}  // namespace exq::delta
