// vector.h's functions for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

namespace exq {

constexpr int kRegisters = 32;

EXQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
EXQ_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
EXQ_INLINE float sum(Floats values) { return _mm512_reduce_add_ps(values); }
EXQ_INLINE float largest(Floats values) { return _mm512_reduce_max_ps(values); }
EXQ_INLINE Ints to_nearest(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }

EXQ_INLINE Words load_pieces(const char* from, int stride) {
  __m512 pieces = _mm512_castps128_ps512(load<__m128>(from));
  pieces = _mm512_insertf32x4(pieces, load<__m128>(from + stride), 1);
  pieces = _mm512_insertf32x4(pieces, load<__m128>(from + 2 * stride), 2);
  return Words(_mm512_insertf32x4(pieces, load<__m128>(from + 3 * stride), 3));
}

EXQ_INLINE void load_quarters(const char* from, int stride, Words (&quarters)[4]) {
  __m512 a = load<__m512>(from), b = load<__m512>(from + stride);
  __m512 c = load<__m512>(from + 2 * stride), d = load<__m512>(from + 3 * stride);
  asm("" : "+v"(a), "+v"(b), "+v"(c), "+v"(d));  // Otherwise GCC loads each of them twice.
  const __m512 front[] = {_mm512_shuffle_f32x4(a, b, 0x44), _mm512_shuffle_f32x4(c, d, 0x44)};
  const __m512 back[] = {_mm512_shuffle_f32x4(a, b, 0xee), _mm512_shuffle_f32x4(c, d, 0xee)};
  quarters[0] = Words(_mm512_shuffle_f32x4(front[0], front[1], 0x88));
  quarters[1] = Words(_mm512_shuffle_f32x4(front[0], front[1], 0xdd));
  quarters[2] = Words(_mm512_shuffle_f32x4(back[0], back[1], 0x88));
  quarters[3] = Words(_mm512_shuffle_f32x4(back[0], back[1], 0xdd));
}

template <int First>
EXQ_INLINE Words alternate(Words a, Words b) {
  return Words(_mm512_shuffle_ps(__m512(a), __m512(b), First ? 0xdd : 0x88));
}

template <int Half>
EXQ_INLINE Floats interleave(Floats a, Floats b) {
  const Ints places = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, __m512i(places + 8 * Half), b);
}

EXQ_INLINE Words load_bytes(const void* from) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
EXQ_INLINE Words load_shorts(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
EXQ_INLINE void store_shorts(void* to, Words values) { store(to, _mm512_cvtepi32_epi16(__m512i(values))); }

EXQ_INLINE Floats load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
EXQ_INLINE void store_fp16(void* to, Floats values) { store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
EXQ_INLINE Floats from_fp16(Words values) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(values))); }

EXQ_INLINE Words to_fp16(Floats values) {
  return Words(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

EXQ_INLINE Floats look_up(const Floats (&table)[1], Words codes) {
  return _mm512_permutexvar_ps(__m512i(codes), table[0]);
}

class ShortTable {
 public:
  EXQ_INLINE explicit ShortTable(const int16_t* values) : twice_(_mm512_broadcast_i64x4(load<__m256i>(values))) {}
  EXQ_INLINE Words operator[](Words codes) const { return Words(_mm512_permutexvar_epi16(__m512i(codes), twice_)); }

 private:
  __m512i twice_;
};

class PairSums {
 public:
  static constexpr int kVectors = 1;

  EXQ_INLINE void add(Words a, Words b) {
    // With the intrinsic, GCC copies each sum to another register and back.
    asm("vpdpwssd %2, %1, %0" : "+v"(sums_) : "v"(a), "v"(b));
  }

  EXQ_INLINE Ints total() const { return sums_; }

 private:
  Ints sums_ = {};
};

#define EXQ_HAS_QUADS

// Writes four int16 as their low digits and then their high ones, in signed bytes, in the order 0, 2, 1, 3.
EXQ_INLINE void store_digits(void* to, Ints values) {
  const __m128i order = _mm_setr_epi8(0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15);
  store(to,
        _mm256_shuffle_epi8(_mm512_cvtepi32_epi16(__m512i((values + 128) ^ 128)), _mm256_broadcastsi128_si256(order)));
}

// Each lane's sum of products of four unsigned bytes and four such int16.
class QuadSums {
 public:
  EXQ_INLINE void add(Words bytes, Words low_digits, Words high_digits) {
    asm("vpdpbusd %2, %1, %0" : "+v"(low_) : "v"(bytes), "v"(low_digits));
    asm("vpdpbusd %2, %1, %0" : "+v"(high_) : "v"(bytes), "v"(high_digits));
  }

  EXQ_INLINE void add(const QuadSums& other) { low_ += other.low_, high_ += other.high_; }
  EXQ_INLINE Ints total() const { return Ints(low_ + (high_ << 8)); }

 private:
  Words low_ = {}, high_ = {};
};

EXQ_INLINE void relax() { _mm_pause(); }

}  // namespace exq
