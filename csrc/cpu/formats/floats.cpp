// Weights whose codes are floats, or index a table of floats.
#include "cpu/formats/spans.h"
#include "floats/exq_floats.h"

namespace exq {
namespace {

constexpr float kE2m1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr float kE4m3Units = 256;

// Decodes bytes 0 and 1 of each lane, divided by kE4m3Units. It goes through fp16, because subnormal floats would be
// slow, or flushed to zero.
EXQ_INLINE Strip from_e4m3(Words bytes) {
  const Words odd = (bytes & 0x8000) | (bytes >> 1 & 0x3f80), even = (bytes << 8 & 0x8000) | (bytes << 7 & 0x3f80);
  return {from_fp16(even), from_fp16(odd)};
}

template <int Bits, bool IsE2m1>
class FloatSpan {
 public:
  static constexpr bool kMayHaveOffsets = false, kHasPairs = IsE2m1, kHasZeros = false;
  static constexpr int kQuadBits = 0, kUnrolledSpans = 1;
  static constexpr float kPairUnit = 0.5;

  EXQ_INLINE FloatSpan(const Record& record, int strip, int64_t index)
      : codes_(record.bytes + strip * kStripBytes),
        row_(record.bytes + record.weights.code_bytes + index * record.weights.scale_row_bytes),
        trailer_(record.bytes + record.weights.tile_bytes - kTrailerBytes),
        eights_(unsigned(record.weights.span) / 8),
        first_eight_(index * eights_),
        output_(strip * kStrip),
        scale_dtype_(record.weights.scale_dtype) {
    const char* own_codes = codes_ + first_eight_ * (kTile * Bits);
    ahead_ = record.codes_ahead(own_codes);
    if (!strip) prefetch_lines<IsE2m1 ? 1 : 2>(row_ + record.rows_ahead), prefetch_page_after(own_codes);
  }

  EXQ_INLINE Strip scales() const {
    if (IsE2m1 && scale_dtype_ == EXQ_E8M0) {  // Byte 0 counts as 0, not as the subnormal 2^-127.
      const Words bytes = load_shorts(row_ + output_);
      return {Floats((bytes & 0xff) << 23), Floats(bytes >> 8 << 23)};
    }
    const Strip own = IsE2m1 ? from_e4m3(load_shorts(row_ + output_)) : load_strip(row_ + 4 * output_, EXQ_F32);
    if (Bits == 4 && !IsE2m1) return own;
    const Strip rows = load_strip(trailer_ + 4 * output_, EXQ_F32);
    return {own.even * kE4m3Units * rows.even, own.odd * kE4m3Units * rows.odd};
  }

  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
    Floats table[16 / kLanes];
    memcpy(table, IsE2m1 ? static_cast<const void*>(kE2m1) : trailer_, sizeof table);
    for_each_eight<Bits, 1>(codes_, ahead_, first_eight_, eights_, [&](int first, const Words* words) EXQ_INLINED {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if constexpr (Bits == 4) {
          const Words codes = words[i / 4] >> (i % 2 * 16 + i / 2 % 2 * 8);
          use(first, i, Strip{look_up(table, codes), look_up(table, codes >> 4)});
        } else {
          use(first, i, from_e4m3(words[i / 2] >> i % 2 * 16));
        }
      }
    });
  }

  template <class Use>
  EXQ_INLINE void for_each_pair(Use use) const {
    const ShortTable table = in_steps<2>(kE2m1);
    for_each_eight<4, 2>(codes_, ahead_, first_eight_, eights_,
                         [&](int first, const Words* words) EXQ_INLINED { look_up_pairs(table, words, first, use); });
  }

 private:
  const char *codes_, *row_, *trailer_;
  int64_t ahead_;
  int eights_, first_eight_, output_, scale_dtype_;
};

constexpr Format kTable = format_of<FloatSpan<4, false>>(), kFp4 = format_of<FloatSpan<4, true>>();
constexpr Format kFp8 = format_of<FloatSpan<8, false>>();

}  // namespace
}  // namespace exq

using namespace exq;

EXQ_API const Format* exq_format_floats(const ExqWeights* weights) {
  return weights->bits == 8 ? &kFp8 : weights->scale_dtype == EXQ_F32 ? &kTable : &kFp4;
}
