// All that differs between AVX2 and AVX-512. Everything else uses the compiler's operators on these vectors.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define EXQ_INLINE inline __attribute__((always_inline))

namespace exq {

constexpr int kLanes = EXQ_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

EXQ_INLINE Floats to_floats(Words values) { return __builtin_convertvector(Ints(values), Floats); }

template <class T>
EXQ_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
EXQ_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// A piece is 4 lanes.
//   load_pieces     fills a vector with pieces that lie `stride` bytes apart
//   alternate<i>    in each piece: a[i], a[i + 2], b[i], b[i + 2]
//   load_shorts     reads 16 bits into each lane
//   from_fp16, to_fp16    the fp16 value is a lane's low 16 bits, and the others are zero
//   look_up         one of 16 floats, by each lane's low four bits
#if EXQ_LANES == 8

constexpr int kRegisters = 16;

EXQ_INLINE Floats fma(Floats a, float b, Floats c) { return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c); }
EXQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

EXQ_INLINE Words load_pieces(const char* from, int stride) {
  return Words(_mm256_insertf128_ps(_mm256_castps128_ps256(load<__m128>(from)), load<__m128>(from + stride), 1));
}

template <int First>
EXQ_INLINE Words alternate(Words a, Words b) {
  return Words(_mm256_shuffle_ps(__m256(a), __m256(b), First ? 0xdd : 0x88));
}

EXQ_INLINE Words load_shorts(const char* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }

EXQ_INLINE Floats from_fp16(Words values) {
  const __m256i lanes = __m256i(values);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
}

EXQ_INLINE Words to_fp16(Floats values) {
  return Words(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

EXQ_INLINE Floats look_up(const Floats (&table)[2], Words codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], __m256i(codes)),
                          _mm256_permutevar8x32_ps(table[1], __m256i(codes)), __m256(codes << 28));
}

#elif EXQ_LANES == 16

constexpr int kRegisters = 32;

EXQ_INLINE Floats fma(Floats a, float b, Floats c) { return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c); }
EXQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

EXQ_INLINE Words load_pieces(const char* from, int stride) {
  __m512 pieces = _mm512_castps128_ps512(load<__m128>(from));
  pieces = _mm512_insertf32x4(pieces, load<__m128>(from + stride), 1);
  pieces = _mm512_insertf32x4(pieces, load<__m128>(from + 2 * stride), 2);
  return Words(_mm512_insertf32x4(pieces, load<__m128>(from + 3 * stride), 3));
}

template <int First>
EXQ_INLINE Words alternate(Words a, Words b) {
  return Words(_mm512_shuffle_ps(__m512(a), __m512(b), First ? 0xdd : 0x88));
}

EXQ_INLINE Words load_shorts(const char* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }

EXQ_INLINE Floats from_fp16(Words values) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(values))); }

EXQ_INLINE Words to_fp16(Floats values) {
  return Words(_mm512_cvtepu16_epi32(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)));
}

EXQ_INLINE Floats look_up(const Floats (&table)[1], Words codes) {
  return _mm512_permutexvar_ps(__m512i(codes), table[0]);
}

#endif

}  // namespace exq
