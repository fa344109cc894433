// Finds, stores and loads a token's key and value in the pages of the KV cache. ExqPages describes their layout, and
// hf_exq/ops/attention/kv_entry.py the quantized entries.
#pragma once

#include "attention/exq_attention.h"
#include "cpu/attention/lanes.h"

namespace exq::attention {

constexpr int kUnquantized = 16;  // With these bits, pages hold the activations' dtype, even if that is fp32.

// Returns the layer's part of the page that holds a slot. `table` is the sequence's.
inline char* page_of(const ExqPages& pages, int table, int slot) {
  return reinterpret_cast<char*>(pages.table[(table + (slot >> pages.page_shift)) * pages.table_stride]) + pages.offset;
}

inline int slot_in_page(const ExqPages& pages, int slot) { return slot & ((1 << pages.page_shift) - 1); }

template <int Distance = 1>
EXQ_INLINE Floats hadamard(Floats values) {
  if constexpr (Distance == kLanes) return values;
  else {
    const Floats signs = select((kLaneNumbers & Distance) != 0, splat(-1), splat(1));
    return hadamard<2 * Distance>(fma(values, signs, exchanged<Distance>(values, EachLane())));
  }
}

// Spreads outliers over the head, by an orthogonal map that is its own inverse: a Hadamard transform within runs of a
// power of two, and a reflection across the runs.
__attribute__((noinline)) inline void spread(float* head, int size) {
  const int run = size & -size;
  for (int i = 0; i < size; i += kLanes) store(head + i, hadamard(load<Floats>(head + i)));
  for (int distance = kLanes; distance < run; distance *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Floats low = load<Floats>(head + i), high = load<Floats>(head + i + distance);
      store(head + i, low + high), store(head + i + distance, low - high);
    }
  }
  const float scale = 1 / sqrtf(run), reflected = 2.0f * run / size;
  for (int first = 0; first < run; first += kLanes) {
    Floats total = {};
    for (int i = first; i < size; i += run) total += load<Floats>(head + i);
    for (int i = first; i < size; i += run) store(head + i, (reflected * total - load<Floats>(head + i)) * scale);
  }
}

// The format of an entry, which is one head of one token.
struct Entry {
  int bits, size, dtype;

  bool is_quantized() const { return bits != kUnquantized; }
  int bytes() const { return is_quantized() ? size * bits / 8 + 4 : size * size_of(dtype); }

  // A head that is quantized is left spread.
  __attribute__((noinline)) void write(char* entry, float* head) const {
    if (!is_quantized()) return convert(entry, dtype, head, EXQ_F32, size);
    spread(head, size);
    Floats highs = load<Floats>(head), negated_lows = -highs;
    for (int i = kLanes; i < size; i += kLanes)
      highs = max(highs, load<Floats>(head + i)), negated_lows = max(negated_lows, -load<Floats>(head + i));
    const float levels = 1 << bits, high = largest(highs), low = -largest(negated_lows);
    const float centre = rounded((low + high) / 2, EXQ_BF16);
    const float radius = rounded(most(high - centre, centre - low) * (levels / (levels - 1)), EXQ_BF16);
    for (int i = 0; i < size; i += kLanes) {
      const Floats level = ((load<Floats>(head + i) - centre) / radius + 1) * (levels / 2);
      const Floats clamped = select(level > 0, select(level < levels, level, splat(levels - 1)), Floats{});
      const Ints codes = __builtin_convertvector(clamped, Ints);
      for (int lane = 0; lane < kLanes; lane += 2) {
        if (bits == 8) entry[i + lane] = codes[lane], entry[i + lane + 1] = codes[lane + 1];
        else entry[(i + lane) / 2] = codes[lane] | codes[lane + 1] << 4;
      }
    }
    write_one(entry + bytes() - 4, EXQ_BF16, 0, centre), write_one(entry + bytes() - 4, EXQ_BF16, 1, radius);
  }

  // The entry must be quantized. The head is still spread.
  EXQ_INLINE void dequantize(float* head, const char* entry) const {
    const int count = size;
    const uint32_t range = load<uint32_t>(entry + count * bits / 8), halves[] = {range << 16, range & 0xffff0000};
    const float centre = load<float>(halves), radius = load<float>(halves + 1);
    const float step = radius * (bits == 8 ? 2 / 256.f : 2 / 16.f);
    const Floats lowest = splat(centre - radius + step / 2);
    if (bits == 8) {
      for (int i = 0; i < count; i += kLanes) store(head + i, fma(to_floats(load_bytes(entry + i)), step, lowest));
      return;
    }
    for (int i = 0; i < count; i += kLanes, entry += kLanes / 2) {
      Words words = Words{} + (kLanes == 4 ? load<uint16_t>(entry) : load<uint32_t>(entry));
      if (kLanes == 16)
        words = Words(select(kLaneNumbers < 8, Floats(words), Floats(Words{} + load<uint32_t>(entry + 4))));
      store(head + i, fma(to_floats(words >> Words(kLaneNumbers % 8 * 4) & 15), step, lowest));
    }
  }
};

// One kv head of one sequence, in one layer.
struct PagedHead {
  const ExqPages& pages;
  int table, head, entry_bytes;

  char* key(int slot) const {
    return page_of(pages, table, slot) + ((2 * head << pages.page_shift) + slot_in_page(pages, slot)) * entry_bytes;
  }

  // Returns the bytes from a key to its value.
  int to_values() const { return entry_bytes << pages.page_shift; }

  // Returns how many keys are adjacent from this slot on.
  int adjacent(int slot) const { return (1 << pages.page_shift) - slot_in_page(pages, slot); }
};

}  // namespace exq::attention
