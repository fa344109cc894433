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

// What a token's position does to its heads. It rounds where transformers does.
class Rotation {
 public:
  __attribute__((noinline)) Rotation(const ExqAttention& args, int64_t row) : Rotation(args) {
    const ExqVariant& variant = args.variant;
    const int position = args.tokens[row].position;
    for (int i = 0; i < pairs_; i += kLanes) {
      Floats positions = splat(position), cos, sin;
      for (int lane = 0; variant.spatial && i < 64 && lane < kLanes; ++lane) {
        if (variant.height_pairs >> (i + lane) & 1) positions[lane] = variant.spatial[2 * row];
        else if (variant.width_pairs >> (i + lane) & 1) positions[lane] = variant.spatial[2 * row + 1];
      }
      cos_and_sin(positions * read(args.frequencies, EXQ_F32, i, pairs_), cos, sin);
      store(cos_ + i, rounded(cos * args.rope_scale, dtype_)), store(sin_ + i, rounded(sin * args.rope_scale, dtype_));
    }
    for (int i = is_adjacent_ ? pairs_ : 0; i--;) {
      const float cos = cos_[i], sin = sin_[i];
      cos_[2 * i] = cos_[2 * i + 1] = cos, sin_[2 * i] = -sin, sin_[2 * i + 1] = sin;
    }
    if (variant.growth_period)
      growth_ = rounded(1 + variant.query_growth * logf(1 + most(position, 0) / variant.growth_period), dtype_);
  }

  // These two move the cosines and then the sines of pairs that are not adjacent, in the heads' dtype.
  void save(void* to) const {
    convert(to, dtype_, cos_, EXQ_F32, pairs_), convert(at(to, dtype_, pairs_), dtype_, sin_, EXQ_F32, pairs_);
  }

  static Rotation saved(const ExqAttention& args, const void* from) {
    Rotation own(args);
    convert(own.cos_, EXQ_F32, from, own.dtype_, own.pairs_);
    convert(own.sin_, EXQ_F32, at(from, own.dtype_, own.pairs_), own.dtype_, own.pairs_);
    return own;
  }

  // What queries are multiplied by.
  float growth() const { return growth_; }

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
  explicit Rotation(const ExqAttention& args)
      : pairs_(args.variant.pairs ? args.variant.pairs : args.heads.head_size / 2),
        dtype_(args.heads.dtype),
        is_adjacent_(args.variant.adjacent) {}

  const int pairs_, dtype_;
  const bool is_adjacent_;
  float growth_ = 1;
  // One for each pair. For adjacent pairs there is one for each value, and the first sine of a pair is negated.
  alignas(64) float cos_[EXQ_MAX_HEAD_SIZE], sin_[EXQ_MAX_HEAD_SIZE];
};

// Normalises, rotates and scales a head, into floats that the dtype can hold.
__attribute__((noinline)) inline void prepare_head(float* to, const void* from, const ExqAttention& args, Role role,
                                                   const Rotation& rotation) {
  const ExqHeads& heads = args.heads;
  const int size = heads.head_size, dtype = heads.dtype;
  const void* const gains = role == kQuery ? heads.query_norm : role == kKey ? heads.key_norm : nullptr;
  Norm{gains, heads.norm_eps, args.variant.norm_offset}.apply(to, EXQ_F32, from, dtype, size);
  if (role != kValue) rotation.apply(to);
  float factor = role == kQuery ? rotation.growth() : 1;
  if (role == kValue && args.variant.normalises_values) factor = inverse_rms(to, EXQ_F32, size, heads.norm_eps);
  if (factor == 1) return;
  for (int i = 0; i < size; i += kLanes) store(to + i, rounded(load<Floats>(to + i) * factor, dtype));
}

}  // namespace exq::attention
