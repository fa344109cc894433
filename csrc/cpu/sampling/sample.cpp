// Picks a token from each row of fp32 scores: the best, or a draw under top-k, top-p and min-p, without a sort.
//
// Sampling keeps what transformers' warpers keep, ties included, and draws as torch.multinomial does, so a seed gives
// the same tokens. A task is one row. Its passes go by runs of tokens, and skip a run whose best score is too low.
#include "cpu/runtime/launch.h"
#include "cpu/sampling/rows.h"

namespace exq {
namespace {

constexpr int kRun = 128;

// Returns the k-th largest of some finite floats. It finds the bits of an integer that sorts as they do, one by one.
float kth_largest(const float* values, int count, int k) {
  const auto float_of = [](uint32_t rank) { return Floats(Words{} + (rank >> 31 ? rank & 0x7fffffff : ~rank)); };
  uint32_t found = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const Floats bound = float_of(found | bit);
    Ints reaching = {};
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) reaching -= load<Floats>(values + i) >= bound;
    int total = sum(to_floats(reaching));
    for (; i < count; ++i) total += values[i] >= bound[0];
    if (total >= k) found |= bit;
  }
  return float_of(found)[0];
}

// A row's scores, with the best of each run.
class Scores {
 public:
  Scores(const float* values, int size, float* peaks) : values(values), size(size), peaks_(peaks) {
    float top = -INFINITY;
    int top_run = 0;
    for (int first = 0; first < size && top == top; first += kRun) {
      const float peak = peaks[first / kRun] = peak_of(first);
      if (!(peak <= top)) top = peak, top_run = first;
    }
    for (best = top_run; values[best] != top && values[best] == values[best];) ++best;
  }

  // Reads kLanes scores. Those past the end are minus infinity.
  EXQ_INLINE Floats from(int first) const {
    if (first + kLanes <= size) return load<Floats>(values + first);
    return select(tokens_from(first) < size, read(values, EXQ_F32, first, size), splat(-INFINITY));
  }

  // Calls `visit(first, end)` for each run that has a finite score of `floor` or more. `visit` may raise the floor.
  template <class Visit>
  EXQ_INLINE void for_runs_from(const float& floor, Visit visit) const {
    for (int first = 0; first < size; first += kRun)
      if (const float peak = peaks_[first / kRun]; peak >= floor && peak > -INFINITY)
        visit(first, least(first + kRun, size));
  }

  // Returns the k-th best score, which is minus infinity if fewer are finite. `above` has room for a row.
  float kth_best(int k, float* above) const {
    float bound = -INFINITY;  // At least k scores reach it, and `above` has all so far that are greater.
    int count = 0;
    const auto keep = [&](const float* scores, int length) {
      for (int i = 0; i < length; ++i) {
        const float score = above[count] = scores[i];
        count += score > bound;
      }
    };
    for_runs_from(-INFINITY, [&](int first, int) { keep(peaks_ + first / kRun, 1); });
    if (count >= k) bound = kth_largest(above, count, k);
    count = 0;
    for_runs_from(bound, [&](int first, int end) {
      keep(values + first, end - first);
      if (const int length = count; length / 2 >= k + int64_t(kRun))
        bound = kth_largest(above, length, k), count = 0, keep(above, length);
    });
    return count >= k ? kth_largest(above, count, k) : bound;
  }

  const float* const values;
  const int size;
  int best;  // As in torch.argmax, the first of equals wins, and a NaN beats all.

 private:
  // Returns a run's best score, or NaN if it has one.
  float peak_of(int first) const {
    Floats peaks = splat(-INFINITY);
    Ints nans = {};
#pragma GCC unroll 8
    for (int i = 0; i < kRun; i += kLanes) {
      const Floats scores = from(first + i);
      peaks = max(peaks, scores), nans |= scores != scores;
    }
    const float peak = largest(select(nans, splat(INFINITY), peaks));
    return peak == INFINITY && sum(to_floats(nans)) ? NAN : peak;
  }

  const float* const peaks_;
};

struct Tally {
  double mass = 0;
  int winner = kNoToken;
};

// Among the scores from `floor` on, in the order of a stable sort, tallies the mass up to the token `last` and finds the
// best draw above it. With no such token, both are of all tokens.
template <class Row>
Tally tally_draws(const Row& row, const Scores& scores, float floor, int last) {
  const float top = scores.values[scores.best], last_score = last == kNoToken ? -INFINITY : scores.values[last];
  Tally tally;
  float best = -1;
  scores.for_runs_from(floor, [&](int first, int end) EXQ_INLINED {
    Floats masses = {};
    for (; first < end; first += kLanes) {
      const Floats own = scores.from(first), odds = select(own >= floor, exp(own - top), Floats{});
      const Ints is_above = (own > last_score) | ((own == last_score) & (tokens_from(first) > last));
      masses += last == kNoToken ? odds : select(is_above, Floats{}, odds);
      const Ints may_win = is_above & (odds > 0.f) & (odds >= row.filters.min_p);
      if (!sum(to_floats(may_win))) continue;
      const Floats hopes = select(may_win, odds / row.least_noise(first), splat(-1));
      if (largest(hopes) <= best) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (hopes[lane] <= best) continue;
        if (const float drawn = odds[lane] / row.noise(first + lane); drawn > best)
          best = drawn, tally.winner = first + lane;
      }
    }
    tally.mass += sum(masses);
  });
  return tally;
}

// Top-p keeps the sorted tokens from some place on. So the best draw of all stands if the mass up to it is more than
// top-p drops, and otherwise the winner lies above it. Few passes are needed, whatever the scores.
template <class Row>
int draw(const Row& row, const Scores& scores) {
  const float top = scores.values[scores.best];
  if (!(fabsf(top) < INFINITY)) return kNoToken;
  const int top_k = row.filters.top_k;
  const float floor = top_k ? scores.kth_best(top_k, reinterpret_cast<float*>(row.args.candidates + row.row * scores.size))
                            : -INFINITY;
  double dropped = 0;
  for (int winner = kNoToken;;) {
    const Tally tally = tally_draws(row, scores, floor, winner);
    if (winner == kNoToken) dropped = tally.mass * row.filters.dropped_mass;
    else if (tally.mass > dropped || tally.winner == kNoToken) return winner;  // The best token always stays.
    winner = tally.winner;
    if (winner == kNoToken || exp(splat(scores.values[winner] - top))[0] > dropped) return winner;
  }
}

template <class Row>
void pick(Team& team, const typename Row::Arguments& args) {
  const int64_t runs = ceil_div(args.vocabulary, kRun);
  const Scratch<float> peaks(team.size() * runs);
  team.share(args.rows, int64_t(args.rows) * args.vocabulary, [&](int64_t index, int thread) {
    const Row row{args, index};
    row.adjust();
    const Scores scores(row.scores, args.vocabulary, peaks + thread * runs);
    row.finish(row.is_greedy ? scores.best : draw(row, scores));
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_sample(const ExqQueue* queue, const ExqSample* args) { return launch<pick<TorchRow>>(*queue, *args); }
int exq_sample_rows(const ExqQueue* queue, const ExqSampleRows* args) { return launch<pick<OwnRow>>(*queue, *args); }
