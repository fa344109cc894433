// Routing. `score` computes the router's logits, which stay in fp32, and `route` turns a token's logits into its
// experts and their weights. `batch_choices` sorts all tokens' choices by expert and cuts them into batches.
#include "cpu/experts/terms.h"
#include "cpu/formats/format.h"

namespace exq::experts {
namespace {

constexpr int kMost = EXQ_MAX_EXPERTS;

// A task is one tile of the router's weight, for some rows. The last tile's also computes the gate's logits.
void score(Team& team, const ExqScore& args) {
  constexpr int kTaskRows = 24;
  const int dtype = args.dtype, inputs = args.inputs;
  if (args.norm) Norm::of(args).apply(args.normed, dtype, args.x, dtype, inputs);
  const auto row_at = [&](int64_t row) { return at(args.norm ? args.normed : args.x, dtype, row * args.x_stride); };

  const Format dense = {};
  ExqWeights weights = {};
  weights.stages = ceil_div(inputs, kStage), weights.bits = kDenseBits, weights.span = kStage;
  const int64_t tiles = ceil_div(args.experts, kTile), columns = weights.stages * kStage;
  const int64_t room = least(kTaskRows, args.rows) * Block(dense, weights, inputs, dtype, 0).row_bytes();
  const Scratch<char> staged(team.size() * room);
  const Scratch<float> values(team.size() * columns);
  const int64_t operations = int64_t(args.rows) * args.experts * inputs;
  team.share(ceil_div(args.rows, kTaskRows) * tiles, operations, [&](int64_t task, int thread) {
    const int tile = task % tiles, first_row = task / tiles * kTaskRows, rows = least(kTaskRows, args.rows - first_row);
    const Block block(dense, weights, inputs, args.weight_dtype, rows, staged + thread * room);
    float* const x = values + thread * columns;
    const auto out = [&](int64_t row) { return args.out + (first_row + row) * (args.experts + 1); };
    for (int row = 0; row < rows; ++row) {
      convert(x, EXQ_F32, row_at(first_row + row), dtype, inputs);
      if (args.gate && tile == tiles - 1) out(row)[args.experts] = dot(args.gate, dtype, x, inputs);
      block.stage(row, x);
    }
    TileSums sums[kTaskRows];
    block.multiply(args.weight, tile, args.experts, sums);
    for (int i = 0, expert = tile * kTile; i < kTile; i += kLanes, expert += kLanes) {
      const Floats biases = args.bias ? read(args.bias, args.bias_dtype, expert, args.experts) : Floats{};
      for (int row = 0; row < rows; ++row)
        write(out(row), EXQ_F32, expert, args.experts, load<Floats>(sums[row].at + i) + biases);
    }
  });

  const auto batch_at = [&](int number) {
    return ExqExpertBatch{0, number * kTaskRows, least(kTaskRows, args.rows - number * kTaskRows)};
  };
  for (const ExqExpertTerm& term : args.terms)
    if (term.rank) shrink(team, term, inputs, dtype, ceil_div(args.rows, kTaskRows), args.rows, batch_at, row_at);
}

// Writes the places of the `wanted` greatest values, from the greatest down. Of equals, the first wins. Values are
// compared as integers, which orders even NaNs.
void find_best(const float* values, int count, int wanted, int32_t* places) {
  int32_t keys[kMost];
  for (int own = 0; own < count; ++own) {
    const float value = values[own] + 0.0f;
    const int32_t bits = load<int32_t>(&value), key = bits ^ (bits >> 31 & 0x7fffffff);
    if (own >= wanted && key <= keys[wanted - 1]) continue;
    int rank = least(own, wanted - 1);
    for (; rank && keys[rank - 1] < key; --rank) keys[rank] = keys[rank - 1], places[rank] = places[rank - 1];
    keys[rank] = key, places[rank] = own;
  }
}

// Sets the preferences of all experts outside the best groups to minus infinity.
void drop_groups(const ExqRoute& args, float* preferences) {
  const int size = args.experts / args.groups;
  float scores[kMost];
  for (int group = 0; group < args.groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; i < size; ++i) {
      const float value = preferences[group * size + i];
      second = most(second, least(value, best)), best = most(best, value);
    }
    scores[group] = args.sigmoid ? best + second : best;
  }
  int32_t order[kMost];
  find_best(scores, args.groups, args.groups, order);
  for (int rank = args.kept_groups; rank < args.groups; ++rank)
    for (int i = 0; i < size; ++i) preferences[order[rank] * size + i] = -INFINITY;
}

void route_token(const ExqRoute& args, int64_t row) {
  const int count = args.experts, k = args.k;
  alignas(64) float scores[kMost], preferences[kMost];  // A score is a sigmoid, or a logit until the choice is made.
  const char* const logits = at(args.logits, args.logits_dtype, row * args.logits_stride);
  for (int i = 0; i < count; i += kLanes) store(scores + i, read(logits, args.logits_dtype, i, count));
  for (int first = 0; args.terms[0].rank && first < count; first += kTermOutputs)
    add_terms(args.terms, args.dtype, {0, int(row), 1}, first, 1, least(kTermOutputs, count - first), scores + first);
  for (int i = 0; i < count; i += kLanes) {
    const Floats scaled = load<Floats>(scores + i) * args.logit_scale, own = args.sigmoid ? sigmoid(scaled) : scaled;
    store(scores + i, own);
    store(preferences + i, args.preferences ? own + read(args.preferences, args.preferences_dtype, i, count) : own);
  }
  if (args.kept_groups < args.groups) drop_groups(args, preferences);
  int32_t* const choices = args.choices + row * k;
  find_best(preferences, count, k, choices);

  if (!args.sigmoid) {
    const float top = scores[choices[0]];
    for (int i = 0; i < count; i += kLanes) store(scores + i, exp(load<Floats>(scores + i) - top));
  }
  float total = 1;
  if (args.normalises || !args.sigmoid) {
    total = 1e-20f;
    for (int i = 0; i < (args.normalises ? k : count); ++i) total += scores[args.normalises ? choices[i] : i];
  }
  const bool is_filler = args.slots && args.slots[row * args.slots_stride] < 0;
  for (int rank = 0; rank < k; ++rank) {
    const float scale = args.expert_scales ? read_one(args.expert_scales, args.expert_scales_dtype, choices[rank]) : 1;
    args.weights[row * k + rank] = scores[choices[rank]] / total * scale * args.weight_scale;
    if (is_filler) choices[rank] = -1;
  }
}

void route(Team& team, const ExqRoute& args) {
  team.share(args.rows, int64_t(16) * args.rows * args.experts, [&](int64_t row, int) { route_token(args, row); });
}

// This is a counting sort.
void batch_choices(Team&, const ExqChoices& args) {
  int places[kMost + 1];  // The last in use is for the choices of no expert.
  memset(places, 0, (args.expert_count + 1) * sizeof(int));
  const auto place_of = [&](int choice) -> int& {
    const int expert = expert_of(args, choice);
    return places[expert < 0 ? args.expert_count : expert];
  };
  for (int choice = 0; choice < args.count; ++choice) ++place_of(choice);
  int place = 0, batch = 0;
  for (int expert = 0; expert < args.expert_count; ++expert) {
    const int count = places[expert];
    for (int done = 0; done < count; done += args.batch_rows)
      args.batches[batch++] = {expert, place + done, least(args.batch_rows, count - done)};
    places[expert] = place, place += count;
  }
  places[args.expert_count] = place;
  while (batch < args.batch_count) args.batches[batch++] = {};
  for (int choice = 0; choice < args.count; ++choice) args.sorted[place_of(choice)++] = choice;
}

}  // namespace
}  // namespace exq::experts

using namespace exq;
using namespace exq::experts;

int exq_score(const ExqQueue* queue, const ExqScore* args) { return launch<score>(*queue, *args); }
int exq_route(const ExqQueue* queue, const ExqRoute* args) { return launch<route>(*queue, *args); }
int exq_batch_choices(const ExqQueue* queue, const ExqChoices* args) { return launch<batch_choices>(*queue, *args); }
