// vector.h's functions for NEON on 64-bit Arm.
#pragma once

#include <arm_neon.h>

namespace exq {

constexpr int kRegisters = 32;

EXQ_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

EXQ_INLINE Floats max(Floats a, Floats b) { return Floats(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }
EXQ_INLINE float sum(Floats values) { return vaddvq_f32(float32x4_t(values)); }
EXQ_INLINE float largest(Floats values) { return vmaxvq_f32(float32x4_t(values)); }
EXQ_INLINE Ints to_nearest(Floats values) { return Ints(vcvtnq_s32_f32(float32x4_t(values))); }

EXQ_INLINE Words load_pieces(const char* from, int) { return load<Words>(from); }

EXQ_INLINE void load_quarters(const char* from, int stride, Words (&quarters)[4]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) quarters[i] = load_pieces(from + 16 * i, stride);
}

template <int First>
EXQ_INLINE Words alternate(Words a, Words b) {
  return Words(First ? vuzp2q_u32(uint32x4_t(a), uint32x4_t(b)) : vuzp1q_u32(uint32x4_t(a), uint32x4_t(b)));
}

template <int Half>
EXQ_INLINE Floats interleave(Floats a, Floats b) {
  return Floats(Half ? vzip2q_f32(float32x4_t(a), float32x4_t(b)) : vzip1q_f32(float32x4_t(a), float32x4_t(b)));
}

EXQ_INLINE Words load_bytes(const void* from) {
  return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

EXQ_INLINE Words load_shorts(const void* from) { return Words(vmovl_u16(load<uint16x4_t>(from))); }
EXQ_INLINE void store_shorts(void* to, Words values) { store(to, vmovn_u32(uint32x4_t(values))); }

EXQ_INLINE Floats load_fp16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
EXQ_INLINE void store_fp16(void* to, Floats values) { store(to, vcvt_f16_f32(float32x4_t(values))); }

EXQ_INLINE Floats from_fp16(Words values) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(values)))));
}

EXQ_INLINE Words to_fp16(Floats values) {
  return Words(vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(values)))));
}

EXQ_INLINE Floats look_up(const Floats (&table)[4], Words codes) {
  return Floats(vqtbl4q_u8(load<uint8x16x4_t>(table), uint8x16_t((codes & 15) * 0x04040404 + 0x03020100)));
}

class ShortTable {
 public:
  EXQ_INLINE explicit ShortTable(const int16_t* values) : bytes_(load<uint8x16x2_t>(values)) {}

  EXQ_INLINE Words operator[](Words codes) const {
    return Words(vqtbl2q_u8(bytes_, uint8x16_t((codes & 0x000f000f) * 0x0202 + 0x01000100)));
  }

 private:
  uint8x16x2_t bytes_;
};

// NEON widens half a vector at a time, so a pair's two products are added only at the end.
class PairSums {
 public:
  static constexpr int kVectors = 2;

  EXQ_INLINE void add(Words a, Words b) {
    low_ = vmlal_s16(low_, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
    high_ = vmlal_high_s16(high_, int16x8_t(a), int16x8_t(b));
  }

  EXQ_INLINE Ints total() const { return Ints(vpaddq_s32(low_, high_)); }

 private:
  int32x4_t low_ = {}, high_ = {};
};

EXQ_INLINE void relax() { asm volatile("yield"); }

}  // namespace exq
