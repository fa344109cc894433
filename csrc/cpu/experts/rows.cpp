// The passes around the experts' matmuls. `gather` copies each choice's row, in its expert's act-order if there is one,
// and `combine` adds up each token's weighted results. The other two prepare the adapters.
#include "cpu/experts/terms.h"

namespace exq::experts {
namespace {

void gather(Team& team, const ExqExpertGather& args) {
  const int dtype = args.input.dtype, size = size_of(dtype);
  const int64_t columns = args.columns;
  team.share(args.choices.count, args.choices.count * columns, [&](int64_t place, int) {
    const int choice = args.sorts ? args.choices.sorted[place] : place, expert = expert_of(args.choices, choice);
    const char* const x = row_of(args.input, choice);
    char* const out = at(args.out, dtype, place * columns);
    if (!args.order) return void(memcpy(out, x, columns * size));
    if (expert < 0) return;
    const int32_t* const order = args.order + expert * 2 * columns;
    const auto reorder = [&](auto zero) {
      for (int i = 0; i < columns; ++i)
        store(out + i * size, order[i] < 0 ? zero : load<decltype(zero)>(x + order[i] * size));
    };
    dtype == EXQ_F32 ? reorder(uint32_t()) : reorder(uint16_t());
  });
}

// It adds in the order of the choices.
void combine(Team& team, const ExqCombine& args) {
  const int dtype = args.dtype, width = args.width;
  const Scratch<float> scratch(int64_t(team.size()) * (width + kLanes));
  team.share(args.choices.count / args.k, int64_t(args.choices.count) * width, [&](int64_t token, int thread) {
    float* const sums = scratch + int64_t(thread) * (width + kLanes);
    memset(sums, 0, (width + kLanes) * sizeof(float));
    const auto add = [&](float weight, const void* row) {
      for (int i = 0; i < width; i += kLanes)
        store(sums + i, fma(read(row, dtype, i, width), weight, load<Floats>(sums + i)));
    };
    for (int64_t choice = token * args.k; choice < (token + 1) * args.k; ++choice) {
      if (expert_of(args.choices, choice) < 0) continue;
      const int64_t row = args.places ? args.places[choice] : choice;
      add(args.weights ? args.weights[choice] : 1, at(args.results, dtype, row * args.results_stride));
    }
    if (const void* gate = args.shared_gate; args.shared) {
      const float logit = gate ? read_one(gate, args.shared_gate_dtype, token * args.shared_gate_stride) : INFINITY;
      add(sigmoid(splat(logit))[0], at(args.shared, dtype, token * width));
    }
    if (args.residual) add(1, at(args.residual, dtype, token * width));
    convert(at(args.out, dtype, token * width), dtype, sums, EXQ_F32, width);
  });
}

void shrink_choices(Team& team, const ExqExpertShrink& args) {
  const ExqChoices& choices = args.choices;
  shrink(
      team, args.term, args.input.inputs, args.input.dtype, choices.batch_count, choices.count,
      [&](int number) { return batch_at(choices, number); },
      [&](int place) { return row_of(args.input, args.is_sorted ? place : choice_at(choices, place)); });
}

// A task transposes a few of B's rows, which stay in the cache while it goes through the experts.
void copy_factor(Team& team, const ExqFactorCopy& args) {
  constexpr int kRows = 64;
  team.share(ceil_div(args.size, kRows), int64_t(args.size) * args.experts, [&](int64_t task, int) {
    const int64_t first = task * kRows, count = least<int64_t>(kRows, args.size - first);
    for (int64_t expert = 0; expert < args.experts; ++expert) {
      float column[kRows];
      const char* const from = at(args.b, args.b_dtype, first * args.experts + expert);
      read_factor(column, args.b_dtype, from, args.b_dtype, args.experts, count);
      convert(at(args.copy, args.dtype, expert * args.size + first), args.dtype, column, EXQ_F32, count);
    }
  });
}

}  // namespace
}  // namespace exq::experts

using namespace exq;
using namespace exq::experts;

int exq_expert_gather(const ExqQueue* queue, const ExqExpertGather* args) { return launch<gather>(*queue, *args); }
int exq_combine(const ExqQueue* queue, const ExqCombine* args) { return launch<combine>(*queue, *args); }
int exq_copy_factor(const ExqQueue* queue, const ExqFactorCopy* args) { return launch<copy_factor>(*queue, *args); }

int exq_expert_shrink(const ExqQueue* queue, const ExqExpertShrink* args) {
  return launch<shrink_choices>(*queue, *args);
}
