// The backward of training's attention. attention_tiles.cuh divides the work.
//
// With weights P = exp(scale Q K' - totals), and means = the row sums of grad * out, the scores' gradient is
// dS = P (grad V' - means). One pass holds queries and finds dQ = scale dS K. A second holds keys, and finds
// dK = scale dS' Q and dV = P' grad. Both compute dS, so that no block adds to another's sums, and results repeat.
#pragma once

#include "training/attention_tiles.cuh"

namespace exq::packed {

constexpr int kStreamedQueries = 64;  // With more, the second pass would run out of registers.

// The first pass leaves each query's total and mean for the second, by tile, so that copies of them are aligned.
__device__ inline float* statistics_of(const ExqPackedAttention& args, bool means, int head, const ExqTokenTile& tile) {
  return args.statistics + (int64_t(means * args.query_heads + head) * args.tile_count + tile.index) * kTokens;
}

template <class T, int Size>
struct QueryGradients {
  using Work = QueryTile;
  using Ring = Tiles<Size, kTokens, 2>;

  static __device__ void fetch(const Arguments& arguments, const Ring& ring, const Work& work, unsigned round,
                               unsigned& streamed) {
    const Source queries{arguments.queries, work.tile.first, work.head * arguments.attention.queries.head_stride};
    const Source grad{arguments.grad, work.tile.first, work.head * Size};
    work.fetch(arguments, ring, streamed, [&] { ring.fetch_held(round, {queries, grad}); });
  }

  // Returns minus a row's total, for powers of two, and its mean. A row past its sequence gets weights of zero.
  static __device__ __forceinline__ float2 statistics(const ExqPackedAttention& args, const Work& work, int row) {
    const int last = work.tile.sequence_end - 1 - work.tile.first;
    const int64_t at = work.offset(args, min(row, last)) + 8 * (lane_index() % 4);
    const float total = args.totals[int64_t(work.head) * args.tokens + work.tile.first + min(row, last)];
    float mean = 0;
#pragma unroll
    for (int column = 0; column < Size; column += 32) {
      const Vector<T, 8> out = vector_at<8>(static_cast<const T*>(args.out) + at + column);
      const Vector<T, 8> grad = vector_at<8>(static_cast<const T*>(args.grad) + at + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) mean += to_float(out.at[i]) * to_float(grad.at[i]);
    }
    return {row > last ? -INFINITY : -kLog2e * total, warp_reduce<4>(mean, Add())};
  }

  static __device__ __forceinline__ void compute(const ExqPackedAttention& args, const Ring& ring, const Work& work,
                                                 unsigned round, unsigned keys, int warpgroup) {
    const float2 of_row[2] = {statistics(args, work, lane_row()), statistics(args, work, lane_row() + 8)};
    const float2 own = lane_index() % 2 ? of_row[1] : of_row[0];
    const bool writes_mean = lane_index() & 2;
    statistics_of(args, writes_mean, work.head, work.tile)[lane_row() + lane_index() % 2 * 8] =
        writes_mean ? own.y : own.x;

    float sums[Size / 2] = {};
    const float scale = kLog2e * args.scale;
    ring.enter_held(round);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, keys += 2) {
      float scores[kTokens / 2], grads[kTokens / 2];
      uint32_t weights[kTokens / 16][4];
      ring.enter(keys), ring.enter(keys + 1);
      ring.template score<T>(scores, 0, warpgroup, keys);
      ring.template score<T>(grads, 1, warpgroup, keys + 1);
      finish<1>(scores);
      work.hide(args, scores, step);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) scores[i] = quick_exp2(fmaf(scores[i], scale, of_row[i / 2 % 2].x));
      ring.enter_after(keys, scores);
      finish<0>(grads), ring.leave(keys + 1);
      if (step + 1 == work.steps) ring.leave_held();
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) scores[i] *= grads[i] - of_row[i / 2 % 2].y;
      narrow<T>(weights, scores);
      ring.template gather<T>(sums, weights, keys);
      finish<0>(sums), ring.leave(keys);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half;
      write_row(static_cast<T*>(args.grads[0]) + work.offset(args, row), sums, half, args.scale,
                work.tile.first + row < work.tile.sequence_end);
    }
  }
};

// A tile of keys of one head. It meets the queries that see it, in each of its share of the query heads.
struct KeyTile {
  ExqTokenTile tile;
  int kv_head, split, heads, steps;

  static __host__ __device__ unsigned count(const ExqPackedAttention& args) {
    return args.tile_count * args.kv_heads * args.splits;
  }

  __device__ KeyTile(const ExqPackedAttention& args, unsigned number)
      : tile(args.tiles[args.tile_count + number / args.splits / args.kv_heads]),
        kv_head(number / args.splits % args.kv_heads),
        split(number % args.splits),
        heads(args.query_heads / args.kv_heads / args.splits) {
    steps = heads * int(ceil_div(min(tile.sequence_end - tile.first, args.window + kTokens - 1), kStreamedQueries));
  }
};

template <class T, int Size>
struct KeyGradients {
  using Work = KeyTile;
  using Ring = Tiles<Size, kStreamedQueries, 2>;

  static __device__ void fetch(const Arguments& arguments, const Ring& ring, const Work& work, unsigned round,
                               unsigned& streamed) {
    const ExqPackedAttention& args = arguments.attention;
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      const int head = (work.kv_head * args.splits + work.split) * work.heads + step % work.heads;
      const int ahead = step / work.heads * kStreamedQueries, token = work.tile.first + ahead;
      ring.fetch(streamed++, {arguments.queries, token, head * args.queries.head_stride},
                 statistics_of(args, false, head, work.tile) + ahead);
      ring.fetch(streamed++, {arguments.grad, token, head * Size}, statistics_of(args, true, head, work.tile) + ahead);
      if (step > 0) continue;
      ring.fetch_held(round, {{arguments.keys, token, work.kv_head * args.keys.head_stride},
                              {arguments.values, token, work.kv_head * args.values.head_stride}});
    }
  }

  static __device__ __forceinline__ void compute(const ExqPackedAttention& args, const Ring& ring, const Work& work,
                                                 unsigned round, unsigned queries, int warpgroup) {
    constexpr int kCount = kStreamedQueries / 2;
    float key_sums[Size / 2] = {}, value_sums[Size / 2] = {};
    const float scale = kLog2e * args.scale;
    auto of_column = [&](unsigned tile, int i) {
      return vector_at<2>(ring.floats(tile) + i / 4 * 8 + 2 * (lane_index() % 4)).at[i % 2];
    };
    ring.enter_held(round);
#pragma unroll 1
    for (int left = work.steps, ahead = 0, head = 0; left > 0; --left, queries += 2) {
      float scores[kCount], grads[kCount];
      uint32_t weights[kCount / 8][4], score_grads[kCount / 8][4];
      ring.enter(queries), ring.enter(queries + 1);
      ring.template score<T>(scores, 0, warpgroup, queries);
      ring.template score<T>(grads, 1, warpgroup, queries + 1);
      finish<1>(scores);
      if (ahead < kTokens || ahead + kStreamedQueries > args.window) mask(scores, -ahead, args.window - 1 - ahead);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = quick_exp2(fmaf(scores[i], scale, of_column(queries, i)));
      ring.enter_after(queries, scores);
      finish<0>(grads);
      if (left == 1) ring.leave_held();
#pragma unroll
      for (int i = 0; i < kCount; ++i) grads[i] = scores[i] * (grads[i] - of_column(queries + 1, i));
      narrow<T>(weights, scores), narrow<T>(score_grads, grads);
      ring.template gather<T>(value_sums, weights, queries + 1);
      ring.template gather<T>(key_sums, score_grads, queries);
      finish<0>(value_sums), finish<0>(key_sums), ring.leave(queries), ring.leave(queries + 1);
      if (++head == work.heads) head = 0, ahead += kStreamedQueries;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = work.tile.first + lane_row() + 8 * half;
      const int64_t at = ((int64_t(work.split) * args.tokens + token) * args.kv_heads + work.kv_head) * Size;
      write_row(static_cast<T*>(args.grads[1]) + at, key_sums, half, args.scale, token < work.tile.sequence_end);
      write_row(static_cast<T*>(args.grads[2]) + at, value_sums, half, 1, token < work.tile.sequence_end);
    }
  }
};

template <int... Sizes>
cudaError_t run_backward(const ExqQueue& queue, const ExqPackedAttention& args) {
  return with_dtype(args.dtype, [&](auto dtype) {
    return with_constant<Sizes...>(args.size, [&](auto size) {
      using T = decltype(dtype);
      constexpr int kSize = decltype(size)::value;
      if (cudaError_t error = launch_pass<QueryGradients<T, kSize>>(queue, args)) return error;
      return launch_pass<KeyGradients<T, kSize>>(queue, args, kStreamedQueries);
    });
  });
}

}  // namespace exq::packed
