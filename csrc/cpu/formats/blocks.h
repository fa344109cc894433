// Reads a span of one of GGUF's types, as record.h reads one of integers.
//
// A stage's codes are cut into planes of 4, 2 and 1 bits, the widest first and lowest. A plane has one run of 512 bytes
// for each of its bits, laid out as a chunk of 4-bit codes is. In a narrower plane, consecutive chunks share nibbles.
#pragma once

#include "floats.h"
#include "record.h"

namespace exq {

template <int Bits, int Width, bool HasTable = false>
class BlockSpan {
  static constexpr int kSpans = kStage / Width;
  static constexpr int kLowBits = Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;
  static constexpr int kFieldBits = Bits > 4 ? 8 : 4;  // The planes are joined into nibbles, or else into bytes.
  using Fields = FieldSteps<kFieldBits, Bits>;

 public:
  static constexpr bool kMayHaveOffsets = !HasTable && Bits != 3 && Bits != 6;

  EXQ_INLINE BlockSpan(const ExqCpuLayout& layout, const char* tile, int strip, size_t index)
      : layout_(layout),
        codes_(tile + index / kSpans * (Bits * kRunBytes) + strip * (kStrip / 4 * kQuadBytes)),
        first_eight_(index % kSpans * (Width / 8)),
        output_(strip * kStrip),
        fields_(Words{} + uint32_t(0x0101 * layout.zero)) {
    const int64_t rows_bytes = kSpans * layout.scale_row_bytes;
    const char* rows = tile + layout.code_bytes + index / kSpans * (rows_bytes + layout.super_bytes);
    row_ = rows + index % kSpans * layout.scale_row_bytes;
    supers_ = rows + rows_bytes + 2 * output_;
    __builtin_prefetch(row_ + layout.tile_bytes + 64 * strip);  // the next tile's scale row
    __builtin_prefetch(supers_ + layout.tile_bytes + 64 * (index % 2));
    if (HasTable) memcpy(table_, tile + layout.tile_bytes - kTrailerBytes, sizeof table_);
  }

  EXQ_INLINE Strip scales() const { return factors(0); }

  // What is added to each weight of the span, before `offset_sign` applies.
  EXQ_INLINE Strip offsets() const { return factors(1); }

  // Works as Span::for_each_column does.
  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
#pragma GCC unroll 1
    for (int eight = 0; eight < Width / 8; ++eight) {
      const unsigned chunk = (first_eight_ + eight) / 4, t = (first_eight_ + eight) % 4;
      Words low[2], high[2] = {};
      read_plane<kLowBits>(codes_, chunk, t, low);
      if constexpr (kHighBits > 0) read_plane<kHighBits>(codes_ + kLowBits * kRunBytes, chunk, t, high);
#pragma GCC unroll 2
      for (int word = 0; word < 2; ++word) {
        const auto use_four = [&](int i, const Strip& steps)
                                  __attribute__((always_inline)) { use(8 * eight, 4 * word + i, steps); };
        for_each_of_four(low[word], high[word], use_four);
      }
    }
  }

 private:
  // Reads eight columns of a plane, into the low bits of each nibble.
  template <int PlaneBits>
  static EXQ_INLINE void read_plane(const char* plane, unsigned chunk, unsigned t, Words (&words)[2]) {
    constexpr unsigned kSharing = 4 / PlaneBits;
    const char* run = plane + chunk / kSharing * kRunBytes;
    prefetch<4>(run + kPrefetchBytes, t);
    read_words<4>(run + 16 * t, words);
    if constexpr (PlaneBits < 4)
      for (Words& word : words) word = word >> chunk % kSharing * PlaneBits & 0x11111111 * ((1 << PlaneBits) - 1);
  }

  // A word's bytes are columns 0, 2, 1 and 3. Their low nibbles belong to the even output.
  template <class Use>
  EXQ_INLINE void for_each_of_four(Words low, Words high, Use use) const {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    const Words even = Bits > 4 ? (low & kLow) | (high << 4 & ~kLow) : low | high << kLowBits;
    const Words odd = (low >> 4 & kLow) | (high & ~kLow);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 2
      for (int byte = 0; byte < 2; ++byte) {
        const Words evens = even >> 16 * half, odds = odd >> 16 * half;
        if constexpr (HasTable)
          use(half + 2 * byte, Strip{look_up(table_, evens >> 8 * byte), look_up(table_, evens >> (8 * byte + 4))});
        else if constexpr (Bits > 4) use(half + 2 * byte, Strip{fields_(evens, byte), fields_(odds, byte)});
        else use(half + 2 * byte, Strip{fields_(evens, 2 * byte), fields_(evens, 2 * byte + 1)});
      }
    }
  }

  // Returns the scales (0) or the offsets (1).
  EXQ_INLINE Strip factors(int which) const {
    if (Width == 32 && !layout_.super_bytes) return load_strip(row_ + 2 * (which * kTile + output_), EXQ_CPU_F16);
    Strip small;
    if constexpr (Bits == 2) {  // A scale and its offset share a byte.
      const Words bytes = load_shorts(row_ + output_) >> 4 * which;
      small = {to_floats(bytes & 15), to_floats(bytes >> 8 & 15)};
    } else {
      const Words bytes = load_shorts(row_ + which * kTile + output_);
      small = {to_floats(Words(Ints(bytes << 24) >> 24)), to_floats(Words(Ints(bytes << 16) >> 24))};
    }
    const Strip supers = load_strip(supers_ + which * 2 * kTile, EXQ_CPU_F16);
    return {small.even * supers.even, small.odd * supers.odd};
  }

  const ExqCpuLayout& layout_;
  const char *codes_, *row_, *supers_;
  unsigned first_eight_, output_;
  Fields fields_;
  Floats table_[16 / kLanes];
};

}  // namespace exq
