// Attention for each row on its chosen groups and its unfinished one. It is the decode kernel of attention/, on a
// context that lists those tokens one after another. So the tokens of a key block are not adjacent, and each has its
// own address.
#include "attention/decode_unquantized.cuh"
#include "sparse/choice.cuh"

namespace exq::sparse {
namespace {

using namespace attention;

// One slice of a key block. It has the interface of decode::AdjacentTokens.
template <class T>
struct ScatteredTokens {
  const T *keys[2], *values[4];

  __device__ __forceinline__ const T* key(int half, int dimension) const { return keys[half] + dimension; }
  __device__ __forceinline__ const T* value(int i, int dimension) const { return values[i] + dimension; }
};

// It has the interface of decode::WholeContext.
struct ChosenContext {
  const ExqChoice& choice;

  __device__ bool is_appended() const { return choice.appended; }

  __device__ ExqToken counted(const ExqToken& newest) const {
    const Groups groups(choice, newest);
    const int skipped = max(0, groups.finished - choice.count) * choice.group_tokens;
    return {newest.table, groups.tokens - skipped - 1, 0, newest.position};
  }

  // A look-up waits for two reads in turn, so a warp looks up several key blocks at once, into shared memory.
  template <class T, int Step, bool>
  class Walk {
   public:
    __device__ Walk(const ChosenContext& context, const ExqToken& newest, const PagedHead& head, int first, int end)
        : choice_(context.choice),
          head_(head),
          first_(first),
          end_(end),
          first_slot_(newest.first),
          finished_(Groups(choice_, newest).finished) {
      if (!has_chosen()) look_up(0);
    }

    __device__ __forceinline__ void start() {
      if (has_chosen()) look_up(0);
    }

    __device__ __forceinline__ ScatteredTokens<T> enter(int number, int, int, int, int slice_first, const char*) {
      if (number % kAtOnce == 0 && number > 0) look_up(number);
      const T* const* keys = addresses() + number % kAtOnce * kTokens;
      ScatteredTokens<T> tokens;
#pragma unroll
      for (int half = 0; half < 2; ++half) tokens.keys[half] = keys[8 * half + lane_index() / 4] + slice_first;
#pragma unroll
      for (int i = 0; i < 4; ++i) tokens.values[i] = keys[summed_token(i)] + (slice_first + head_.to_values() / 2);
      return tokens;
    }

   private:
    static constexpr int kAtOnce = 8, kEach = kAtOnce * kTokens / 32;

    static __device__ const T** addresses() {
      __shared__ const T* of_warp[kWarps][kAtOnce * kTokens];
      return of_warp[warp_index()];
    }

    __device__ bool has_chosen() const { return finished_ > choice_.count; }

    // Tokens past the end repeat the last one.
    __device__ __forceinline__ void look_up(int number) const {
      const int32_t* const chosen = choice_.groups + int64_t(blockIdx.y) * choice_.count;
      int tokens[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        tokens[i] = min(first_ + (number + 2 * i + lane_index() / kTokens) * Step + lane_index() % kTokens, end_ - 1);
      if (has_chosen()) {
#pragma unroll
        for (int& token : tokens) {
          const int place = token / choice_.group_tokens, group = chosen[min(place, choice_.count - 1)];
          token += ((place < choice_.count ? group : finished_) - place) * choice_.group_tokens;
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        addresses()[32 * i + lane_index()] = reinterpret_cast<const T*>(head_.key(first_slot_ + tokens[i]));
      __syncwarp();
    }

    const ExqChoice& choice_;
    const PagedHead head_;
    const int first_, end_, first_slot_, finished_;
  };
};

// Padding before a sequence's tokens has no key.
template <class T>
__device__ void zero_padding(const ExqAttention& args) {
  const ExqToken token = args.tokens[blockIdx.y];
  if (token.slot < 0 || token.slot >= token.first || blockIdx.x + blockIdx.z > 0) return;
  wait_for_previous_kernel();
  const int width = args.heads.query_heads * args.heads.head_size;
  T* const out = static_cast<T*>(args.out) + int64_t(blockIdx.y) * width;
  for (int at = 8 * threadIdx.x; at < width; at += 8 * blockDim.x) vector_at<8>(out + at) = {};
}

template <class T, int Width>
__global__ void __launch_bounds__(32 * kWarps, 2) attend_groups(const __grid_constant__ ExqSparseAttention args) {
  decode::attend_row<T, Width, true>(args.attention, ChosenContext{args.choice});
  zero_padding<T>(args.attention);
  wait_in_first_block();
}

}  // namespace
}  // namespace exq::sparse

int exq_attend_groups(const ExqQueue* queue, const ExqSparseAttention* args) {
  using namespace exq;
  return attention::with_width<128, EXQ_SPARSE_HEAD_SIZE>(args->attention.heads, [&](auto dtype, auto width) {
    return launch<sparse::attend_groups<decltype(dtype), decltype(width)::value>>(
        *queue, attention::grid_for(args->attention), *args);
  });
}
