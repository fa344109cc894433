// Integer weights of 4 and 8 bits, with a zero point for each span.
#include "cpu/formats/spans.h"

namespace exq {
namespace {

template <int Bits>
class IntegerSpan {
  static constexpr int kFields = FieldSteps<Bits>::kFields;  // They belong to the even and the odd output in turn.

 public:
  static constexpr bool kMayHaveOffsets = false, kHasPairs = true, kHasZeros = true;
  static constexpr int kQuadBits = Bits == 4 ? 4 : 0, kUnrolledSpans = 1;
  static constexpr float kPairUnit = 1;

  EXQ_INLINE IntegerSpan(const Record& record, int strip, int64_t index)
      : codes_(record.bytes + index * record.weights.span * (kTile * Bits / 8) + strip * kStripBytes),
        ahead_(record.codes_ahead(codes_)),
        chunks_(unsigned(record.weights.span) / kChunk),
        scale_dtype_(record.weights.scale_dtype) {
    const ExqWeights& weights = record.weights;
    const char* row = record.bytes + weights.code_bytes + index * weights.scale_row_bytes;
    scales_ = row + strip * kStrip * size_of(scale_dtype_);
    zeros_ = weights.has_zeros ? load_shorts(row + weights.scale_row_bytes - kTile + strip * kStrip)
                               : Words{} + (0x0101 << (Bits - 1));
    if (!strip) prefetch_lines<2>(row + record.rows_ahead), prefetch_page_after(codes_);
  }

  EXQ_INLINE Strip scales() const { return load_strip(scales_, scale_dtype_); }
  EXQ_INLINE Zeros<Ints> zeros() const { return {Ints(zeros_ & 0xff), Ints(zeros_ >> 8)}; }

  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
    const FieldSteps<Bits> steps(zeros_);
    for_each_eight<Bits, 1>(codes_, ahead_, 0, 4 * chunks_, [&](int first, const Words* words) EXQ_INLINED {
#pragma GCC unroll 8
      for (int i = 0; i < Bits; ++i) {
        const Words half_word = i % 2 ? words[i / 2] >> 16 : words[i / 2];
#pragma GCC unroll 2
        for (int field = 0; field < kFields; field += 2)
          use(first, i / 2 * kFields + field + i % 2, Strip{steps(half_word, field), steps(half_word, field + 1)});
      }
    });
  }

  template <class Use>
  EXQ_INLINE void for_each_pair(Use use) const {
    for_each_eight<Bits, 4>(codes_, ahead_, 0, 4 * chunks_, [&](size_t first, const Words* words) EXQ_INLINED {
#pragma GCC unroll 4
      for (int i = 0; i < Bits / 2; ++i) {
        const Shorts codes = Shorts(words[i]);
        if constexpr (Bits == 8) {
          use(first, 2 * i, PairStrip{Words(codes & 0xff), Words(codes >> 8)});
        } else {
          use(first, 4 * i, PairStrip{Words(codes & 15), Words(codes >> 4 & 15)});
          use(first, 4 * i + 2, PairStrip{Words(codes >> 8 & 15), Words(codes >> 12)});
        }
      }
    });
  }

  template <bool, class Use>
  EXQ_INLINE void for_each_quad(Use use) const {
    for_each_eight<4, 4>(codes_, ahead_, 0, 4 * chunks_, [&](size_t first, const Words* words) EXQ_INLINED {
      use(first, 0, words[0], Words{}), use(first, 4, words[1], Words{});
    });
  }

 private:
  const char *codes_, *scales_;
  int64_t ahead_;
  int chunks_, scale_dtype_;
  Words zeros_;
};

constexpr Format kFourBits = format_of<IntegerSpan<4>>(), kEightBits = format_of<IntegerSpan<8>>(), kDense = {};

}  // namespace
}  // namespace exq

using namespace exq;

EXQ_API const Format* exq_format(const ExqWeights* weights) {
  return weights->bits == 4 ? &kFourBits : weights->bits == 8 ? &kEightBits : &kDense;
}
