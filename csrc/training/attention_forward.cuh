// The forward of training's attention, with a running softmax. attention_tiles.cuh divides the work.
// The tensor cores add one tile's values while the softmax of the next tile's scores is found.
#pragma once

#include "training/attention_tiles.cuh"

namespace exq::packed {

// The running softmax of the lane's two rows. Each lane has the total of its own columns.
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY}, total[2] = {}, kept[2];

  // Turns scores into weights. Earlier sums must then be multiplied by `kept`. `scale` leads to powers of two.
  __device__ __forceinline__ void add(float (&scores)[kTokens / 2], float scale) {
    float tops[2] = {top[0], top[1]};
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float highest = warp_reduce<4>(tops[half], [](float a, float b) { return fmaxf(a, b); });
      kept[half] = quick_exp2(scale * (top[half] - highest));
      top[half] = highest, tops[half] = -scale * highest, total[half] *= kept[half];
    }
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      total[i / 2 % 2] += scores[i] = quick_exp2(fmaf(scores[i], scale, tops[i / 2 % 2]));
  }
};

template <class T, int Size>
struct Forward {
  using Work = QueryTile;
  using Ring = Tiles<Size, kTokens, 1>;

  static __device__ void fetch(const Arguments& arguments, const Ring& ring, const Work& work, unsigned round,
                               unsigned& streamed) {
    const Source queries{arguments.queries, work.tile.first, work.head * arguments.attention.queries.head_stride};
    work.fetch(arguments, ring, streamed, [&] { ring.fetch_held(round, {queries}); });
  }

  static __device__ __forceinline__ void compute(const ExqPackedAttention& args, const Ring& ring, const Work& work,
                                                 unsigned round, unsigned keys, int warpgroup) {
    float out[Size / 2] = {}, scores[kTokens / 2];
    uint32_t weights[kTokens / 16][4];
    Softmax softmax;
    ring.enter_held(round), ring.enter(keys);
    ring.template score<T>(scores, 0, warpgroup, keys);
    finish<0>(scores), ring.leave(keys);
    work.hide(args, scores, 0);
    softmax.add(scores, kLog2e * args.scale);
    narrow<T>(weights, scores);
    ring.enter(keys + 1);
#pragma unroll 1
    for (int step = 1; step < work.steps; ++step) {
      const unsigned values = keys + 1;
      ring.enter(keys += 2);
      ring.template score<T>(scores, 0, warpgroup, keys);
      ring.template gather<T>(out, weights, values);
      finish<1>(scores), ring.leave(keys);
      work.hide(args, scores, step);
      softmax.add(scores, kLog2e * args.scale);
      ring.enter_after(keys + 1, scores);
      finish<0>(out), ring.leave(values);
#pragma unroll
      for (int i = 0; i < Size / 2; ++i) out[i] *= softmax.kept[i / 2 % 2];
      narrow<T>(weights, scores);
    }
    ring.leave_held();
    ring.template gather<T>(out, weights, keys + 1);
    finish<0>(out), ring.leave(keys + 1);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row() + 8 * half, token = work.tile.first + row;
      const float total = warp_reduce<4>(softmax.total[half], Add());
      const bool exists = token < work.tile.sequence_end;
      write_row(static_cast<T*>(args.out) + work.offset(args, row), out, half, __fdividef(1, total), exists);
      if (exists && lane_index() % 4 == 0)
        args.totals[int64_t(work.head) * args.tokens + token] = args.scale * softmax.top[half] + logf(total);
    }
  }
};

template <int... Sizes>
cudaError_t run_forward(const ExqQueue& queue, const ExqPackedAttention& args) {
  return with_dtype(args.dtype, [&](auto dtype) {
    return with_constant<Sizes...>(args.size, [&](auto size) {
      return launch_pass<Forward<decltype(dtype), decltype(size)::value>>(queue, args);
    });
  });
}

}  // namespace exq::packed
