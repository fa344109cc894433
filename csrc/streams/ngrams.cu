// Qwen4's n-gram layer, around its table and its projections. No row waits for another: each reads its sequence's
// earlier inputs from the step's other rows, or from the state before the step.
#include "streams/streams.cuh"

namespace exq::streams {
namespace {

constexpr int kThreads = 256;

// A thread takes one head of one row. An end token hides all that came before it.
__global__ void __launch_bounds__(kThreads) find_rows(const __grid_constant__ ExqNgramRows args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int kept = args.size - 1, heads = kept * args.heads, at = blockIdx.x * kThreads + threadIdx.x;
  const int row = at / heads, head = at % heads;
  if (row >= args.rows) return;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0) return void(args.out[at] = -1);
  auto id_of = [&](int back) {
    if (back <= token.index) {
      const auto* id = static_cast<const int64_t*>(args.ids) + (row - back) * args.ids_stride;
      return args.tokens[row - back].is_padding ? args.end_token : *id;
    }
    if (!token.earlier) return args.end_token;
    return reinterpret_cast<const int64_t*>(token.earlier + args.offset)[kept - back + token.index];
  };
  uint64_t hash = 0;
  int64_t id = 0;
  for (int back = 0; back < head / args.heads + 2; ++back) {
    if (back < 2 || id != args.end_token) id = id_of(back);
    hash ^= uint64_t(id) * uint64_t(args.multipliers[back]);
  }
  args.out[at] = args.firsts[head] + (int64_t(hash) % args.moduli[head] + args.moduli[head]) % args.moduli[head];
  if (token.later && head < kept) reinterpret_cast<int64_t*>(token.later + args.offset)[head] = id_of(kept - 1 - head);
}

// A block takes one stream of one row.
template <class T>
__global__ void __launch_bounds__(kThreads) gate(const __grid_constant__ ExqNgrams args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x / args.count, projected = row * (args.count + 1) * args.width;
  const int first = blockIdx.x % args.count * args.width;
  for (int column = first + 8 * threadIdx.x; row == 0 && column < first + args.width; column += 8 * blockDim.x) {
    for (const void* norm : {args.key_norm, args.query_norm, args.output_norm})
      prefetch_to_l2(static_cast<const T*>(norm) + column);
  }
  wait_for_previous_kernel();
  auto query_at = [&](int column) { return read_eight<T>(args.values, row * args.values_stride + first + column); };
  auto value_at = [&](int column) {
    return read_eight<T>(args.projected, projected + args.count * args.width + column);
  };
  float sums[4] = {};  // the squares of the query, the key and the value, and the product of the first two
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    const Eight<T> query = query_at(column), key = read_eight<T>(args.projected, projected + first + column);
    const Eight<T> query_norm = read_eight<T>(args.query_norm, first + column);
    const Eight<T> key_norm = read_eight<T>(args.key_norm, first + column);
    sums[0] += sum_of_squares(query), sums[1] += sum_of_squares(key), sums[2] += sum_of_squares(value_at(column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[3] += to_float(query.at[i]) * (1 + to_float(query_norm.at[i])) * to_float(key.at[i]) *
                 (1 + to_float(key_norm.at[i]));
    }
  }
#pragma unroll
  for (float& sum : sums) {
    sum = block_reduce(sum, Add());
    __syncthreads();
  }
  auto inverse_rms_of = [&](float squares) { return rsqrtf(squares / args.width + args.norm_eps); };
  const float score = sums[3] * inverse_rms_of(sums[0]) * inverse_rms_of(sums[1]) * rsqrtf(args.width);
  const float share = sigmoid(sqrtf(fmaxf(fabsf(score), 1e-6f)) * ((score > 0) - (score < 0)));
  const float scale = share * inverse_rms_of(share * share * sums[2]);
  const bool is_padding = args.tokens[row].is_padding;
  for (int column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
    Eight<T> out = query_at(column), inputs = {};
    if (!is_padding) {
      const Eight<T> value = value_at(column);
      inputs = normed(value, scale, read_eight<T>(args.output_norm, first + column));
#pragma unroll
      for (int i = 0; i < 8; ++i) out.at[i] = from_float<T>(to_float(out.at[i]) + share * to_float(value.at[i]));
    }
    write_eight(args.out, int64_t(blockIdx.x) * args.width + column, out);
    write_eight(args.inputs, int64_t(blockIdx.x) * args.width + column, inputs);
  }
}

// A thread takes one channel of one row.
template <class T>
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ ExqNgrams args) {
  constexpr int kAtOnce = 9;  // loads in flight
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int channel = blockIdx.y * kThreads + threadIdx.x, channels = args.count * args.width;
  const int kept = (args.taps - 1) * args.dilation, end = (channel + 1) * kept;
  const ExqStateToken token = args.tokens[row];
  if (token.index < 0 || channel >= channels) return wait_for_previous_kernel();
  const T* filter = static_cast<const T*>(args.filters) + channel * args.taps;
  const T* earlier = reinterpret_cast<const T*>(token.earlier + args.offset) + end + token.index;
  prefetch_to_l2(filter);
  if (token.earlier && token.index < kept) prefetch_to_l2(earlier - kept);
  wait_for_previous_kernel();
  auto input = [&](int back) {
    const T* own =
        back <= token.index ? static_cast<const T*>(args.inputs) + (row - back) * channels + channel : earlier - back;
    return back <= token.index || token.earlier ? *own : T{};
  };
  T& out = static_cast<T*>(args.out)[row * channels + channel];
  const float stream = to_float(out);
  float sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < args.taps; ++tap) sum += to_float(filter[tap]) * to_float(input(kept - tap * args.dilation));
  out = from_float<T>(stream + sum * sigmoid(sum));
  for (int first = 0; token.later && first < kept; first += kAtOnce) {
    T inputs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) inputs[i] = input(min(first + i, kept - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < kept) reinterpret_cast<T*>(token.later + args.offset)[end - 1 - first - i] = inputs[i];
    }
  }
}

}  // namespace
}  // namespace exq::streams

using namespace exq;
using namespace exq::streams;

int exq_ngram_rows(const ExqQueue* queue, const ExqNgramRows* args) {
  const Grid grid{dim3(ceil_div(args->rows * (args->size - 1) * args->heads, kThreads)), kThreads};
  return launch<find_rows>(*queue, grid, *args);
}

int exq_add_ngrams(const ExqQueue* queue, const ExqNgrams* args) {
  return with_dtype(args->dtype, [&](auto type) {
    const Grid by_stream{dim3(args->rows * args->count), stream_threads(args->width)};
    if (cudaError_t error = launch<gate<decltype(type)>>(*queue, by_stream, *args)) return error;
    const Grid by_channel{dim3(args->rows, ceil_div(args->count * args->width, kThreads)), kThreads};
    return launch<convolve<decltype(type)>>(*queue, by_channel, *args);
  });
}
