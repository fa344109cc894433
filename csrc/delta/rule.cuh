// The steps of the gated delta net for one token, which its kernels share. A warp holds a head, with four values in
// each lane.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "delta/exq_delta.h"

namespace exq::delta {

constexpr int kSize = EXQ_DELTA_HEAD_SIZE;
constexpr int kTaps = EXQ_DELTA_TAPS;
constexpr int kWarpColumns = 8;
constexpr float kLengthEps = 1e-6f;  // is added to the squared length of a query or key

__host__ __device__ inline int channel_heads(const ExqDelta& args) { return 2 * args.key_heads + args.value_heads; }
__device__ inline int key_head_of(const ExqDelta& args, int head) { return head / (args.value_heads / args.key_heads); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Returns this lane's four values of one head of the projection.
template <class T>
__device__ Vector<T, 4> read_projected(const ExqDelta& args, int64_t row, int head) {
  const int64_t at = (row * (channel_heads(args) + args.value_heads) + head) * kSize + 4 * lane_index();
  return args.tokens[row].is_padding ? Vector<T, 4>{} : vector_at<4>(static_cast<const T*>(args.projected) + at);
}

// The causal convolution over one head's channels. The constructor reads nothing that this step writes.
template <class T>
class Convolution {
 public:
  __device__ __forceinline__ Convolution(const ExqDelta& args, const ExqStateToken& token, int head)
      : head_(head),
        place_(args.offset + 4 * int64_t(args.value_heads) * kSize * kSize + 8 * (head * kSize + 4 * lane_index())),
        taps_(vector_at<4>(static_cast<const uint64_t*>(args.taps) + head * kSize + 4 * lane_index())) {
    if (!token.earlier || token.index >= kTaps - 1) return;
    inputs_ = vector_at<4>(reinterpret_cast<const uint64_t*>(token.earlier + place_));
#pragma unroll
    for (uint64_t& word : inputs_.at) word >>= 16 * (token.index + 1);
  }

  // Convolves and applies SiLU. Queries and keys are scaled to length 1, and queries also get the scores' scale.
  __device__ __forceinline__ Vector<float, 4> apply(const ExqDelta& args, int64_t row, int index) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      if (back > index) break;
      const Vector<T, 4> input = read_projected<T>(args, row - back, head_);
#pragma unroll
      for (int i = 0; i < 4; ++i) inputs_.at[i] |= uint64_t(input.at[i].bits) << 16 * (kTaps - 1 - back);
    }
    Vector<float, 4> out;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = dot(inputs_.at[i], taps_.at[i]) + dot(inputs_.at[i] >> 32, taps_.at[i] >> 32);
      out.at[i] = sum * sigmoid(sum);
      squares += out.at[i] * out.at[i];
    }
    if (head_ >= 2 * args.key_heads) return out;
    const float scale = rsqrtf((warp_reduce(squares, Add()) + kLengthEps) * (head_ < args.key_heads ? kSize : 1));
#pragma unroll
    for (float& value : out.at) value *= scale;
    return out;
  }

  // Stores the last inputs in a state. It must follow `apply`.
  __device__ void store(char* state) const { vector_at<4>(reinterpret_cast<uint64_t*>(state + place_)) = inputs_; }

 private:
  static __device__ float dot(uint32_t pair, uint32_t other) {
    const float2 a = T::widen(pair), b = T::widen(other);
    return a.x * b.x + a.y * b.y;
  }

  const int head_;
  const int64_t place_;
  const Vector<uint64_t, 4> taps_;  // A word holds one channel's four taps.
  Vector<uint64_t, 4> inputs_ = {};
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
    // This uses expf, because the error of __expf would add up over a slow head's long memory.
    return {expf(-speed_ * (time > 20 ? time : log1pf(expf(time)))), sigmoid(beta), token.later};
  }

 private:
  const int head_;
  const float speed_, bias_;
};

// A warp's eight columns of a head's state. A column belongs to one value, and is independent of the others. Eight
// lanes share two columns, and lane t of them has keys 4t..4t+3 of each 32.
class Columns {
 public:
  static __device__ int own_column() { return lane_index() / 8 * 2; }

  __device__ Columns() : place_(0) {}

  __device__ __forceinline__ Columns(const ExqDelta& args, const char* state, int head, int first)
      : place_(args.offset + 4 * ((int64_t(head) * kSize + first + own_column()) * kSize + own_key())) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      if (state) sums_[i / kRuns][i % kRuns] = vector_at<4>(reinterpret_cast<const float*>(state + place_) + 32 * i);
    }
  }

  // Applies S = decay S, then S += beta k (v - S'k)', and returns S'q for this lane's two columns. `values` are the
  // warp's eight.
  __device__ __forceinline__ float2 step(const float* query, const float* key, const float* values, Update update) {
    const float2 recalled = times(key);
    const Vector<float, 2> value = vector_at<2>(values + own_column());
    const float change[] = {update.beta * (value.at[0] - update.decay * recalled.x),
                            update.beta * (value.at[1] - update.decay * recalled.y)};
    add(update.decay, key, change);
    if (update.later) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i)
        vector_at<4>(reinterpret_cast<float*>(update.later + place_) + 32 * i) = sums_[i / kRuns][i % kRuns];
    }
    return times(query);
  }

  // Applies S = decay S + key change', where `change` has this lane's two columns.
  __device__ __forceinline__ void add(float decay, const float* key, const float (&change)[2]) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Vector<float, 4> keys = vector_at<4>(key + 32 * run + own_key());
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums_[i / 4][run].at[i % 4];
        sum = fmaf(keys.at[i % 4], change[i / 4], decay * sum);
      }
    }
  }

  // Returns S'vector for this lane's two columns.
  __device__ __forceinline__ float2 times(const float* vector) const {
    float sums[2][2] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Vector<float, 4> own = vector_at<4>(vector + 32 * run + own_key());
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 2] += sums_[i / 4][run].at[i % 4] * own.at[i % 4];
    }
    return {warp_reduce<8>(sums[0][0] + sums[0][1], Add()), warp_reduce<8>(sums[1][0] + sums[1][1], Add())};
  }

 private:
  static constexpr int kRuns = kSize / 32;

  static __device__ int own_key() { return 4 * (lane_index() % 8); }

  const int64_t place_;
  Vector<float, 4> sums_[2][kRuns] = {};
};

template <class T>
__device__ T* output_of(const ExqDelta& args, int64_t row, int head) {
  return static_cast<T*>(args.out) + (row * args.value_heads + head) * kSize;
}

// One warp writes norm * rms_norm(values) * silu(gates).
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
    out.at[i] = from_float<T>(values.at[i] * scale * to_float(norm.at[i]) * gate * sigmoid(gate));
  }
  vector_at<4>(output_of<T>(args, row, head) + 4 * lane_index()) = out;
}

template <class T>
__device__ Vector<T, 4> read_norm(const ExqDelta& args) {
  return vector_at<4>(static_cast<const T*>(args.norm) + 4 * lane_index());
}

}  // namespace exq::delta
