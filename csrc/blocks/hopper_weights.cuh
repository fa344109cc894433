// Turns a stage of one of GGUF's types into wgmma fragments, as matmul/hopper_weights.cuh does for integers.
#pragma once

#include "blocks/formats.cuh"
#include "matmul/hopper_weights.cuh"

namespace exq::blocks {

template <class T, class Type>
class BlockReader {
  using Decode = Decoder<T, Type>;

 public:
  static constexpr int kBits = Type::kBits;
  static constexpr float kUnit = 1;

  __device__ BlockReader(const ExqWeights& weights, int warp) : weights_(weights), output_(lane_output(warp)) {
    const int pair = lane_index() % 4, swapped = lane_index() / 16;
    word_ = lane_word<4>(output_, pair, output_ / 2 % 2, swapped), other_word_ = word_ ^ 16;
    bytes_ = (0x6240 + 0x1111 * (pair % 2)) ^ 0x4444 * swapped;
    pin(word_), pin(other_word_), pin(bytes_), pin(output_);  // This keeps them from being recomputed in every stage.
  }

  __device__ void start(const char* record) { decode_.start(weights_, record); }
  template <int Count>
  __device__ void finish(float (&)[Count]) const {}

  // Fills the fragments of one chunk. Chunks must be read in order.
  __device__ __forceinline__ void read(uint32_t (&fragments)[2][4], const char* stage, int chunk) {
    auto word_of = [&](int run, int step) {
      const char* pieces = stage + run * kRunBytes + 32 * step;
      return permute_bytes(*reinterpret_cast<const uint32_t*>(pieces + word_),
                           *reinterpret_cast<const uint32_t*>(pieces + other_word_), bytes_);
    };
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int column = chunk * kChunk + 16 * step, row = column / Type::kSpan;
      if (column % (4 * Type::kSpan) == 0)  // The lanes of a quad share the work on four scale rows.
        held_ = Decode::scaling(Type::read(stage + kBits * kRunBytes, row + lane_index() % 4, output_));
      if (column % Type::kSpan == 0) scaling_ = Decode::of_member(held_, row % 4);
      if (!chunk || Type::low_run(chunk) != Type::low_run(chunk - 1)) low_[step] = word_of(Type::low_run(chunk), step);
      if (Type::kHighBits && (!chunk || Type::high_run(chunk) != Type::high_run(chunk - 1)))
        high_[step] = word_of(Type::high_run(chunk), step);
      decode_(fragments[step], low_[step], high_[step], chunk, scaling_);
    }
  }

 private:
  const ExqWeights& weights_;
  uint32_t output_, word_ = 0, other_word_ = 0, bytes_ = 0, low_[2] = {}, high_[2] = {};
  Scaling held_ = {}, scaling_ = {};
  Decode decode_;
};

template <class Type>
struct Readers {
  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights&, Body body) {
    return with_dtype(dtype,
                      [&](auto type) { return body(type, static_cast<BlockReader<decltype(type), Type>*>(nullptr)); });
  }
};

}  // namespace exq::blocks
