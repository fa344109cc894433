// The adapters' share of an input's gradient under dropout: x = the sum of each slice's scale * low @ factor, under
// that slice's mask. All slices have the same columns. A warp writes 16 rows of 64 of them.
#include "training/slices.cuh"

namespace exq::slices {
namespace {

template <class T>
__global__ void __launch_bounds__(32 * kWarps) expand_dropped(const __grid_constant__ ExqThinProducts args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int quad = lane_index() / 4, four = 4 * (lane_index() % 4), columns = args.slices[0].columns;
  const int row = (blockIdx.x * kWarps + warp_index()) * 16 + quad, first = blockIdx.y * kColumns;
  const T* const low = static_cast<const T*>(args.sides[0].low) + int64_t(row) * args.ranks;
  float totals[4][8] = {};
#pragma unroll 1
  for (int index = 0; index < args.count; ++index) {
    const ExqRankSlice& slice = args.slices[index];
    const T* const factor = static_cast<const T*>(args.factors) + slice.factor_offset + first + 8 * quad;
    float sums[8][4] = {};
#pragma unroll 1
    for (int before = 0; before < slice.ranks; before += 16) {
      uint32_t a[4];
      Eight rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int rank = before + four + i / 2 * 2;
        a[i] = read_pair(low + i % 2 * 8 * args.ranks + slice.first_rank + rank,
                         rank < slice.ranks && row + i % 2 * 8 < args.rows);
        rows[i] = read_eight(factor + (before + four + i) * slice.rank_stride,
                             rank < slice.ranks && first + 8 * quad < columns);
      }
      add_times_rows<T>(sums, a, rows);
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const Vector<uint64_t, 2> bits = dropout_bits(args, slice, row + r / 2 * 8, first + 4 * four + r % 2 * 8);
#pragma unroll
      for (int j = 0; j < 8; ++j) totals[r][j] += is_kept(slice, bits, j) ? slice.scale * sums[j][r] : 0;
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int own = row + r / 2 * 8, column = first + 4 * four + r % 2 * 8;
    Eight pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs.at[j] = T::narrow(totals[r][2 * j], totals[r][2 * j + 1]);
    if (own < args.rows && column < columns)
      vector_at<4>(
          reinterpret_cast<uint32_t*>(static_cast<T*>(args.sides[0].x) + own * args.sides[0].stride + column)) = pairs;
  }
}

}  // namespace
}  // namespace exq::slices

int exq_expand_dropped(const ExqQueue* queue, const ExqThinProducts* args) {
  using namespace exq;
  using namespace exq::slices;
  const Grid grid{dim3(ceil_div(args->rows, 16 * kWarps), ceil_div(args->slices[0].columns, kColumns)), 32 * kWarps};
  return with_dtype(args->dtype,
                    [&](auto dtype) { return launch<expand_dropped<decltype(dtype)>>(*queue, grid, *args); });
}
