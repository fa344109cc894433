// Reading and writing values of any ExqDtype as floats, and the functions that kernels apply to them.
#pragma once

#include <math.h>

#include <initializer_list>

#include "cpu/vector/vector.h"
#include "exq.h"

namespace exq {

constexpr int64_t ceil_div(int64_t size, int64_t step) { return (size + step - 1) / step; }

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return a < b ? b : a;
}

constexpr int size_of(int dtype) { return dtype == EXQ_F32 ? 4 : 2; }

// Returns the address of a tensor's value.
EXQ_INLINE char* at(const void* tensor, int dtype, int64_t index) {
  return const_cast<char*>(static_cast<const char*>(tensor)) + index * size_of(dtype);
}

EXQ_INLINE void prefetch_bytes(const void* first, int64_t count) {
  for (int64_t byte = 0; byte < count; byte += 64) __builtin_prefetch(static_cast<const char*>(first) + byte);
  asm volatile("");  // GCC drops calls of a function that only prefetches.
}

// Rounds to nearest even. A NaN is handled apart, as its rounding could carry into its sign.
EXQ_INLINE Words to_bf16(Floats values) {
  const Words bits = Words(values), is_nan = Words(values != values);
  return ((bits + 0x7fff + (bits >> 16 & 1)) >> 16 & ~is_nan) | (is_nan & 0x7fc0);
}

EXQ_INLINE Floats load_floats(const void* from, int dtype) {
  return dtype == EXQ_F32 ? load<Floats>(from) : dtype == EXQ_BF16 ? Floats(load_shorts(from) << 16) : load_fp16(from);
}

EXQ_INLINE void store_floats(void* to, int dtype, Floats values) {
  if (dtype == EXQ_F32) store(to, values);
  else if (dtype == EXQ_BF16) store_shorts(to, to_bf16(values));
  else store_fp16(to, values);
}

// Returns what the values would be after a store and a load. Kernels round where transformers does.
EXQ_INLINE Floats rounded(Floats values, int dtype) {
  return dtype == EXQ_F32 ? values : dtype == EXQ_BF16 ? Floats(to_bf16(values) << 16) : from_fp16(to_fp16(values));
}

__attribute__((noinline)) inline Floats read_few(const void* from, int dtype, int count) {
  Floats bytes = {};
  memcpy(&bytes, from, count * size_of(dtype));
  return load_floats(&bytes, dtype);
}

__attribute__((noinline)) inline void write_few(void* to, int dtype, int count, Floats values) {
  Floats bytes;
  store_floats(&bytes, dtype, values);
  memcpy(to, &bytes, count * size_of(dtype));
}

// Reads the values from `index` on, of a row that has `size`. Lanes past its end are zero.
EXQ_INLINE Floats read(const void* row, int dtype, int64_t index, int64_t size) {
  const char* from = at(row, dtype, index);
  return index + kLanes <= size ? load_floats(from, dtype)
         : index < size         ? read_few(from, dtype, size - index)
                                : Floats{};
}

EXQ_INLINE void write(void* row, int dtype, int64_t index, int64_t size, Floats values) {
  if (index + kLanes <= size) store_floats(at(row, dtype, index), dtype, values);
  else if (index < size) write_few(at(row, dtype, index), dtype, size - index, values);
}

EXQ_INLINE float read_one(const void* tensor, int dtype, int64_t index) {
  if (dtype == EXQ_F32) return load<float>(at(tensor, dtype, index));
  const Words bits = Words{} + load<uint16_t>(at(tensor, dtype, index));
  return dtype == EXQ_BF16 ? Floats(bits << 16)[0] : from_fp16(bits)[0];
}

EXQ_INLINE void write_one(void* tensor, int dtype, int64_t index, float value) {
  if (dtype == EXQ_F32) return store(at(tensor, dtype, index), value);
  store(at(tensor, dtype, index), uint16_t((dtype == EXQ_BF16 ? to_bf16(splat(value)) : to_fp16(splat(value)))[0]));
}

EXQ_INLINE float rounded(float value, int dtype) { return rounded(splat(value), dtype)[0]; }

inline void convert(void* to, int to_dtype, const void* from, int from_dtype, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) write(to, to_dtype, i, size, read(from, from_dtype, i, size));
}

// Takes `a` in the lanes where a comparison holds, and `b` in the others.
EXQ_INLINE Floats select(Ints holds, Floats a, Floats b) { return Floats((Ints(a) & holds) | (Ints(b) & ~holds)); }

EXQ_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7fffffff); }

// e^x, to about one unit in the last place. It is 0 below -87, and infinite above 88.
EXQ_INLINE Floats exp(Floats x) {
  const Ints power = to_nearest(x * 1.44269504f);
  const Floats steps = to_floats(power), rest = fma(steps, 2.12194440e-4f, fma(steps, -0.693359375f, x));
  Floats series = splat(1 / 5040.f);
  for (const float factor : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f})
    series = fma(series, rest, splat(factor));
  const Floats result = series * Floats((Words(power) + 127) << 23);
  return select(x < -87.f, Floats{}, select(x > 88.f, splat(INFINITY), result));
}

EXQ_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

EXQ_INLINE Floats activate(const ExqActivation& activation, Floats x) {
  return x / (1.f + exp(-x * (activation.linear + activation.cubic * x * x)));
}

// Returns the dot product of a row and `size` floats.
inline float dot(const void* row, int dtype, const float* x, int64_t size) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes)
    for (int j = 0; j < 4; ++j)
      sums[j] = fma(load_floats(at(row, dtype, i + j * kLanes), dtype), load<Floats>(x + i + j * kLanes), sums[j]);
  for (; i < size; i += kLanes) sums[0] = fma(read(row, dtype, i, size), read(x, EXQ_F32, i, size), sums[0]);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline float inverse_rms(const void* row, int dtype, int64_t size, float eps) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = read(row, dtype, i, size);
    squares = fma(values, values, squares);
  }
  return 1 / sqrtf(sum(squares) / size + eps);
}

// An RMSNorm. It multiplies by offset + weight, and does nothing if it has no weight.
struct Norm {
  const void* weight = nullptr;
  float eps = 0;
  int offset = 0;

  template <class Arguments>
  static Norm of(const Arguments& args) {
    return {args.norm, args.norm_eps, args.norm_offset};
  }

  // Writes a normalised row, with values that `dtype` can hold. `to` may be `row`.
  void apply(void* to, int to_dtype, const void* row, int dtype, int64_t size) const {
    if (!weight) return convert(to, to_dtype, row, dtype, size);
    const float scale = inverse_rms(row, dtype, size, eps);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats normed = rounded(read(row, dtype, i, size) * scale, dtype), gains = read(weight, dtype, i, size);
      write(to, to_dtype, i, size, rounded(fma(normed, gains, offset ? normed : Floats{}), dtype));
    }
  }
};

}  // namespace exq
