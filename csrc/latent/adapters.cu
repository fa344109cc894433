// Adds the expansion's LoRAs to what fold.cu or unfold.cu has computed without them.
//
// A folded query gains A.T @ B.T @ query, with B's key rows. An output gains B @ A @ mean, with B's value rows. A bias
// of the keys moves all of a head's scores alike, so only that of the values counts. A block takes one head of one row,
// and one band of ranks at a time.
#include "latent/entries.cuh"
#include "lora/lora.cuh"

namespace exq::latent {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

__device__ inline float read_factor(const void* values, int dtype, int64_t at) {
  return dtype == EXQ_F16 ? read_float<F16>(values, dtype, at) : read_float<BF16>(values, dtype, at);
}

template <class T, bool ToOutputs>
__global__ void __launch_bounds__(kThreads) adapt(const __grid_constant__ ExqAdaptLatent args) {
  let_next_kernel_start();
  __shared__ float given[EXQ_MAX_LATENT], lows[kBandRanks];
  const ExqLatentHeads& heads = args.heads;
  const ExqLowRank& low_rank = args.low_rank;
  const ExqAdaptedPart& part = low_rank.parts[0];
  const int head = blockIdx.x, row = blockIdx.y, first = head * (heads.plain + heads.value) + ToOutputs * heads.plain;
  const int inputs = ToOutputs ? heads.latent : heads.plain, outputs = ToOutputs ? heads.value : heads.latent;
  const T* const from = static_cast<const T*>(args.from) + row * args.from_stride +
                        head * (ToOutputs ? heads.latent : heads.plain + heads.rotary);
  T* const to = static_cast<T*>(args.to) +
                (int64_t(row) * heads.count + head) * (ToOutputs ? heads.value : heads.latent + heads.rotary);
  auto output_scale = [&](int at) { return part.output_scale ? part.output_scale[first + at] : 1; };
  const int bands = bands_in_use(low_rank, 0, row / kMixRows);
  wait_for_previous_kernel();
  for (int at = threadIdx.x; at < inputs; at += kThreads)
    given[at] = ToOutputs ? to_float(from[interleaved(at)]) : to_float(from[at]) * output_scale(at);

  constexpr int kEach = EXQ_MAX_LATENT / kThreads, kRankThreads = kThreads / kBandRanks;
  float sums[kEach] = {};
  auto add = [&](auto term) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const int at = threadIdx.x + i * kThreads; at < outputs) sums[i] += term(at);
    }
  };
  if (ToOutputs && !low_rank.mix && part.only.bias)
    add([&](int at) { return part.only.scale * read_factor(part.only.bias, part.only.dtype, first + at); });
#pragma unroll 1
  for (int band = 0; band < bands; ++band) {
    const Ranks ranks = ranks_of(low_rank, heads.latent, 0, band, 0, kBandRanks, row / kMixRows);
    if (!(ranks.rows >> row % kMixRows & 1)) continue;
    auto a = [&](int rank, int at) { return read_factor(ranks.a, ranks.dtype, rank * heads.latent + at); };
    auto b = [&](int rank, int at) { return read_factor(ranks.b, ranks.dtype, (first + at) * ranks.b_stride + rank); };
    if (!ranks.a) {
      if (ToOutputs) add([&](int at) { return ranks.scale * b(0, at); });
      continue;
    }
    __syncthreads();
    const int rank = threadIdx.x / kRankThreads;
    float low = 0;
#pragma unroll 16
    for (int at = threadIdx.x % kRankThreads; at < (rank < ranks.count ? inputs : 0); at += kRankThreads)
      low += given[at] * (ToOutputs ? a(rank, at) : b(rank, at));
    low = warp_reduce<kRankThreads>(low, Add());
    if (threadIdx.x % kRankThreads == 0) lows[rank] = low * ranks.scale;
    __syncthreads();
    add([&](int at) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kBandRanks; ++i) {
        const int own = min(i, ranks.count - 1);  // Later ranks have a low value of zero.
        sum += lows[i] * (ToOutputs ? b(own, at) : a(own, at));
      }
      return sum;
    });
  }

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at = threadIdx.x + i * kThreads;
    if (at >= outputs) break;
    T& value = to[ToOutputs ? at : interleaved(at)];
    value = from_float<T>(to_float(value) + sums[i] * (ToOutputs ? output_scale(at) : 1));
  }
}

}  // namespace
}  // namespace exq::latent

int exq_latent_adapt(const ExqQueue* queue, const ExqAdaptLatent* args) {
  using namespace exq;
  using namespace exq::latent;
  const Grid grid{dim3(args->heads.count, args->rows), kThreads};
  return with_dtype(args->heads.dtype, [&](auto type) {
    using T = decltype(type);
    return args->to_outputs ? launch<adapt<T, true>>(*queue, grid, *args)
                            : launch<adapt<T, false>>(*queue, grid, *args);
  });
}
