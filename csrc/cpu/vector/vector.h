// The processor's vectors. Code uses the compiler's operators on them, and the few functions that are listed below.
#pragma once

#include <stdint.h>
#include <string.h>

#define EXQ_INLINE inline __attribute__((always_inline))
#define EXQ_INLINED __attribute__((always_inline))  // for a lambda

namespace exq {

constexpr int kLanes = EXQ_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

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

EXQ_INLINE Floats splat(float value) { return value - Floats{}; }
EXQ_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
EXQ_INLINE Floats to_floats(Words values) { return to_floats(Ints(values)); }

}  // namespace exq

// Each of these headers defines the same names. A piece is 4 lanes, and a pair is the two int16 in one lane.
//   kRegisters            how many vectors fit the registers
//   fma, max              a * b + c, and the larger of a and b. With a NaN, `max` may give either
//   sum, largest          reduce over the lanes, in a fixed order
//   to_nearest            rounds to integers, ties to even
//   load_pieces           fills a vector with pieces that lie `stride` bytes apart
//   load_quarters         does that four times, from 0, 16, 32 and 48 bytes on
//   alternate<i>          in each piece: a[i], a[i + 2], b[i], b[i + 2]
//   interleave<i>         half i of a[0], b[0], a[1], b[1], ...
//   load_bytes, load_shorts, store_shorts    move the low 8 or 16 bits of each lane, whose other bits are zero
//   load_fp16, store_fp16    move kLanes adjacent fp16 values
//   from_fp16, to_fp16    the fp16 value is a lane's low 16 bits, and the others are zero
//   look_up               one of 16 floats, by each lane's low four bits
//   ShortTable            the same for int16, by the low four bits of each half of a lane
//   PairSums              each lane's sum of products of pairs, in int32
//   relax                 tells the processor that this thread is only waiting
// One that defines EXQ_HAS_QUADS also has `QuadSums` and `store_digits`, which do that work on bytes.
#if EXQ_LANES == 16
#include "cpu/vector/avx512.h"
#elif EXQ_LANES == 8
#include "cpu/vector/avx2.h"
#else
#include "cpu/vector/neon.h"
#endif

namespace exq {

EXQ_INLINE Floats fma(Floats a, float b, Floats c) { return fma(a, splat(b), c); }

}  // namespace exq
