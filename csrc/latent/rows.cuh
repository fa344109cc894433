// The work on one row, by `RowWarps` warps: they store the row's entry, and rotate its queries. A lane rotates one
// pair.
#pragma once

#include "latent/entries.cuh"

namespace exq::latent {

template <class T, int RowWarps>
__device__ __forceinline__ void store_and_rotate(const ExqFold& args, int row) {
  constexpr int kVectors = EXQ_MAX_LATENT / (8 * 32);
  const ExqLatentHeads& heads = args.heads;
  const int pairs = heads.rotary / 2, pair = min(lane_index(), pairs - 1), width = heads.latent + heads.rotary;
  const float frequency = read_early(args.frequencies + pair);
  const ExqToken token = args.tokens[row];
  if (token.slot < 0) return;
  const int warp = uniform_warp_index() % RowWarps;
  const bool has_pair = lane_index() < pairs, has_latent = warp == RowWarps - 1;
  auto column = [&](int i) { return 8 * (32 * i + lane_index()); };
  auto read = [&](Vector<T, 8>(&to)[kVectors], const void* from) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      to[i] = has_latent && column(i) < heads.latent ? vector_at<8>(static_cast<const T*>(from) + column(i))
                                                     : Vector<T, 8>{};
  };
  Vector<T, 8> gains[kVectors], latent[kVectors];
  read(gains, args.norm);
  const Entry<T> entry(args.pages, PagedHead(args.pages, token.table, 0, width).key(token.slot), width);
  float sin, cos;
  sincosf(token.position * frequency, &sin, &cos);
  sin *= args.rope_scale, cos *= args.rope_scale;
  auto place = [&](bool adjacent, int which) { return adjacent ? 2 * pair + which : pair + which * pairs; };
  const int from_places[2] = {place(args.reads_adjacent, 0), place(args.reads_adjacent, 1)};
  const int places[2] = {place(args.writes_adjacent, 0), place(args.writes_adjacent, 1)};
  auto rotated = [&](const T(&given)[2], int which) {
    const float low = to_float(given[0]), high = to_float(given[1]);
    return from_float<T>(which ? high * cos + low * sin : low * cos - high * sin);
  };
  const T* const compressed = static_cast<const T*>(args.compressed) + row * args.compressed_stride;
  T* const queries = static_cast<T*>(args.queries) + row * args.queries_stride + heads.plain;
  T* const to =
      args.folded ? static_cast<T*>(args.folded) + int64_t(row) * heads.count * width + heads.latent : queries;
  const int query_size = heads.plain + heads.rotary, to_stride = args.folded ? width : query_size;
  const int to_places[2] = {args.folded ? interleaved(places[0]) : places[0],
                            args.folded ? interleaved(places[1]) : places[1]};
  wait_for_previous_kernel();

  read(latent, compressed);
  const T key[2] = {compressed[heads.latent + from_places[0]], compressed[heads.latent + from_places[1]]};
  constexpr int kAtOnce = RowWarps > 4 ? 3 : 5;
#pragma unroll 1
  for (int first = warp; first < heads.count; first += kAtOnce * RowWarps) {
    T given[kAtOnce][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      if (const int head = first + i / 2 * RowWarps; head < heads.count)
        given[i / 2][i % 2] = queries[head * query_size + from_places[i % 2]];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      if (const int head = first + i / 2 * RowWarps; head < heads.count && has_pair)
        to[head * to_stride + to_places[i % 2]] = rotated(given[i / 2], i % 2);
    }
  }

  if (!has_latent) return;
  if (has_pair)
    *entry.at(heads.latent + places[0]) = rotated(key, 0), *entry.at(heads.latent + places[1]) = rotated(key, 1);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8 * kVectors; ++i)
    squares += to_float(latent[i / 8].at[i % 8]) * to_float(latent[i / 8].at[i % 8]);
  const float scale = rsqrtf(warp_reduce(squares, Add()) / heads.latent + args.norm_eps);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column(i) < heads.latent) vector_at<8>(entry.at(column(i))) = normalise(latent[i], scale, gains[i], 0);
  }
}

}  // namespace exq::latent
