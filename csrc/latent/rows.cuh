// The work on one row, by one block: it stores the row's entry, and rotates its queries. A lane rotates one pair.
#pragma once

#include "latent/entries.cuh"

namespace exq::latent {

template <class T>
__device__ __forceinline__ void store_and_rotate(const ExqFold& args, int row) {
  const ExqLatentHeads& heads = args.heads;
  const int pairs = heads.rotary / 2, pair = min(lane_index(), pairs - 1), width = heads.latent + heads.rotary;
  const float frequency = read_early(args.frequencies + pair);
  const ExqToken token = args.tokens[row];
  if (token.slot < 0) return;
  const int column = 8 * threadIdx.x;
  const bool has_column = column < heads.latent, has_pair = lane_index() < pairs;
  const Vector<T, 8> gains = has_column ? vector_at<8>(static_cast<const T*>(args.norm) + column) : Vector<T, 8>{};
  const Entry<T> entry(args.pages, token.table, token.slot, width);
  float sin, cos;
  sincosf(token.position * frequency, &sin, &cos);
  sin *= args.rope_scale, cos *= args.rope_scale;
  auto place = [&](bool adjacent, int which) { return adjacent ? 2 * pair + which : pair + which * pairs; };
  wait_for_previous_kernel();

  const T* const compressed = static_cast<const T*>(args.compressed) + row * args.compressed_stride;
  T* const queries = static_cast<T*>(args.queries) + row * args.queries_stride + heads.plain;
  const Vector<T, 8> latent = has_column ? vector_at<8>(compressed + column) : Vector<T, 8>{};
  // The key follows the last head.
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = warp_index(); first <= heads.count; first += kAtOnce * kWarps) {
    T given[kAtOnce][2];
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const int head = first + i / 2 * kWarps;
      const T* from = head < heads.count ? queries + head * (heads.plain + heads.rotary) : compressed + heads.latent;
      given[i / 2][i % 2] = from[place(args.reads_adjacent, i % 2)];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const int head = first + i / 2 * kWarps, at = place(args.writes_adjacent, i % 2);
      if (head > heads.count || !has_pair) continue;
      const float low = to_float(given[i / 2][0]), high = to_float(given[i / 2][1]);
      const T value = from_float<T>(i % 2 ? high * cos + low * sin : low * cos - high * sin);
      if (head == heads.count) *entry.at(heads.latent + at) = value;
      else if (!args.folded) queries[head * (heads.plain + heads.rotary) + at] = value;
      else
        static_cast<T*>(args.folded)[(int64_t(row) * heads.count + head) * width + heads.latent + interleaved(at)] =
            value;
    }
  }

  float squares = 0;
#pragma unroll
  for (T value : latent.at) squares += to_float(value) * to_float(value);
  const float scale = rsqrtf(block_reduce(squares, Add()) / heads.latent + args.norm_eps);
  if (has_column) vector_at<8>(entry.at(column)) = normalise(latent, scale, gains, 0);
}

}  // namespace exq::latent
