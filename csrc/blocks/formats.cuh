// GGUF's types of blocks, and how their records turn into weights. hf_exq/formats/encodings.py has the same table.
//
// A stage's codes are as many runs as a code has bits, each laid out as a 4-bit chunk is in matmul/record.cuh. Codes
// are cut into planes of 4, 2 and 1 bits, the low bits in the widest. A narrow plane has several chunks in each nibble:
//   plane    runs   a nibble holds
//   4 bits   4      the run's chunk
//   2 bits   2      chunk 2 * run in bits 0 and 1, and the next in bits 2 and 3
//   1 bit    1      chunk c in bit c
// A stage's scale rows each have 32 scales and then any 32 offsets. If those are bytes, 32 fp16 super scales follow the
// stage's last row, and then any 32 super offsets.
//
// The matmuls round each group's scale and centre, and then the weights, to the activations' dtype.
#pragma once

#include "floats/codes.cuh"

namespace exq::blocks {

enum class Scales { kHalves, kBytes, kNibbles };  // With nibbles, a scale is the low half of its offset's byte.

// What a record holds for one group of two neighbouring outputs. Pairs of bytes are in the low half of their word.
struct Stored {
  uint32_t scales, offsets, super_scales, super_offsets;
};

// A code's weight is scale * level + offset.
struct Affine {
  float2 scales, offsets;
};

// The same in T, for levels that are centred on zero.
struct Scaling {
  uint32_t scales, centres;
};

template <int Bits, int Span, Scales Kind, int OffsetSign, bool HasTable = false>
struct Type {
  static constexpr int kBits = Bits, kSpan = Span, kRows = kStage / Span, kMiddle = 1 << (Bits - 1);
  static constexpr bool kHasOffsets = OffsetSign, kHasTable = HasTable, kHasSupers = Kind != Scales::kHalves;
  static constexpr bool kHasOffsetRows = kHasOffsets && Kind != Scales::kNibbles;
  static constexpr int kZero = kHasOffsets || HasTable ? 0 : kMiddle;
  static constexpr int kScaleBytes = kHasSupers ? 1 : 2, kRowBytes = kTile * kScaleBytes * (1 + kHasOffsetRows);
  static constexpr int kSuperStart = kRows * kRowBytes;
  static constexpr int kStageScaleBytes = kSuperStart + 2 * kTile * kHasSupers * (1 + kHasOffsets);
  static constexpr int kLowBits = Bits < 4 ? 2 : 4, kHighBits = Bits - kLowBits;

  // The runs of a stage that hold a chunk's low and high bits.
  static __device__ int low_run(int chunk) { return chunk * kLowBits / 4; }
  static __device__ int high_run(int chunk) { return kHighBits ? kLowBits + chunk * kHighBits / 4 : low_run(chunk); }

  // Joins the planes of a word. Each byte of the result has a code of output `odd`, from bit `position` on.
  static __device__ __forceinline__ uint32_t joined(uint32_t low, uint32_t high, int chunk, int odd) {
    if constexpr (!kHighBits) return low;
    const int from_low = Bits > 4 ? 4 * odd : 2 * (chunk % 2), from_high = chunk * kHighBits % 4 + 4 * odd * (Bits > 4);
    constexpr uint32_t kMask = Bits > 4 ? 0x0f0f0f0f : 0x33333333;
    high = from_high < kLowBits ? high << (kLowBits - from_high) : high >> (from_high - kLowBits);
    return (low >> from_low & kMask) | (high & ~kMask);
  }
  static __device__ int position(int chunk, int odd) { return Bits > 4 ? 0 : 4 * odd + (Bits == 2) * 2 * (chunk % 2); }

  // Reads scale row `row` of a stage for `output` and the next one.
  static __device__ __forceinline__ Stored read(const char* stage_scales, int row, int output) {
    using Pair = std::conditional_t<kHasSupers, uint16_t, uint32_t>;
    const Pair* own = reinterpret_cast<const Pair*>(stage_scales + row * kRowBytes + kScaleBytes * output);
    const uint32_t* supers = reinterpret_cast<const uint32_t*>(stage_scales + kSuperStart + 2 * output);
    return {own[0], kHasOffsetRows ? own[kTile / 2] : 0u, kHasSupers ? supers[0] : 0,
            kHasSupers && kHasOffsets ? supers[kTile / 2] : 0};
  }

  // Every product here is exact in fp32.
  static __device__ __forceinline__ Affine affine(Stored stored) {
    if constexpr (!kHasSupers) return {F16::widen(stored.scales), kHasOffsets ? F16::widen(stored.offsets) : float2{}};
    if constexpr (Kind == Scales::kNibbles) stored.offsets = stored.scales >> 4 & 0x0f0f, stored.scales &= 0x0f0f;
    auto product = [](uint32_t bytes, uint32_t halves, float sign) {
      const float2 supers = F16::widen(halves);
      return float2{sign * supers.x * int8_t(bytes), sign * supers.y * int8_t(bytes >> 8)};
    };
    return {product(stored.scales, stored.super_scales, 1),
            kHasOffsets ? product(stored.offsets, stored.super_offsets, OffsetSign) : float2{}};
  }
};

using Q4_1 = Type<4, 32, Scales::kHalves, 1>;
using Q5_0 = Type<5, 32, Scales::kHalves, 0>;
using Q5_1 = Type<5, 32, Scales::kHalves, 1>;
using Q2_K = Type<2, 16, Scales::kNibbles, -1>;
using Q3_K = Type<3, 16, Scales::kBytes, 0>;
using Q4_K = Type<4, 32, Scales::kBytes, -1>;
using Q5_K = Type<5, 32, Scales::kBytes, -1>;
using Q6_K = Type<6, 16, Scales::kBytes, 0>;
using IQ4_NL = Type<4, 32, Scales::kHalves, 0, true>;
using IQ4_XS = Type<4, 32, Scales::kBytes, 0, true>;
using IQ_LOW = Type<4, 16, Scales::kBytes, 0, true>;

// Turns a word of each plane into one A fragment. The registers are in the order that floats/codes.cuh describes.
template <class T, class Type>
class Decoder {
  // bf16 reads codes as subnormals, as Unpacker does, and its largest factor lifts those only to this unit.
  static constexpr float kUnit = kIsHalf<T> || Type::kHasTable ? 1 : 1.0f / 64;

 public:
  __device__ void start(const ExqWeights& weights, const char* record) {
    if constexpr (Type::kHasTable) table_.start(trailer_of(weights, record));
  }

  static __device__ __forceinline__ Scaling scaling(Stored stored) {
    const auto [scales, offsets] = Type::affine(stored);
    if constexpr (!Type::kHasOffsets) return {T::narrow(scales.x / kUnit, scales.y / kUnit), kNegativeZeros};
    return {T::narrow(scales.x / kUnit, scales.y / kUnit),
            T::narrow(Type::kMiddle * scales.x + offsets.x, Type::kMiddle * scales.y + offsets.y)};
  }

  // Returns the scaling that another lane of the quad holds.
  static __device__ __forceinline__ Scaling of_member(Scaling own, int member) {
    const int lane = lane_index() / 4 * 4 + member;
    return {__shfl_sync(kAllLanes, own.scales, lane),
            Type::kHasOffsets ? __shfl_sync(kAllLanes, own.centres, lane) : kNegativeZeros};
  }

  __device__ __forceinline__ void operator()(uint32_t (&out)[4], uint32_t low, uint32_t high, int chunk,
                                             Scaling scaling) const {
    if constexpr (Type::kHasTable) table_(out, low, 0);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int odd = r % 2;
      if constexpr (!Type::kHasTable)
        out[r] = centred(Type::joined(low, high, chunk, odd) >> 8 * (r / 2), Type::position(chunk, odd));
      out[r] =
          T::fma(out[r], twice(scaling.scales, odd), Type::kHasOffsets ? twice(scaling.centres, odd) : kNegativeZeros);
    }
  }

 private:
  // Returns (code - kMiddle) * kUnit, exactly, for the codes in bytes 0 and 2. fp16 adds them to the mantissa of 1024.
  static __device__ __forceinline__ uint32_t centred(uint32_t word, int position) {
    constexpr uint32_t kBoth = 0x10001;
    const uint32_t mask = ((1 << Type::kBits) - 1 << position) * kBoth;
    if constexpr (kIsHalf<T>) {
      const uint32_t less_middle = 0x8000 | (25 - position) << 10 | Type::kMiddle << position;
      return T::fma(mask_and_set(word, mask, 0x6400 * kBoth), ((15 - position) << 10) * kBoth, less_middle * kBoth);
    } else {
      return T::fma(word & mask, ((254 - position) << 7) * kBoth, (0x8000 | (120 + Type::kBits) << 7) * kBoth);
    }
  }

  Table<T> table_;
};

}  // namespace exq::blocks
