// Unquantized weights, such as the head's: [outputs, inputs] in the activations' dtype. Each lane sums its own columns.
#include "cpu/formats/format.h"

namespace exq {
namespace {

constexpr int kOutputs = kRegisters / 8, kRows = 6;  // Their sums fill three quarters of the registers.

template <int Dtype, int Rows = kRows>
void multiply_rows(const Block& block, const char* weights, int outputs, int row, TileSums* sums) {
  const int inputs = block.inputs, stage_step = (block.rows - 1) * kStage;
  const int64_t stride = int64_t(inputs) * size_of(Dtype), ahead = kOutputs * stride + kPrefetchBytes / 4;
  for (; row + Rows <= block.rows; row += Rows) {
    for (int first = 0; first < outputs; first += kOutputs) {
      const char* own[kOutputs];
#pragma GCC unroll 4
      for (int i = 0; i < kOutputs; ++i) own[i] = weights + least(first + i, outputs - 1) * stride;
      Floats products[Rows][kOutputs] = {};
      const float* x = values_at<float>(block, 0, row);
      const char* upcoming = own[0] + ahead;
      const auto add = [&](auto read_weights) EXQ_INLINED {
        Floats values[kOutputs];
#pragma GCC unroll 4
        for (int i = 0; i < kOutputs; ++i) values[i] = read_weights(own[i]);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
          for (int i = 0; i < kOutputs; ++i)
            products[r][i] = fma(values[i], load<Floats>(x + r * kStage), products[r][i]);
      };
      int column = 0;
      while (column + kLanes <= inputs) {
        constexpr int kBytes = kOutputs * kLanes * size_of(Dtype);
#pragma GCC unroll 4
        for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(upcoming + line);
        if (column % kStage == 0) prefetch_page_after(upcoming);
        add([&](const char* from) EXQ_INLINED { return load_floats(at(from, Dtype, column), Dtype); });
        column += kLanes, upcoming += kBytes, x += column % kStage ? kLanes : kLanes + stage_step;
      }
      if (column < inputs)
        add([&](const char* from) { return read_few(at(from, Dtype, column), Dtype, inputs - column); });
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
        for (int i = 0; i < kOutputs; ++i) sums[row + r].at[first + i] = sum(products[r][i]);
    }
  }
  if constexpr (Rows > 1)
    if (row < block.rows) multiply_rows<Dtype, Rows == kRows ? Rows - 2 : Rows / 2>(block, weights, outputs, row, sums);
}

}  // namespace

void multiply_dense(const Block& block, const char* weights, int outputs, TileSums* sums) {
  if (outputs < kTile) memset(sums, 0, block.rows * sizeof *sums);
  const auto multiply = block.dtype == EXQ_F16    ? multiply_rows<EXQ_F16>
                        : block.dtype == EXQ_BF16 ? multiply_rows<EXQ_BF16>
                                                  : multiply_rows<EXQ_F32>;
  multiply(block, weights, least(outputs, kTile), 0, sums);
}

}  // namespace exq
