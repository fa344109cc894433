// Reads a span of float codes, as record.h reads one of integers. Every 4-bit encoding is treated as a table.
#pragma once

#include "record.h"

namespace exq {

constexpr int kTrailerBytes = 128;
constexpr float kE2m1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr float kE4m3Units = 256;

// Decodes bytes 0 and 1 of each lane, divided by kE4m3Units. It goes through fp16, because subnormal floats would be
// slow, or flushed to zero.
EXQ_INLINE Strip from_e4m3(Words bytes) {
  const Words odd = (bytes & 0x8000) | (bytes >> 1 & 0x3f80), even = (bytes << 8 & 0x8000) | (bytes << 7 & 0x3f80);
  return {from_fp16(even), from_fp16(odd)};
}

template <int Bits>
class FloatSpan {
  static constexpr int kChunkBytes = kTile * kChunk * Bits / 8;

 public:
  static constexpr bool kMayHaveOffsets = false;

  EXQ_INLINE FloatSpan(const ExqCpuLayout& layout, const char* tile, int strip, int64_t index)
      : codes_(tile + strip * (kStrip / 4 * kQuadBytes)),
        row_(tile + layout.code_bytes + index * layout.scale_row_bytes),
        trailer_(tile + layout.tile_bytes - kTrailerBytes),
        first_eight_(index * layout.span / 8),
        eights_(layout.span / 8),
        output_(strip * kStrip),
        encoding_(layout.encoding) {
    __builtin_prefetch(row_ + layout.tile_bytes + 64 * strip);  // the next tile's scale row
    if (Bits == 4)
      memcpy(table_, encoding_ == EXQ_CPU_TABLE ? static_cast<const void*>(trailer_) : kE2m1, sizeof table_);
  }

  EXQ_INLINE Strip scales() const {
    if (encoding_ == EXQ_CPU_MXFP4) {  // byte 0 counts as 0, not as the subnormal 2^-127
      const Words bytes = load_shorts(row_ + output_);
      return {Floats((bytes & 0xff) << 23), Floats(bytes >> 8 << 23)};
    }
    const Strip own = encoding_ == EXQ_CPU_NVFP4 ? from_e4m3(load_shorts(row_ + output_))
                                                 : load_strip(row_ + 4 * output_, EXQ_CPU_F32);
    if (encoding_ == EXQ_CPU_TABLE) return own;
    const Strip rows = load_strip(trailer_ + 4 * output_, EXQ_CPU_F32);
    return {own.even * kE4m3Units * rows.even, own.odd * kE4m3Units * rows.odd};
  }

  // Works as Span::for_each_column does, but passes the codes' values.
  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
#pragma GCC unroll 1
    for (int eight = 0; eight < eights_; ++eight) {
      const unsigned place = first_eight_ + eight;
      const char* chunk = codes_ + size_t(place / 4) * kChunkBytes;
      prefetch<Bits>(chunk + kPrefetchBytes, place % 4);
      Words words[Bits / 2];
      read_words<Bits>(chunk + 16 * (place % 4), words);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if constexpr (Bits == 4) {
          const Words codes = words[i / 4] >> (i % 2 * 16 + i / 2 % 2 * 8);
          use(8 * eight, i, Strip{look_up(table_, codes), look_up(table_, codes >> 4)});
        } else {
          use(8 * eight, i, from_e4m3(words[i / 2] >> i % 2 * 16));
        }
      }
    }
  }

 private:
  const char *codes_, *row_, *trailer_;
  int first_eight_, eights_, output_, encoding_;
  Floats table_[16 / kLanes];
};

}  // namespace exq
