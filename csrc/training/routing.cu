// A mixture's routing in training. `sort_choices` has a block for each expert, and keeps each expert's choices in their
// order, so that sums over them repeat. `route_backward` has a warp for each token.
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "training/exq_training.h"

namespace exq {
namespace {

constexpr int kWarps = 8;

// Each warp counts in a run of the choices, and then reads that run again to place its own.
__global__ void __launch_bounds__(32 * kWarps) sort_choices(const __grid_constant__ ExqSortChoices args) {
  __shared__ int earlier[kWarps], equal[kWarps];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int expert = blockIdx.x, length = 32 * ceil_div(args.count, 32 * kWarps), first = warp_index() * length;
  auto read = [&](int at) { return at < args.count ? args.choices[at] : INT32_MAX; };
  int less = 0, same = 0;
#pragma unroll 8
  for (int i = lane_index(); i < length; i += 32) less += read(first + i) < expert, same += read(first + i) == expert;
  less = warp_reduce(less, Add()), same = warp_reduce(same, Add());
  if (lane_index() == 0) earlier[warp_index()] = less, equal[warp_index()] = same;
  __syncthreads();
  int place = 0;
  for (int warp = 0; warp < kWarps; ++warp) place += earlier[warp] + (warp < warp_index() ? equal[warp] : 0);
#pragma unroll 8
  for (int i = lane_index(); i < length; i += 32) {
    const bool is_own = read(first + i) == expert;
    const unsigned lanes = __ballot_sync(kAllLanes, is_own);
    if (const int own = place + __popc(lanes & (1u << lane_index()) - 1); is_own)
      args.order[own] = first + i, args.tokens[own] = (first + i) / args.k, args.experts[own] = expert,
      args.places[first + i] = own;
    place += __popc(lanes);
  }
  if (threadIdx.x == blockDim.x - 1) args.ends[expert] = place;
}

// With u = grad * weight for each choice, the gradient of a score's logarithm is u less its share of the sum of u.
template <class T>
__global__ void __launch_bounds__(32 * kWarps) route_backward(const __grid_constant__ ExqRouteBackward args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ExqRoute& route = args.route;
  const int64_t row = blockIdx.x * kWarps + warp_index();
  if (row >= route.rows) return;
  const int32_t* const choices = route.choices + row * route.k;
  auto logit_of = [&](int expert) {
    return route.logit_scale * read_float<T>(route.logits, route.logits_dtype, row * route.logits_stride + expert);
  };
  const float top = logit_of(choices[0]);
  auto score_of = [&](int expert) {
    return route.sigmoid ? 1 / (1 + expf(-logit_of(expert))) : expf(logit_of(expert) - top);
  };
  auto product_of = [&](int rank) {
    return args.weight_grads[row * route.k + rank] * route.weights[row * route.k + rank];
  };
  float total = 0, products = 0;
  for (int i = lane_index(); i < (route.normalises ? route.k : route.experts); i += 32)
    total += score_of(route.normalises ? choices[i] : i);
  for (int rank = lane_index(); rank < route.k; rank += 32) products += product_of(rank);
  const bool divides = route.normalises || !route.sigmoid;
  total = divides ? warp_reduce(total, Add()) + 1e-20f : 1, products = divides ? warp_reduce(products, Add()) : 0;

  for (int expert = lane_index(); expert < route.experts; expert += 32) {
    int rank = 0;
    while (rank < route.k && choices[rank] != expert) ++rank;
    const float score = score_of(expert), share = rank < route.k || !route.normalises ? score / total : 0;
    const float grad = ((rank < route.k ? product_of(rank) : 0) - share * products) * (route.sigmoid ? 1 - score : 1);
    static_cast<T*>(args.logit_grads)[row * route.experts + expert] = from_float<T>(route.logit_scale * grad);
    if (rank < route.k && args.scale_grads)
      args.scale_grads[row * route.experts + expert] =
          args.weight_grads[row * route.k + rank] * route.weight_scale * share;
  }
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_sort_choices(const ExqQueue* queue, const ExqSortChoices* args) {
  return launch<sort_choices>(*queue, {dim3(args->expert_count), 32 * kWarps}, *args);
}

int exq_route_backward(const ExqQueue* queue, const ExqRouteBackward* args) {
  const Grid grid{dim3(ceil_div(args->route.rows, kWarps)), 32 * kWarps};
  return with_dtype(args->route.dtype,
                    [&](auto dtype) { return launch<route_backward<decltype(dtype)>>(*queue, grid, *args); });
}
