// vector.h's functions for AVX2.
#pragma once

#include <immintrin.h>

namespace exq {

constexpr int kRegisters = 16;

EXQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
EXQ_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

EXQ_INLINE float sum(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

EXQ_INLINE float largest(Floats values) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

EXQ_INLINE Ints to_nearest(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

EXQ_INLINE Words load_pieces(const char* from, int stride) {
  return Words(_mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(from)), load<__m128>(from + stride), 1));
}

EXQ_INLINE void load_quarters(const char* from, int stride, Words (&quarters)[4]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) quarters[i] = load_pieces(from + 16 * i, stride);
}

template <int First>
EXQ_INLINE Words alternate(Words a, Words b) {
  return Words(_mm256_shuffle_ps(__m256(a), __m256(b), First ? 0xdd : 0x88));
}

template <int Half>
EXQ_INLINE Floats interleave(Floats a, Floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), Half ? 0x31 : 0x20);
}

EXQ_INLINE __m128i packed(Words values) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
}

EXQ_INLINE Words load_bytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

EXQ_INLINE Words load_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
EXQ_INLINE void store_shorts(void* to, Words values) { store(to, packed(values)); }

EXQ_INLINE Floats load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
EXQ_INLINE void store_fp16(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
EXQ_INLINE Floats from_fp16(Words values) { return _mm256_cvtph_ps(packed(values)); }

EXQ_INLINE Words to_fp16(Floats values) {
  return Words(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

EXQ_INLINE Floats look_up(const Floats (&table)[2], Words codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], __m256i(codes)),
                          _mm256_permutevar8x32_ps(table[1], __m256i(codes)), __m256(codes << 28));
}

class ShortTable {
 public:
  EXQ_INLINE explicit ShortTable(const int16_t* values) {
    const __m256i apart = _mm256_shuffle_epi8(
        load<__m256i>(values),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15)));
    low_bytes_ = _mm256_permute4x64_epi64(apart, 0x88), high_bytes_ = _mm256_permute4x64_epi64(apart, 0xdd);
  }

  EXQ_INLINE Words operator[](Words codes) const {
    const __m256i places = __m256i((codes & 0x000f000f) | 0x80008000);  // A byte with its top bit set reads zero.
    return Words(_mm256_shuffle_epi8(low_bytes_, places)) | Words(_mm256_shuffle_epi8(high_bytes_, places)) << 8;
  }

 private:
  __m256i low_bytes_, high_bytes_;
};

class PairSums {
 public:
  static constexpr int kVectors = 1;

  EXQ_INLINE void add(Words a, Words b) {
    sums_ += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
    asm("" : "+x"(sums_));  // Otherwise the compiler reorders the additions, and runs out of registers.
  }

  EXQ_INLINE Ints total() const { return sums_; }

 private:
  Ints sums_ = {};
};

EXQ_INLINE void relax() { _mm_pause(); }

}  // namespace exq
