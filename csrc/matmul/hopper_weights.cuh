// Turns a stage of an integer tile, in shared memory, into wgmma fragments. A warp has 16 outputs, and lanes 4q..4q+3
// share two of them.
//
// Unlike the other matmuls, this one rounds the scales and the weights to the activations' dtype, as in a dense model.
// Scaling the sums instead would take a second set of them, and a wait for every span.
#pragma once

#include "common/hopper.cuh"
#include "matmul/record.cuh"

namespace exq {

// The first of a lane's two outputs in its tile.
__device__ inline int lane_output(int warp) { return warp % 2 * 16 + lane_index() / 4 * 2; }

// Turns two codes of one of a lane's outputs into weights, times kUnit. The codes lie as for Unpacker::pair.
// `of_byte` gives one column of both outputs instead, and `of_lane` returns another lane's scaler for it.
template <class T, int Bits, bool Centred>
class Scaler {
 public:
  static constexpr float kUnit = Unpacker<T, Bits>::kUnit;

  __device__ void set(float2 scales, uint32_t zeros) {
    scales_ = T::narrow(scales.x, scales.y), unpack_ = Unpacker<T, Bits>(zeros);
  }
  __device__ uint32_t operator()(uint32_t word, int odd) const {
    return T::fma(unpack_.pair(word, 0, odd), twice(scales_, odd), kNegativeZeros);
  }
  __device__ uint32_t of_byte(uint32_t word) const { return T::fma(unpack_.of_byte(word), scales_, kNegativeZeros); }
  __device__ Scaler of_lane(int lane) const {
    Scaler other;
    other.scales_ = __shfl_sync(kAllLanes, scales_, lane), other.unpack_ = unpack_.of_lane(lane);
    return other;
  }

 private:
  uint32_t scales_ = 0;
  Unpacker<T, Bits> unpack_{0};
};

// fp16 has no range to spare for a unit. A code goes into the mantissa of 1024, and code - zero is scaled to about
// [-1, 1]. The scale becomes the largest weight, so fp16 holds it if it holds the weights.
template <int Bits>
class Scaler<F16, Bits, false> {
  static constexpr float kMiddle = 1 << (Bits - 1);
  static constexpr float kOddStep = Bits == 4 ? 16 : 1;  // what one step of an odd output's code is worth

 public:
  static constexpr float kUnit = 1;

  __device__ void set(float2 scales, uint32_t zeros) {
    scales_ = F16::narrow(kMiddle * scales.x, kMiddle * scales.y);
    less_zeros_ = F16::fma(__byte_perm(zeros, 0x64, 0x4140), both(-1 / kMiddle),
                           F16::narrow(0, (1024 - 1024 / kOddStep) / kMiddle));
  }
  __device__ uint32_t operator()(uint32_t word, int odd) const {
    const uint32_t codes = Bits == 4 ? mask_and_set(word, 0x000f000f << 4 * odd, 0x64006400)
                                     : __byte_perm(word, 0x64, 0x4240 + 0x0101 * odd);
    const uint32_t steps = F16::fma(codes, both(1 / kMiddle / (odd ? kOddStep : 1)), twice(less_zeros_, odd));
    return F16::fma(steps, twice(scales_, odd), kNegativeZeros);
  }
  __device__ uint32_t of_byte(uint32_t word) const {
    const uint32_t codes = mask_and_set(word, 0x00f0000f, 0x64006400);
    const uint32_t steps = F16::fma(codes, F16::narrow(1 / kMiddle, 1 / kMiddle / kOddStep), less_zeros_);
    return F16::fma(steps, scales_, kNegativeZeros);
  }
  __device__ Scaler of_lane(int lane) const {
    Scaler other;
    other.scales_ = __shfl_sync(kAllLanes, scales_, lane),
    other.less_zeros_ = __shfl_sync(kAllLanes, less_zeros_, lane);
    return other;
  }

 private:
  static __device__ uint32_t both(float value) { return F16::narrow(value, value); }

  uint32_t scales_ = 0, less_zeros_ = 0;
};

// `Centred` weights have 16-bit scales, and every zero point is 8. Eight times a scale is exact, so one fma both scales
// and centres. Codes are read as subnormals, as in Unpacker, and only bf16 has the range to scale those.
template <>
class Scaler<BF16, 4, true> {
 public:
  static constexpr float kUnit = 0x1p-37f;

  __device__ void set(float2 scales, uint32_t) {
    const uint32_t rounded = BF16::narrow(scales.x, scales.y);
    lifts_ = BF16::fma(rounded, 0x6d806f80, kNegativeZeros);       // 2^133 units, and a sixteenth for the high nibble
    less_zeros_ = BF16::fma(rounded, 0xae80ae80, kNegativeZeros);  // -8 units
  }
  __device__ uint32_t operator()(uint32_t word, int odd) const {
    return BF16::fma(word & 0x000f000f << 4 * odd, twice(lifts_, odd), twice(less_zeros_, odd));
  }
  __device__ uint32_t of_byte(uint32_t word) const { return BF16::fma(word & 0x00f0000f, lifts_, less_zeros_); }
  __device__ Scaler of_lane(int lane) const {
    Scaler other;
    other.lifts_ = __shfl_sync(kAllLanes, lifts_, lane);
    other.less_zeros_ = BF16::fma(other.lifts_, 0x80808008, kNegativeZeros);  // -2^-130, and 16 times that
    return other;
  }

 private:
  uint32_t lifts_ = 0, less_zeros_ = 0;
};

// Returns the offset of a lane's word in a chunk. Activations stay in their own order, where lane 4q + t multiplies
// pair t of every 8 columns. In a record those 8 columns are one piece of 16 bytes, so a lane reads one word from each
// piece. The second half of the warp reads neighbouring pieces in swapped order, to avoid bank conflicts.
template <int Bits>
__device__ uint32_t lane_word(uint32_t output, int pair, int half, int swapped) {
  return output / 4 * 64 + 16 * swapped + (Bits == 4 ? 8 * half + pair / 2 * 4 : half * kRunBytes + 4 * pair);
}

// What a reader knows of the scale rows at compile time. Checking at run time costs up to a tenth of the matmul.
enum class ScaleRows {
  kAny,
  kCentred,
  kOneWithZeros,  // one row in a stage, with 16-bit scales: asymmetric groups of 128
};

template <class T, int Bits, ScaleRows Known>
class WeightReader {
  static constexpr bool kCentred = Known == ScaleRows::kCentred, kOneWithZeros = Known == ScaleRows::kOneWithZeros;
  static constexpr int kChunkBytes = kTile * kChunk * Bits / 8;

 public:
  static constexpr int kBits = Bits;
  static constexpr float kUnit = Scaler<T, Bits, kCentred>::kUnit;

  __device__ WeightReader(const ExqWeights& weights, int warp) : weights_(weights), output_(lane_output(warp)) {
    const int pair = lane_index() % 4, half = output_ / 2 % 2, swapped = lane_index() / 16;
    word_ = lane_word<Bits>(output_, pair, half, swapped);
    other_word_ = word_ ^ 16;
    bytes_ = (Bits == 4 ? 0x0200 + 0x0101 * (pair % 2) : 0x3210) + 0x4444 * swapped;
    pin(word_), pin(other_word_), pin(bytes_), pin(output_);  // This keeps them from being recomputed in every stage.
  }

  // These run before and after a tile's stages. Only the float readers need them, for a record's trailer.
  __device__ void start(const char* /* record */) {}
  template <int Count>
  __device__ void finish(float (&)[Count]) const {}

  // Fills the fragments of one chunk. Chunks must be read in order.
  __device__ __forceinline__ void read(uint32_t (&fragments)[2][4], const char* stage, int chunk) {
    if (chunk == 0) scale_row_ = stage + kChunks * kChunkBytes;
    if (chunk == 0 || (!kOneWithZeros && weights_.span <= (chunk % 2 ? kChunk : 2 * kChunk))) read_scale_row();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const char* pieces = stage + chunk * kChunkBytes + 32 * step;
      const uint32_t a = *reinterpret_cast<const uint32_t*>(pieces + word_),
                     b = *reinterpret_cast<const uint32_t*>(pieces + other_word_);
      const uint32_t words[2] = {permute_bytes(a, b, bytes_), permute_bytes(b, a, bytes_)};
#pragma unroll
      for (int r = 0; r < 4; ++r) fragments[step][r] = scaler_(words[r / 2], r % 2);
    }
  }

 private:
  __device__ __forceinline__ void read_scale_row() {
    float2 scales;
    if (Known == ScaleRows::kAny && weights_.scale_dtype == EXQ_F32) {
      scales = *reinterpret_cast<const float2*>(scale_row_ + 4 * output_);
    } else {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(scale_row_ + 2 * output_);
      scales = weights_.scale_dtype == EXQ_F16 ? F16::widen(pair) : BF16::widen(pair);
    }
    scale_row_ += kCentred ? 2 * kTile : kOneWithZeros ? 3 * kTile : weights_.scale_row_bytes;
    scaler_.set(scales, kOneWithZeros || weights_.has_zeros
                            ? *reinterpret_cast<const uint16_t*>(scale_row_ - kTile + output_)
                            : 0x0101 << (Bits - 1));
  }

  const ExqWeights& weights_;
  const char* scale_row_ = nullptr;
  uint32_t output_, word_ = 0, other_word_ = 0, bytes_ = 0;
  Scaler<T, Bits, kCentred> scaler_;
};

// Only the commonest weights get readers of their own, as each adds seconds to the first build.
inline bool is_common(int dtype, const ExqWeights& weights) {
  return dtype == EXQ_BF16 && weights.bits == 4 && weights.scale_dtype != EXQ_F32;
}

// The integer readers that are compiled. `dispatch` calls `body(T(), reader)` with a null pointer of the right type.
struct IntegerReaders {
  template <class Body>
  static cudaError_t dispatch(int dtype, const ExqWeights& weights, Body body) {
    if (is_common(dtype, weights) && !weights.has_zeros)
      return body(BF16(), static_cast<WeightReader<BF16, 4, ScaleRows::kCentred>*>(nullptr));
    if (is_common(dtype, weights) && weights.span == kStage)
      return body(BF16(), static_cast<WeightReader<BF16, 4, ScaleRows::kOneWithZeros>*>(nullptr));
    return with_dtype(dtype, [&](auto type) {
      return with_constant<4, 8>(weights.bits, [&](auto bits) {
        return body(type, static_cast<WeightReader<decltype(type), decltype(bits)::value, ScaleRows::kAny>*>(nullptr));
      });
    });
  }
};

}  // namespace exq
