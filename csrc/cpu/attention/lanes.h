// Operations across a vector's lanes.
#pragma once

#include <utility>

#include "cpu/vector/values.h"

namespace exq::attention {

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... Lane>
constexpr Ints numbered(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

constexpr Ints kLaneNumbers = numbered(EachLane());

// Returns whether a comparison holds in any lane.
EXQ_INLINE bool any(Ints holds) { return sum(to_floats(holds)) != 0; }

// Lane i gets the value of lane i ^ Distance.
template <int Distance, int... Lane>
EXQ_INLINE Floats exchanged(Floats values, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(values, values, (Lane ^ Distance)...);
}

// In each piece: the sums of a's two pairs of adjacent lanes, and then those of b's.
EXQ_INLINE Floats pair_sums(Floats a, Floats b) {
  return Floats(alternate<0>(Words(a), Words(b))) + Floats(alternate<1>(Words(a), Words(b)));
}

// Adds up the pieces, into the first.
EXQ_INLINE Floats piece_sums(Floats values) {
  if constexpr (kLanes >= 16) values += exchanged<8 % kLanes>(values, EachLane());
  if constexpr (kLanes >= 8) values += exchanged<4 % kLanes>(values, EachLane());
  return values;
}

// Transposes a matrix whose rows are a multiple of kLanes in number, and whose columns a multiple of 4.
inline void transpose(float* to, const float* from, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += 4) {
      const auto four = [&](int i) EXQ_INLINED {
        return load_pieces(at(from, EXQ_F32, (row + i) * columns + column), 16 * columns);
      };
      const Words a = four(0), b = four(1), c = four(2), d = four(3);
      const Words even[] = {alternate<0>(a, b), alternate<0>(c, d)}, odd[] = {alternate<1>(a, b), alternate<1>(c, d)};
      float* const out = to + column * rows + row;
      store(out, alternate<0>(even[0], even[1])), store(out + rows, alternate<0>(odd[0], odd[1]));
      store(out + 2 * rows, alternate<1>(even[0], even[1])), store(out + 3 * rows, alternate<1>(odd[0], odd[1]));
    }
  }
}

}  // namespace exq::attention
