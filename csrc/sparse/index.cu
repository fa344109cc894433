// The indexer: it stores each token's key, pools each group that the token finishes, and chooses each row's groups.
// ExqIndexPlaces describes the pages. A token writes only to its own page, so a sequence can be forked or cut anywhere.
//
// To choose, a block takes one row and one split of its finished groups. Its warps score 16 groups at a time into
// shared memory, and whenever that is full, only the best are kept. The last split to finish chooses among the best of
// all. So no memory depends on the context's length.
#include "attention/pages.cuh"
#include "attention/variant.cuh"
#include "sparse/best.cuh"
#include "sparse/choice.cuh"

namespace exq::sparse {
namespace {

using namespace attention;

constexpr int kWidth = EXQ_INDEX_HEAD_SIZE;
constexpr int kWarps = 16;
constexpr int kWarpGroups = 16;
constexpr int kFewestSplitGroups = 128;

// What one layer's indexer keeps of one sequence.
template <class T>
class Past {
 public:
  __device__ Past(const ExqIndex& args, int table) : args_(args), table_(table) {}

  __device__ T* pooled(int slot) const { return at<T>(slot, args_.places.pooled) + group_in_page(slot) * size(); }
  __device__ T* key(int slot) const { return at<T>(slot, args_.places.keys) + in_page(slot) * size(); }
  __device__ int32_t* positions(int slot) const {
    return at<int32_t>(slot, args_.places.positions) + 3 * in_page(slot);
  }
  __device__ T* angles(int slot) const {
    return at<T>(slot, args_.places.angles) + group_in_page(slot) * 2 * args_.attention.variant.pairs;
  }

 private:
  template <class V>
  __device__ V* at(int slot, int place) const {
    const ExqPages& pages = args_.attention.pages;
    return reinterpret_cast<V*>(page_of(pages, table_, slot) + place);
  }
  __device__ int size() const { return args_.attention.heads.head_size; }
  __device__ int in_page(int slot) const { return slot & (1 << args_.attention.pages.page_shift) - 1; }
  __device__ int group_in_page(int slot) const { return in_page(slot) / args_.choice.group_tokens; }

  const ExqIndex& args_;
  const int table_;
};

template <class T>
struct Angles {
  T cos[kWidth / 2], sin[kWidth / 2];

  // The block's first threads compute them, and a barrier must pass before they are read.
  __device__ void compute(const ExqAttention& args, int row) {
    const float frequency = read_frequency(args);
    compute_angles(cos, sin, args, frequency, position_of(args.variant, row, args.tokens[row].position));
  }
};

template <class T>
__device__ const T* projected(const ExqAttention& args, int64_t row, int head) {
  return static_cast<const T*>(args.heads.qkv) + (row * (args.heads.query_heads + 1) + head) * args.heads.head_size;
}

// Returns whether the token that is `back` slots before a row's is in this step too.
__device__ inline bool is_in_step(const ExqAttention& args, int row, int back) {
  return back <= row && args.tokens[row - back].table == args.tokens[row].table;
}

// One warp stores a row's token. `angles` are those of its group's first token if that is in this step.
template <class T>
__device__ void store_token(const ExqIndex& index, int row, const Angles<T>& angles) {
  const ExqAttention& args = index.attention;
  const ExqToken token = args.tokens[row];
  const Past<T> past(index, token.table);
  const int size = args.heads.head_size, pairs = args.variant.pairs, key_head = args.heads.query_heads;
  const int tokens = Groups(index.choice, token).tokens, group = index.choice.group_tokens;
  const int dimension = min(4 * lane_index(), size - 4);
  const bool has_values = 4 * lane_index() < size;

  if (has_values)
    vector_at<4>(past.key(token.slot) + dimension) = vector_at<4>(projected<T>(args, row, key_head) + dimension);
  if (const int axis = lane_index(); axis < 3)
    past.positions(token.slot)[axis] =
        axis && args.variant.spatial ? args.variant.spatial[2 * row + axis - 1] : token.position;
  if (tokens == 0) return;
  if ((tokens - 1) % group == 0) {
    T* const kept = past.angles(token.slot);
    for (int pair = lane_index(); pair < pairs; pair += 32)
      kept[pair] = angles.cos[pair], kept[pairs + pair] = angles.sin[pair];
  }
  if (tokens % group) return;

  float sums[4] = {};
#pragma unroll 4
  for (int back = group - 1; back >= 0; --back) {
    const T* key = is_in_step(args, row, back) ? projected<T>(args, row - back, key_head) : past.key(token.slot - back);
    const Vector<T, 4> values = vector_at<4>(key + dimension);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += to_float(values.at[i]);
  }
  __shared__ Vector<T, kWidth> mean;
#pragma unroll
  for (int i = 0; i < 4; ++i) mean.at[4 * lane_index() + i] = from_float<T>(sums[i] / group);
  __syncwarp();
  const T* const kept = is_in_step(args, row, group - 1) ? nullptr : past.angles(token.slot - (group - 1));
  prepare_head<kWidth>(past.pooled(token.slot), mean.at, args, kKey, 0, kept ? kept : angles.cos,
                       kept ? kept + pairs : angles.sin);
}

// A block takes one row.
template <class T>
__global__ void __launch_bounds__(kWidth / 2) store_index(const __grid_constant__ ExqIndex index) {
  let_next_kernel_start();
  const ExqAttention& args = index.attention;
  const int row = blockIdx.x;
  const ExqToken token = args.tokens[row];
  if (token.slot < 0) return wait_in_first_block();
  const int back = max(0, Groups(index.choice, token).tokens - 1) % index.choice.group_tokens;
  __shared__ Angles<T> angles;
  angles.compute(args, is_in_step(args, row, back) ? row - back : row);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp_index() == 0) store_token(index, row, angles);
}

// Scores the groups in [first, end) for one row. Groups are the A operand, and the query heads are B.
template <class T>
__device__ void score_groups(const ExqIndex& index, const ExqToken& token, const T* queries, int first, int end,
                             Candidates out) {
  const int q = lane_index() / 4, t = lane_index() % 4, size = index.attention.heads.head_size;
  const Past<T> past(index, token.table);
  auto pooled = [&](int group) {
    return past.pooled(token.first + (min(group, end - 1) + 1) * index.choice.group_tokens - 1);
  };
  auto read = [](const T* from) { return vector_at<4>(reinterpret_cast<const uint32_t*>(from)); };
  int group = first + kWarpGroups * warp_index() + q;
  const T* rows[] = {pooled(group), pooled(group + 8)};
#pragma unroll 1
  for (; group - q < end; group += kWarpGroups * kWarps) {
    Vector<uint32_t, 4> keys[2][kWidth / 32];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int chunk = 0; chunk < kWidth / 32; ++chunk)
        keys[half][chunk] = read(rows[half] + min(32 * chunk + 8 * t, size - 8));
      rows[half] = pooled(group + 8 * half + kWarpGroups * kWarps);
    }
    float products[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kWidth / 32; ++chunk) {
      const Vector<uint32_t, 4> query = read(queries + 32 * chunk + 8 * t), &low = keys[0][chunk],
                                &high = keys[1][chunk];
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        T::mma(products, {low.at[word], high.at[word], low.at[word + 1], high.at[word + 1]}, query.at[word],
               query.at[word + 1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float score = warp_reduce<4>(fmaxf(products[2 * half], 0) + fmaxf(products[2 * half + 1], 0), Add());
      const int own = group + 8 * half;
      if (t == half && own < end)
        out.scores[own - first] = __float_as_uint(fabsf(score)), out.groups[own - first] = own;
    }
  }
}

__device__ inline void copy_candidates(Candidates to, Candidates from, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to.scores[i] = from.scores[i], to.groups[i] = from.groups[i];
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 2) choose_groups(const __grid_constant__ ExqIndex index) {
  let_next_kernel_start();
  const ExqAttention& args = index.attention;
  const int row = blockIdx.x, split = blockIdx.y, wanted = index.choice.count;
  const ExqToken token = args.tokens[row];
  const int finished = Groups(index.choice, token).finished;
  const bool chooses = finished > wanted;
  const int split_groups = max(kFewestSplitGroups, int(ceil_div(finished, kWarpGroups * args.splits)) * kWarpGroups);
  const int splits = chooses ? ceil_div(finished, split_groups) : 1;
  const bool stores = !index.choice.appended && split == splits - 1;  // The last split scores the newest group.
  if (token.slot < 0 || split >= splits || !(chooses || stores)) return wait_in_first_block();
  const int first = split * split_groups, end = min(finished, first + split_groups);

  __shared__ Angles<T> angles;
  __shared__ Vector<T, kWidth + 32> queries[EXQ_INDEX_HEADS];  // padded with zeros, and against bank conflicts
  angles.compute(args, row);
  for (int i = threadIdx.x; chooses && i < EXQ_INDEX_HEADS * kWidth; i += blockDim.x)
    queries[i / kWidth].at[i % kWidth] = T{};
  if (const int group = first + threadIdx.x / 2; chooses && group < end) {
    const T* pooled = Past<T>(index, token.table).pooled(token.first + (group + 1) * index.choice.group_tokens - 1);
    prefetch_to_l2(pooled + threadIdx.x % 2 * (args.heads.head_size - 1));
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (stores && warp_index() == kWarps - 1) store_token(index, row, angles);
  if (!chooses) return;
  if (const int head = warp_index(); head < args.heads.query_heads)
    prepare_head<kWidth>(queries[head].at, projected<T>(args, row, head), args, kQuery, 0, angles.cos, angles.sin);
  __syncthreads();

  uint32_t* const shared = reinterpret_cast<uint32_t*>(dynamic_shared());
  const Candidates held{shared, shared + index.capacity};
  const Candidates best{shared + 2 * index.capacity, shared + 2 * index.capacity + wanted};
  int count = 0;
#pragma unroll 1
  for (int from = first, to; from < end; from = to) {
    to = min(end, from + index.capacity - count);
    score_groups(index, token, queries[lane_index() / 4].at, from, to, held + count);
    count += to - from;
    if (count > wanted) {
      take_best<kWarps>(held.scores, count, wanted, [&](int place, int at) {
        best.scores[place] = held.scores[at], best.groups[place] = held.groups[at];
      });
      __syncthreads();
      copy_candidates(held, best, count = wanted);
    }
    __syncthreads();
  }

  int32_t* const chosen = index.choice.groups + int64_t(row) * wanted;
  if (splits == 1) {
    for (int i = threadIdx.x; i < wanted; i += blockDim.x) chosen[i] = held.groups[i];
    return;
  }
  // Each split but the last leaves the same number, so they lie without gaps.
  const int each = min(wanted, split_groups), last = min(wanted, finished - (splits - 1) * split_groups);
  uint32_t* const scratch = index.candidates + int64_t(row) * 2 * index.row_candidates;
  const Candidates all{scratch, scratch + index.row_candidates};
  copy_candidates(all + split * each, held, count);
  if (!arrives_last(args.arrivals + row, splits)) return;
  // The groups are read afterwards, all at once, as each read takes long.
  take_best<kWarps>(all.scores, (splits - 1) * each + last, wanted,
                    [&](int place, int at) { best.groups[place] = at; });
  __syncthreads();
  for (int i = threadIdx.x; i < wanted; i += blockDim.x) chosen[i] = all.groups[best.groups[i]];
}

// A block takes one page.
__global__ void __launch_bounds__(128) transfer_pages(const __grid_constant__ ExqPageTransfer args) {
  wait_for_previous_kernel();
  const int row = blockIdx.x / args.page_count, number = blockIdx.x % args.page_count;
  char* const first = page_of(args.pages, args.sequences[row].table, number << args.pages.page_shift);
  const bool stored = reinterpret_cast<int64_t>(first) != args.pages.offset;  // A missing page has the address 0.
  uint4* const page = reinterpret_cast<uint4*>(first);
  uint4* const outside = static_cast<uint4*>(args.outside) + int64_t(blockIdx.x) * (args.bytes / 16);
  for (int i = threadIdx.x; i < args.bytes / 16; i += blockDim.x) {
    if (args.direction != EXQ_TO_PAGES) outside[i] = stored ? page[i] : uint4{};
    else if (stored) page[i] = outside[i];
  }
}

}  // namespace
}  // namespace exq::sparse

int exq_store_index(const ExqQueue* queue, const ExqIndex* args) {
  using namespace exq;
  const Grid grid{dim3(args->attention.heads.rows), sparse::kWidth / 2};
  return with_dtype(args->attention.heads.dtype,
                    [&](auto dtype) { return launch<sparse::store_index<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_choose_groups(const ExqQueue* queue, const ExqIndex* args) {
  using namespace exq;
  const ExqAttention& attention = args->attention;
  const Grid grid{dim3(attention.heads.rows, attention.splits), 32 * sparse::kWarps,
                  8 * (args->capacity + args->choice.count)};
  return with_dtype(attention.heads.dtype,
                    [&](auto dtype) { return launch<sparse::choose_groups<decltype(dtype)>>(*queue, grid, *args); });
}

int exq_transfer_pages(const ExqQueue* queue, const ExqPageTransfer* args) {
  return exq::launch<exq::sparse::transfer_pages>(*queue, {dim3(args->rows * args->page_count), 128}, *args);
}
