// The heads' RMSNorm and RoPE, forwards and backwards, in fp32. blockIdx.x is the row, and a few lanes share a head.
//
// A lane holds 8 pairs of a head's values, and writes only those that it read, so a forward can work in place. Values
// that RoPE leaves alone are paired with their neighbours and rotated by an angle of zero.
#include "attention/rope.cuh"
#include "common/launch.cuh"
#include "training/exq_training.h"

namespace exq {
namespace {

constexpr int kThreads = 64;
constexpr int kPairs = 8;
enum Role { kQuery, kKey, kValue };

using Pairs = Vector<float2, kPairs>;

// A forward leaves the values where they are, unless it normalises them.
__host__ __device__ int heads_to_write(const ExqRotate& args) {
  return args.heads.query_heads + (args.grads[0] || args.normalises_values ? 2 : 1) * args.heads.kv_heads;
}

// Returns the base-2 logarithm of the lanes in a head.
__host__ __device__ int lane_bits(const ExqRotate& args) {
  int bits = 0;
  while (2 * kPairs << bits < args.heads.head_size) ++bits;
  return bits;
}

// Where a lane's pairs lie in a head. If `Whole`, they are all of one kind, and make two aligned runs of 8 values.
template <class T, bool Whole>
struct Places {
  const ExqRotate& args;
  int first, count;

  __device__ bool is_split(int i) const { return first + i < args.pairs && !args.adjacent; }
  __device__ int at(int i, int half) const {
    return is_split(i) ? first + i + half * args.pairs : 2 * (first + i) + half;
  }
  __device__ int run(int half) const { return is_split(0) ? first + half * args.pairs : 2 * first + 8 * half; }

  __device__ __forceinline__ Pairs read(const T* head) const {
    Pairs pairs = {};
    if (Whole && count > 0) {
      const Vector<T, 8> runs[2] = {vector_at<8>(head + run(0)), vector_at<8>(head + run(1))};
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs.at[i] = {to_float(is_split(0) ? runs[0].at[i] : runs[i / 4].at[2 * i % 8]),
                       to_float(is_split(0) ? runs[1].at[i] : runs[i / 4].at[2 * i % 8 + 1])};
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!Whole && i < count) pairs.at[i] = {to_float(head[at(i, 0)]), to_float(head[at(i, 1)])};
    }
    return pairs;
  }

  __device__ __forceinline__ void write(T* head, const Pairs& pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto value = [&](int i) { return half ? pairs.at[i].y : pairs.at[i].x; };
      Vector<uint32_t, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words.at[i] = T::narrow(is_split(0) ? value(2 * i) : pairs.at[4 * half + i].x,
                                is_split(0) ? value(2 * i + 1) : pairs.at[4 * half + i].y);
      if (Whole && count > 0) vector_at<4>(reinterpret_cast<uint32_t*>(head + run(half))) = words;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (!Whole && i < count) head[at(i, half)] = from_float<T>(value(i));
      }
    }
  }

  // A negative `direction` gives the transpose, which a gradient takes.
  __device__ __forceinline__ void rotate(Pairs& pairs, int64_t row, float direction, float scale) const {
    const float2* const from = reinterpret_cast<const float2*>(args.angles) + row * args.pairs + first;
    Pairs angles;
    if (Whole && first < args.pairs) angles = vector_at<kPairs>(from);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 angle = first + i >= args.pairs ? float2{1, 0} : Whole ? angles.at[i] : from[i], value = pairs.at[i];
      const float cos = scale * angle.x, sin = scale * direction * angle.y;
      pairs.at[i] = {value.x * cos - value.y * sin, value.y * cos + value.x * sin};
    }
  }
};

template <class T, bool Whole, bool IsBackward>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ ExqRotate args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const int bits = lane_bits(args), thread = blockIdx.y * kThreads + threadIdx.x, head = thread >> bits;
  const int size = args.heads.head_size, queries = args.heads.query_heads, keys = args.heads.kv_heads;
  const int first = kPairs * (thread - (head << bits));
  const Places<T, Whole> places{args, first, head < heads_to_write(args) ? size / 2 - first : 0};
  const Role role = head < queries ? kQuery : head < queries + keys ? kKey : kValue;
  const void* const weight = role == kQuery ? args.heads.query_norm : role == kKey ? args.heads.key_norm : nullptr;
  const bool has_norm = weight || (role == kValue && args.normalises_values);
  const float factor = role == kQuery && args.query_scales ? args.query_scales[row] : 1;

  const Pairs inputs = !IsBackward || has_norm ? places.read(head_at<T>(args.heads, row, head, args.gated)) : Pairs{};
  Pairs results = inputs;
  if (IsBackward) {
    const int64_t index = role == kQuery ? row * queries + head : row * keys + head - queries - (role == kValue) * keys;
    results = places.read(static_cast<const T*>(args.grads[role]) + index * size);
    for (int split = 1; role != kQuery && split < args.splits; ++split) {
      const Pairs more =
          places.read(static_cast<const T*>(args.grads[role]) + (index + split * int64_t(gridDim.x) * keys) * size);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) results.at[i].x += more.at[i].x, results.at[i].y += more.at[i].y;
    }
    if (role != kValue) places.rotate(results, row, -1, factor);
  }
  if (weight) {
    const Pairs gains = places.read(static_cast<const T*>(weight));
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      results.at[i].x *= gains.at[i].x + args.norm_offset, results.at[i].y *= gains.at[i].y + args.norm_offset;
  }
  if (!IsBackward && role != kValue) places.rotate(results, row, 1, factor);

  if (args.heads.query_norm || args.heads.key_norm || args.normalises_values) {  // rowwise.cu explains the backward.
    float squares = 0, products = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 input = inputs.at[i];
      squares += input.x * input.x + input.y * input.y,
          products += input.x * results.at[i].x + input.y * results.at[i].y;
    }
    for (int distance = 1; distance < 1 << bits; distance *= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
      if (IsBackward) products += __shfl_xor_sync(kAllLanes, products, distance);
    }
    const float scale = has_norm ? rsqrtf(squares / size + args.heads.norm_eps) : 1;
    const float along_x = IsBackward && has_norm ? scale * scale * products / size : 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float2& result = results.at[i];
      if (IsBackward) result = {result.x - along_x * inputs.at[i].x, result.y - along_x * inputs.at[i].y};
      result = {scale * result.x, scale * result.y};
    }
  }
  ExqHeads written = args.heads;
  written.qkv = args.out;
  places.write(head_at<T>(written, row, head, args.gated), results);
}

}  // namespace
}  // namespace exq

int exq_rotate(const ExqQueue* queue, const ExqRotate* args) {
  using namespace exq;
  const uintptr_t norms = uintptr_t(args->heads.query_norm) | uintptr_t(args->heads.key_norm);
  const bool is_whole = (args->heads.head_size / 2 | args->pairs) % kPairs == 0 && norms % 16 == 0;
  const Grid grid{dim3(args->heads.rows, ceil_div(heads_to_write(*args) << lane_bits(*args), kThreads)), kThreads};
  return with_dtype(args->heads.dtype, [&](auto dtype) {
    return with_constant<0, 1>(is_whole, [&](auto whole) {
      using T = decltype(dtype);
      constexpr bool kWhole = decltype(whole)::value;
      return args->grads[0] ? launch<rotate<T, kWhole, true>>(*queue, grid, *args)
                            : launch<rotate<T, kWhole, false>>(*queue, grid, *args);
    });
  });
}
