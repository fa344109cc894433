// Finds the heads in a row of the projection, and normalises and rotates them. ExqVariant lists the ways.
#pragma once

#include "cpu/attention/pages.h"

namespace exq::attention {

enum Role { kQuery, kKey, kValue };

inline char* head_of(const ExqAttention& args, int64_t row, Role role, int head) {
  const ExqHeads& heads = args.heads;
  const int gated = args.variant.gated, queries = heads.query_heads << gated;
  const int place = role == kQuery ? head << gated : queries + (role == kValue) * heads.kv_heads + head;
  return at(heads.qkv, heads.dtype, (row * (queries + 2 * heads.kv_heads) + place) * heads.head_size);
}

// Accurate to about 1e-7 for angles up to a few million.
EXQ_INLINE void cos_and_sin(Floats angles, Floats& cos, Floats& sin) {
  const Ints quarters = to_nearest(angles * 0.636619772f);
  Floats rest = angles;
  for (const float part : {-0x1.921fb6p0f, 0x1.777a5cp-25f, 0x1.ee59dap-50f})  // They add up to -pi / 2.
    rest = fma(to_floats(quarters), part, rest);
  const Floats square = rest * rest;
  Floats even = splat(-1 / 3628800.f), odd = splat(-1 / 39916800.f);
  for (const float factor : {1 / 40320.f, -1 / 720.f, 1 / 24.f, -0.5f, 1.f}) even = fma(even, square, splat(factor));
  for (const float factor : {1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f}) odd = fma(odd, square, splat(factor));
  odd = fma(odd * square, rest, rest);
  const Ints swaps = (quarters & 1) != 0;
  cos = Floats(Words(select(swaps, odd, even)) ^ (Words(quarters + 1) & 2) << 30);
  sin = Floats(Words(select(swaps, even, odd)) ^ (Words(quarters) & 2) << 30);
}

// One token's rotary embedding. It rounds where transformers does.
class Rotation {
 public:
  // `spatial` is the token's height and width, or null if both equal its position.
  __attribute__((noinline)) Rotation(const ExqAttention& args, int position, const int32_t* spatial)
      : pairs_(args.variant.pairs ? args.variant.pairs : args.heads.head_size / 2),
        dtype_(args.heads.dtype),
        is_adjacent_(args.variant.adjacent) {
    for (int i = 0; i < pairs_; i += kLanes) {
      Floats positions = splat(position), cos, sin;
      for (int lane = 0; spatial && i < 64 && lane < kLanes; ++lane) {
        if (args.variant.height_pairs >> (i + lane) & 1) positions[lane] = spatial[0];
        else if (args.variant.width_pairs >> (i + lane) & 1) positions[lane] = spatial[1];
      }
      cos_and_sin(positions * read(args.frequencies, EXQ_F32, i, pairs_), cos, sin);
      store(cos_ + i, rounded(cos * args.rope_scale, dtype_)), store(sin_ + i, rounded(sin * args.rope_scale, dtype_));
    }
    for (int i = is_adjacent_ ? pairs_ : 0; i--;) {
      const float cos = cos_[i], sin = sin_[i];
      cos_[2 * i] = cos_[2 * i + 1] = cos, sin_[2 * i] = -sin, sin_[2 * i + 1] = sin;
    }
  }

  static Rotation of_row(const ExqAttention& args, int64_t row) {
    return {args, args.tokens[row].position, args.variant.spatial ? args.variant.spatial + 2 * row : nullptr};
  }

  __attribute__((noinline)) void apply(float* head) const {
    const int dtype = dtype_, count = pairs_ << is_adjacent_;
    for (int i = 0; i < count; i += kLanes) {
      const Floats cos = read(cos_, EXQ_F32, i, count), sin = read(sin_, EXQ_F32, i, count);
      const auto turned = [&](Floats own, Floats other) EXQ_INLINED {
        return rounded(rounded(own * cos, dtype) + rounded(other * sin, dtype), dtype);
      };
      const Floats low = read(head, EXQ_F32, i, count);
      const Floats high = is_adjacent_ ? -exchanged<1>(low, EachLane()) : read(head + count, EXQ_F32, i, count);
      write(head, EXQ_F32, i, count, turned(low, -high));
      if (!is_adjacent_) write(head + count, EXQ_F32, i, count, turned(high, low));
    }
  }

 private:
  const int pairs_, dtype_;
  const bool is_adjacent_;
  // One for each pair. For adjacent pairs there is one for each value, and the first sine of a pair is negated.
  alignas(64) float cos_[EXQ_MAX_HEAD_SIZE], sin_[EXQ_MAX_HEAD_SIZE];
};

// Normalises, rotates and scales a head, into floats that the dtype can hold.
__attribute__((noinline)) inline void prepare_head(float* to, const ExqAttention& args, int64_t row, Role role,
                                                   int head, const Rotation& rotation) {
  const ExqHeads& heads = args.heads;
  const ExqVariant& variant = args.variant;
  const int size = heads.head_size, dtype = heads.dtype;
  const void* const gains = role == kQuery ? heads.query_norm : role == kKey ? heads.key_norm : nullptr;
  Norm{gains, heads.norm_eps, variant.norm_offset}.apply(to, EXQ_F32, head_of(args, row, role, head), dtype, size);
  if (role != kValue) rotation.apply(to);

  float factor;
  if (role == kValue && variant.normalises_values) factor = inverse_rms(to, EXQ_F32, size, heads.norm_eps);
  else if (role == kQuery && variant.growth_period) {
    const int periods = most(args.tokens[row].position, 0) / variant.growth_period;
    factor = rounded(1 + variant.query_growth * logf(1 + periods), dtype);
  } else return;
  for (int i = 0; i < size; i += kLanes) store(to + i, rounded(load<Floats>(to + i) * factor, dtype));
}

}  // namespace exq::attention
