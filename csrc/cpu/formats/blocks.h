// Reads a span of one of GGUF's types.
//
// A stage's codes are cut into planes of 4, 2 and 1 bits, the widest first and lowest. A plane has one run of 512 bytes
// for each of its bits, laid out as a chunk of 4-bit codes is. In a narrower plane, consecutive chunks share nibbles.
#pragma once

#include "cpu/formats/spans.h"

namespace exq {

// With `TableSteps`, codes index a table whose levels are multiples of 1 / TableSteps.
template <int Bits, int Width, int TableSteps = 0>
class BlockSpan {
  static constexpr int kSpans = kStage / Width;
  static constexpr int kLowBits = Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;

 public:
  static constexpr bool kMayHaveOffsets = !TableSteps && Bits != 3 && Bits != 6, kHasPairs = true;
  static constexpr bool kHasZeros = Bits % 3 == 0 || Bits == 5;
  static constexpr int kQuadBits = TableSteps ? 0 : Bits > 4 ? 8 : 4, kUnrolledSpans = kSpans;
  static constexpr float kPairUnit = 1.f / most(TableSteps, 1);

  EXQ_INLINE BlockSpan(const Record& record, int strip, size_t index)
      : codes_(record.bytes + index / kSpans * (Bits * kRunBytes) + strip * kStripBytes),
        table_(record.bytes + record.weights.tile_bytes - kTrailerBytes),
        first_eight_(index % kSpans * (Width / 8)),
        output_(strip * kStrip),
        zero_(record.format.zero) {
    const ExqWeights& weights = record.weights;
    const int rows_bytes = kSpans * weights.scale_row_bytes, factor_bytes = weights.stage_bytes - Bits * kRunBytes;
    const char* rows = record.bytes + weights.code_bytes + index / kSpans * factor_bytes;
    row_ = rows + index % kSpans * weights.scale_row_bytes;
    supers_ = rows + rows_bytes + 2 * output_, has_supers_ = Width == 16 || factor_bytes > rows_bytes;
    ahead_ = record.codes_ahead(codes_);
    if (strip) return;
    prefetch_lines<Width / 16>(row_ + record.rows_ahead);
    if (index % kSpans == 0) prefetch_lines<2>(supers_ + record.rows_ahead), prefetch_page_after(codes_);
  }

  EXQ_INLINE Strip scales() const { return factors(0); }

  // What is added to each weight of the span, before `offset_sign` applies.
  EXQ_INLINE Strip offsets() const { return factors(1); }

  EXQ_INLINE Zeros<int> zeros() const { return {int(zero_), int(zero_)}; }

  template <class Use>
  EXQ_INLINE void for_each_column(Use use) const {
    const FieldSteps<(Bits > 4 ? 8 : 4), Bits> steps(Words{} + 0x0101 * zero_);
    Floats table[16 / kLanes];
    if (TableSteps) memcpy(table, table_, sizeof table);
    for_each_eight<1>([&](int first, const Words* even, const Words* odd) EXQ_INLINED {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {  // A word's bytes are columns 0, 2, 1 and 3.
        const Words evens = even[i / 4] >> i % 2 * 16, odds = odd[i / 4] >> i % 2 * 16;
        const int byte = i / 2 % 2;
        if constexpr (TableSteps > 0)
          use(first, i, Strip{look_up(table, evens >> 8 * byte), look_up(table, evens >> (8 * byte + 4))});
        else if constexpr (Bits > 4) use(first, i, Strip{steps(evens, byte), steps(odds, byte)});
        else use(first, i, Strip{steps(evens, 2 * byte), steps(evens, 2 * byte + 1)});
      }
    });
  }

  template <class Use>
  EXQ_INLINE void for_each_pair(Use use) const {
    if constexpr (TableSteps > 0) {
      const ShortTable table = in_steps<TableSteps>(table_);
      for_each_eight<2>([&](int first, const Words* codes, const Words*)
                            EXQ_INLINED { look_up_pairs(table, codes, first, use); });
    } else {
      for_each_eight<Width / 8>([&](int first, const Words* even, const Words* odd) EXQ_INLINED {
#pragma GCC unroll 2
        for (int word = 0; word < 2; ++word) {
          const Shorts evens = Shorts(even[word]), odds = Shorts(odd[word]);
          if constexpr (Bits > 4) {
            use(first, 4 * word, PairStrip{Words(evens & 0xff), Words(odds & 0xff)});
            use(first, 4 * word + 2, PairStrip{Words(evens >> 8), Words(odds >> 8)});
          } else {
            use(first, 4 * word, PairStrip{Words(evens & 15), Words(evens >> 4 & 15)});
            use(first, 4 * word + 2, PairStrip{Words(evens >> 8 & 15), Words(evens >> 12)});
          }
        }
      });
    }
  }

  template <bool IsUnrolled, class Use>
  EXQ_INLINE void for_each_quad(Use use) const {
    for_each_eight<Width / 8, IsUnrolled || Width == 32>(
        [&](int first, const Words* even, const Words* odd)
            EXQ_INLINED { use(first, 0, even[0], odd[0]), use(first, 4, even[1], odd[1]); });
  }

 private:
  // Calls `use(column, even, odd)` with the planes joined. Up to 4 bits, `even` has both outputs' codes in nibbles.
  // Wider codes take a byte each.
  template <int Together, bool IsWhole = Together == 4, class Use>
  EXQ_INLINE void for_each_eight(Use use) const {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    constexpr int kLowSharing = 4 / kLowBits, kHighSharing = 4 / most(kHighBits, 1);  // chunks that share a nibble
    const unsigned chunk = first_eight_ / 4;
    const Run<IsWhole> low_run(codes_ + chunk / kLowSharing * kRunBytes, ahead_);
    const Run<IsWhole && kHighBits> high_run(codes_ + (kLowBits + chunk / kHighSharing) * kRunBytes, ahead_);
#pragma GCC unroll 1
    for (int first = 0; first < Width / 8; first += Together) {
#pragma GCC unroll 4
      for (int i = 0; i < Together; ++i) {
        const unsigned eight = first + i, quarter = Together == 4 ? i : first_eight_ % 4 + eight;
        Words low[2], high[2] = {}, even[2], odd[2];
        low_run.read_words(quarter, low);
        if constexpr (kHighBits > 0) high_run.read_words(quarter, high);
#pragma GCC unroll 2
        for (int word = 0; word < 2; ++word) {
          const Words lows = plane<kLowBits>(low[word], chunk), highs = plane<most(kHighBits, 1)>(high[word], chunk);
          even[word] = Bits > 4 ? (lows & kLow) | (highs << 4 & ~kLow) : lows | highs << kLowBits;
          odd[word] = (lows >> 4 & kLow) | (highs & ~kLow);
        }
        use(8 * eight, even, odd);
      }
    }
  }

  // Moves a chunk's bits of a plane into the low bits of each nibble.
  template <int PlaneBits>
  static EXQ_INLINE Words plane(Words word, unsigned chunk) {
    return PlaneBits == 4 ? word : word >> chunk % (4 / PlaneBits) * PlaneBits & 0x11111111u * ((1 << PlaneBits) - 1);
  }

  // Returns the scales (0) or the offsets (1).
  EXQ_INLINE Strip factors(int which) const {
    if (!has_supers_) return load_strip(row_ + 2 * (which * kTile + output_), EXQ_F16);
    Strip small;
    if constexpr (Bits == 2) {  // A scale and its offset share a byte.
      const Words bytes = load_shorts(row_ + output_) >> 4 * which;
      small = {to_floats(bytes & 15), to_floats(bytes >> 8 & 15)};
    } else {
      const Words bytes = load_shorts(row_ + which * kTile + output_);
      small = {to_floats(Ints(bytes << 24) >> 24), to_floats(Ints(bytes << 16) >> 24)};
    }
    const Strip supers = load_strip(supers_ + which * 2 * kTile, EXQ_F16);
    return {small.even * supers.even, small.odd * supers.odd};
  }

  const char *codes_, *table_, *row_, *supers_;
  int64_t ahead_;
  unsigned first_eight_, output_, zero_;
  bool has_supers_;
};

template <class Span, int Zero = 0, int OffsetSign = 0>
constexpr Format kBlocks = format_of<Span>(Zero, OffsetSign);

}  // namespace exq
