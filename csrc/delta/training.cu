// The delta net in training, forwards and backwards. exq_delta.h describes the layouts.
//
// For each token, the forward has an error e = v - decay S'k, then S = decay S + beta k e', and an output o = S'q.
// The backward stores no state. With G as the gradient of S, it makes three more passes over the tokens:
//
//   backwards, by value   G += q do'              du = G'k                  G = decay (G - beta k du')
//   backwards, by key     the same G              dk = beta G e
//   forwards, by key      dk -= beta decay S du   S as in the forward       dq = S do
//
// In each pass the sums run along the dimension that is not divided, so a block takes 32 values or keys of one head
// and needs no other block. The last two passes run side by side. Then dv = beta du, and dbeta = du . e.
//
// The decay scales what a token reads, by its query and its key, and inversely what it writes. So the gradient of the
// running sum of log(decay) is q . dq + k . dk(read) - k . dk(written). All of this is in fp32.
#include "delta/tokenwise.cuh"

namespace exq::delta {
namespace {

constexpr int kPassWarps = 4;
constexpr int kOwned = kPassWarps * kWarpColumns;
constexpr int kHeadBlocks = kSize / kOwned;
constexpr int kPassTokens = 8;

enum Scratch { kRawGrad, kUpdateGrad, kQueryGrad, kWrittenKeyGrad, kReadKeyGrad };
static_assert(kReadKeyGrad + 1 == EXQ_DELTA_SCRATCHES);

// Locates the vectors of one value head of one token.
struct Place {
  const ExqDeltaTraining& args;
  int64_t row;
  int head;

  __device__ int64_t offset() const { return (row * args.layer.value_heads + head) * kSize; }
  __device__ const float* query() const { return mixed_head(args.layer, row, key_head_of(args.layer, head)); }
  __device__ const float* key() const { return query() + args.layer.key_heads * kSize; }
  __device__ const float* value() const { return mixed_head(args.layer, row, 2 * args.layer.key_heads + head); }
  __device__ float* error() const { return args.errors + offset(); }
  __device__ float* scratch(Scratch which) const {
    return args.scratch + int64_t(which) * args.layer.rows * args.layer.value_heads * kSize + offset();
  }
};

// What a pass reads of a token: whole vectors, and the block's own part of others. Unused ones are null.
struct Sources {
  const float *whole[3], *own[2];
};

struct alignas(16) PassToken {
  float whole[3][kSize], own[2][kOwned];
  Update update;

  // Returns this lane's two values of one of the block's own parts, times a factor.
  __device__ Vector<float, 2> lane(int which, float factor = 1) const {
    const Vector<float, 2> pair = vector_at<2>(own[which] + warp_index() * kWarpColumns + Columns::own_column());
    return {factor * pair.at[0], factor * pair.at[1]};
  }
};

// Returns where this lane's two values lie in a head.
__device__ int lane_column() {
  return blockIdx.x % kHeadBlocks * kOwned + warp_index() * kWarpColumns + Columns::own_column();
}

__device__ void write_pair(float* head, float2 pair, float factor = 1) {
  if (lane_index() % 8 == 0) vector_at<2>(head + lane_column()) = {factor * pair.x, factor * pair.y};
}

template <class T>
struct Forward {
  static constexpr bool kIsReversed = false;
  Columns state;

  static __device__ Sources sources(Place at) { return {{at.query(), at.key()}, {at.value()}}; }

  __device__ __forceinline__ void step(const PassToken& token, Place at) {
    const float decay = token.update.decay, beta = token.update.beta;
    const float2 recalled = state.times(token.whole[1]);
    const Vector<float, 2> value = token.lane(0);
    const float2 error = {value.at[0] - decay * recalled.x, value.at[1] - decay * recalled.y};
    state.add(decay, token.whole[1], {beta * error.x, beta * error.y});
    const float2 output = state.times(token.whole[0]);
    write_pair(at.error(), error);
    if (lane_index() % 8) return;
    const int64_t pair = (at.offset() + lane_column()) / 2;
    const uint32_t narrow = T::narrow(output.x, output.y);
    static_cast<uint32_t*>(at.args.raw)[pair] = static_cast<uint32_t*>(at.args.layer.out)[pair] = narrow;
  }
};

// In both reversed passes, a token's decay is applied with the next step's first sum.
struct BackwardsByValue {
  static constexpr bool kIsReversed = true;
  Columns grad;
  float decay = 0;

  static __device__ Sources sources(Place at) { return {{at.query(), at.key()}, {at.scratch(kRawGrad)}}; }

  __device__ __forceinline__ void step(const PassToken& token, Place at) {
    grad.add(decay, token.whole[0], token.lane(0).at);
    const float2 update_grad = grad.times(token.whole[1]);
    grad.add(1, token.whole[1], {-token.update.beta * update_grad.x, -token.update.beta * update_grad.y});
    decay = token.update.decay;
    write_pair(at.scratch(kUpdateGrad), update_grad);
  }
};

struct ByKey {
  static __device__ Sources sources(Place at) {
    return {{at.scratch(kRawGrad), at.error(), at.scratch(kUpdateGrad)}, {at.query(), at.key()}};
  }
};

struct BackwardsByKey : ByKey {
  static constexpr bool kIsReversed = true;
  Columns grad;
  float decay = 0;

  __device__ __forceinline__ void step(const PassToken& token, Place at) {
    grad.add(decay, token.whole[0], token.lane(0).at);
    write_pair(at.scratch(kWrittenKeyGrad), grad.times(token.whole[1]), token.update.beta);
    grad.add(1, token.whole[2], token.lane(1, -token.update.beta).at);
    decay = token.update.decay;
  }
};

struct ForwardsByKey : ByKey {
  static constexpr bool kIsReversed = false;
  Columns state;

  __device__ __forceinline__ void step(const PassToken& token, Place at) {
    write_pair(at.scratch(kReadKeyGrad), state.times(token.whole[2]), -token.update.beta * token.update.decay);
    state.add(token.update.decay, token.whole[1], token.lane(1, token.update.beta).at);
    write_pair(at.scratch(kQueryGrad), state.times(token.whole[0]));
  }
};

// Takes each segment's tokens in turn, while the next few are copied to shared memory.
template <class Pass>
__device__ __forceinline__ void run_pass(const ExqDeltaTraining& args, PassToken (&staged)[2][kPassTokens]) {
  const int32_t* const segments = args.layer.segments;
  const int head = blockIdx.y, lane = lane_index(), first_owned = blockIdx.x % kHeadBlocks * kOwned;
#pragma unroll 1
  for (int segment = blockIdx.z; segment < segments[0]; segment += gridDim.z) {
    const int first = segments[1 + 2 * segment], count = segments[2 + 2 * segment];
    auto place_of = [&](int turn) { return Place{args, first + (Pass::kIsReversed ? count - 1 - turn : turn), head}; };
    auto fetch = [&](PassToken* to, int from) {
#pragma unroll 1
      for (int i = warp_index(); i < min(kPassTokens, count - from); i += kPassWarps) {
        const Place at = place_of(from + i);
        const Sources sources = Pass::sources(at);
#pragma unroll
        for (int j = 0; j < 3; ++j) {
          if (sources.whole[j]) copy_async(to[i].whole[j] + 4 * lane, sources.whole[j] + 4 * lane);
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (sources.own[j] && 4 * lane < kOwned)
            copy_async(to[i].own[j] + 4 * lane, sources.own[j] + first_owned + 4 * lane);
        }
        if (4 * lane == kOwned) copy_async(&to[i].update, update_of(args.layer, at.row, head));
      }
      commit_copies();
    };
    fetch(staged[0], 0);
    Pass pass;
#pragma unroll 1
    for (int turn = 0, buffer = 0; turn < count; turn += kPassTokens, buffer ^= 1) {
      wait_for_copies(0);
      __syncthreads();
      fetch(staged[buffer ^ 1], turn + kPassTokens);
#pragma unroll 2
      for (int i = 0; i < min(kPassTokens, count - turn); ++i) pass.step(staged[buffer][i], place_of(turn + i));
    }
    __syncthreads();
  }
}

// Each of the passes has its own `kHeadBlocks` values of blockIdx.x.
template <class... Passes>
__global__ void __launch_bounds__(32 * kPassWarps) passes(const __grid_constant__ ExqDeltaTraining args) {
  __shared__ PassToken staged[2][kPassTokens];
  wait_for_previous_kernel();
  int index = 0;
  ((index++ == blockIdx.x / kHeadBlocks ? run_pass<Passes>(args, staged) : void()), ...);
}

template <class... Passes>
cudaError_t launch_passes(const ExqQueue& queue, const ExqDeltaTraining& args) {
  const dim3 blocks(sizeof...(Passes) * kHeadBlocks, args.layer.value_heads, args.layer.segment_blocks);
  return launch<passes<Passes...>, kAllShared>(queue, {blocks, 32 * kPassWarps}, args);
}

// In the remaining kernels a warp takes one head of one token, with four values in each lane.
using Four = Vector<float, 4>;

template <class T>
__device__ Four widened(Vector<T, 4> values) {
  return {to_float(values.at[0]), to_float(values.at[1]), to_float(values.at[2]), to_float(values.at[3])};
}

template <class T>
__device__ Four read_four(const T* head) {
  return widened(vector_at<4>(head + 4 * lane_index()));
}

template <class T>
__device__ void write_four(T* head, Four values) {
  Vector<T, 4> narrow;
#pragma unroll
  for (int i = 0; i < 4; ++i) narrow.at[i] = from_float<T>(values.at[i]);
  vector_at<4>(head + 4 * lane_index()) = narrow;
}

__device__ float dot(Four a, Four b) {
  return warp_reduce(a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3], Add());
}

__device__ void add_product(Four& sum, Four a, Four b = {1, 1, 1, 1}) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] += a.at[i] * b.at[i];
}

__device__ float silu_slope(float x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

template <class T>
__device__ T* projected_grad(const ExqDeltaTraining& args, int64_t row, int head) {
  return static_cast<T*>(args.projected_grad) +
         (row * (channel_heads(args.layer) + args.layer.value_heads) + head) * kSize;
}

template <class T>
__device__ T* convolved_grad(const ExqDeltaTraining& args, int64_t row, int head) {
  return static_cast<T*>(args.convolved_grad) + (row * channel_heads(args.layer) + head) * kSize;
}

// Returns the weights that the lane's four channels give to the token `back` places earlier.
template <class T>
__device__ Four read_tap(const ExqDelta& layer, int head, int back) {
  const T* const taps = static_cast<const T*>(layer.taps) + (head * kSize + 4 * lane_index()) * kTaps;
  Four tap;
#pragma unroll
  for (int i = 0; i < 4; ++i) tap.at[i] = to_float(vector_at<kTaps>(taps + i * kTaps).at[kTaps - 1 - back]);
  return tap;
}

template <class T>
__global__ void __launch_bounds__(32 * kHeadWarps) gate_backward(const __grid_constant__ ExqDeltaTraining args) {
  wait_for_previous_kernel();
  const ExqDelta& layer = args.layer;
  const Place at{args, blockIdx.x, int(blockIdx.y) * kHeadWarps + warp_index()};
  if (at.head >= layer.value_heads) return;
  const int gate_head = channel_heads(layer) + at.head;
  const Four raw = read_four(static_cast<const T*>(args.raw) + at.offset());
  const Four grad = read_four(static_cast<const T*>(args.grad) + at.offset());
  const Four gates = widened(read_projected<T>(layer, at.row, gate_head)), norm = widened(read_norm<T>(layer));
  const float scale = rsqrtf(dot(raw, raw) / kSize + layer.norm_eps);
  Four raw_grad, gate_grad;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float weighted = scale * grad.at[i] * norm.at[i], gate = gates.at[i];
    const float share = sigmoid(gate), slope = layer.sigmoid_gate ? share * (1 - share) : silu_slope(gate);
    raw_grad.at[i] = weighted * (layer.sigmoid_gate ? 1 : gate) * share, gate_grad.at[i] = weighted * raw.at[i] * slope;
  }
  const float along_raw = scale * scale * dot(raw_grad, raw) / kSize;
#pragma unroll
  for (int i = 0; i < 4; ++i) raw_grad.at[i] -= along_raw * raw.at[i];
  vector_at<4>(at.scratch(kRawGrad) + 4 * lane_index()) = raw_grad;
  write_four(projected_grad<T>(args, at.row, gate_head), gate_grad);
}

// Returns the gradient of a value head, and writes those of its rates.
__device__ Four value_grad(Place at) {
  const ExqDelta& layer = at.args.layer;
  const Four update_grad = read_four(at.scratch(kUpdateGrad)), key = read_four(at.key());
  const float beta_grad = dot(update_grad, read_four(at.error()));
  const float decay_grad = dot(read_four(at.query()), read_four(at.scratch(kQueryGrad))) +
                           dot(key, read_four(at.scratch(kReadKeyGrad))) -
                           dot(key, read_four(at.scratch(kWrittenKeyGrad)));
  if (lane_index() == 0) {
    at.args.rate_grads[int64_t(at.head) * layer.rows + at.row] = beta_grad;
    at.args.rate_grads[int64_t(layer.value_heads + at.head) * layer.rows + at.row] = decay_grad;
  }
  const float beta = update_of(layer, at.row, at.head)->beta;
  return {beta * update_grad.at[0], beta * update_grad.at[1], beta * update_grad.at[2], beta * update_grad.at[3]};
}

// Returns the gradient of a query or key head before it was scaled to a fixed length, when it was `activated`.
__device__ Four query_or_key_grad(const ExqDeltaTraining& args, int64_t row, int head, Four activated) {
  const int group = args.layer.value_heads / args.layer.key_heads;
  const bool is_query = head < args.layer.key_heads;
  Four grad = {};
  for (int i = 0; i < group; ++i) {
    const Place at{args, row, head % args.layer.key_heads * group + i};
    add_product(grad, read_four(at.scratch(is_query ? kQueryGrad : kReadKeyGrad)));
    if (!is_query) add_product(grad, read_four(at.scratch(kWrittenKeyGrad)));
  }
  const float squares = dot(activated, activated) + kLengthEps, along = dot(grad, activated) / squares;
  const float scale = rsqrtf(squares * (is_query ? kSize : 1));
#pragma unroll
  for (int i = 0; i < 4; ++i) grad.at[i] = scale * (grad.at[i] - along * activated.at[i]);
  return grad;
}

template <class T>
__global__ void __launch_bounds__(32 * kHeadWarps) activation_backward(const __grid_constant__ ExqDeltaTraining args) {
  wait_for_previous_kernel();
  const ExqDelta& layer = args.layer;
  const int row = blockIdx.x, head = blockIdx.y * kHeadWarps + warp_index(), value_head = head - 2 * layer.key_heads;
  if (head >= channel_heads(layer)) return;
  Four convolved = {}, activated;
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    if (back <= layer.tokens[row].index)
      add_product(convolved, read_tap<T>(layer, head, back), widened(read_projected<T>(layer, row - back, head)));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) activated.at[i] = convolved.at[i] * sigmoid(convolved.at[i]);
  Four grad = value_head >= 0 ? value_grad({args, row, value_head}) : query_or_key_grad(args, row, head, activated);
#pragma unroll
  for (int i = 0; i < 4; ++i) grad.at[i] *= silu_slope(convolved.at[i]);
  write_four(convolved_grad<T>(args, row, head), grad);
}

template <class T>
__global__ void __launch_bounds__(32 * kHeadWarps) convolve_backward(const __grid_constant__ ExqDeltaTraining args) {
  wait_for_previous_kernel();
  const ExqDelta& layer = args.layer;
  const int row = blockIdx.x, head = blockIdx.y * kHeadWarps + warp_index();
  if (head >= channel_heads(layer)) return;
  Four grad = {};
#pragma unroll
  for (int ahead = 0; ahead < kTaps; ++ahead) {
    if (row + ahead < layer.rows && ahead <= layer.tokens[row + ahead].index)
      add_product(grad, read_tap<T>(layer, head, ahead), read_four(convolved_grad<T>(args, row + ahead, head)));
  }
  write_four(projected_grad<T>(args, row, head), grad);
}

}  // namespace
}  // namespace exq::delta

using namespace exq;
using namespace exq::delta;

int exq_delta_forward(const ExqQueue* queue, const ExqDeltaTraining* args) {
  return with_dtype(args->layer.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    if (cudaError_t error = launch_convolve<T>(*queue, args->layer)) return error;
    if (cudaError_t error = launch_passes<Forward<T>>(*queue, *args)) return error;
    return launch_gate<T>(*queue, args->layer);
  });
}

int exq_delta_backward(const ExqQueue* queue, const ExqDeltaTraining* args) {
  const ExqDelta& layer = args->layer;
  const Grid by_value_head = by_head(layer, layer.value_heads), by_channel_head = by_head(layer, channel_heads(layer));
  return with_dtype(layer.dtype, [&](auto dtype) {
    using T = decltype(dtype);
    if (cudaError_t error = launch_convolve<T>(*queue, layer)) return error;
    if (cudaError_t error = launch<gate_backward<T>>(*queue, by_value_head, *args)) return error;
    if (cudaError_t error = launch_passes<BackwardsByValue>(*queue, *args)) return error;
    if (cudaError_t error = launch_passes<BackwardsByKey, ForwardsByKey>(*queue, *args)) return error;
    if (cudaError_t error = launch<activation_backward<T>>(*queue, by_channel_head, *args)) return error;
    return launch<convolve_backward<T>>(*queue, by_channel_head, *args);
  });
}
