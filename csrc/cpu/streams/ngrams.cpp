// Qwen4's n-gram layer, around its table and its projections.
#include "cpu/recurrent/window.h"
#include "streams/exq_streams.h"

namespace exq {
namespace {

// Each length of n-gram hashes one more token than the last. An end token hides all that came before it.
void find_rows(Team& team, const ExqNgramRows& args) {
  const int kept = args.size - 1, heads = kept * args.heads;
  team.share(args.rows, 16 * int64_t(args.rows) * heads, [&](int64_t row, int) {
    const ExqStateToken& token = args.tokens[row];
    int64_t* const out = args.out + row * heads;
    if (token.index < 0) return void(memset(out, 0xff, heads * sizeof *out));
    const auto id_of = [&](int back) {
      if (back > token.index)
        return token.earlier ? load<int64_t>(token.earlier + args.offset + 8 * (kept - back + token.index))
                             : args.end_token;
      if (args.tokens[row - back].is_padding) return args.end_token;
      return load<int64_t>(static_cast<const char*>(args.ids) + 8 * (row - back) * args.ids_stride);
    };
    uint64_t hash = uint64_t(id_of(0)) * uint64_t(args.multipliers[0]);
    int64_t id = 0;
    for (int back = 1; back <= kept; ++back) {
      if (back == 1 || id != args.end_token) id = id_of(back);
      hash ^= uint64_t(id) * uint64_t(args.multipliers[back]);
      for (int head = (back - 1) * args.heads; head < back * args.heads; ++head)
        out[head] = args.firsts[head] + (int64_t(hash) % args.moduli[head] + args.moduli[head]) % args.moduli[head];
    }
    for (int i = 0; token.later && i < kept; ++i) store(token.later + args.offset + 8 * i, id_of(kept - 1 - i));
  });
}

// Gates the value into one stream of one row, and writes the convolution's inputs.
void gate(const ExqNgrams& args, int64_t stream) {
  const int dtype = args.dtype, width = args.width;
  const int64_t row = stream / args.count, first = stream % args.count * width, size = width * size_of(dtype);
  const char* query = at(args.values, dtype, row * args.values_stride + first);
  const char* keys = at(args.projected, dtype, row * (args.count + 1) * width);
  const char *key = at(keys, dtype, first), *value = at(keys, dtype, args.count * width);
  char *const out = at(args.out, dtype, stream * width), *const inputs = at(args.inputs, dtype, stream * width);
  if (args.tokens[row].is_padding) return memcpy(out, query, size), void(memset(inputs, 0, size));

  const auto gained = [&](const char* values, const void* norm, int i) {
    return read(values, dtype, i, width) * (1 + read(at(norm, dtype, first), dtype, i, width));
  };
  Floats products = {}, squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = read(value, dtype, i, width);
    products = fma(gained(query, args.query_norm, i), gained(key, args.key_norm, i), products);
    squares = fma(values, values, squares);
  }
  const float score = sum(products) * inverse_rms(query, dtype, width, args.norm_eps) *
                      inverse_rms(key, dtype, width, args.norm_eps) / sqrtf(width);
  const float share = 1 / (1 + expf(sqrtf(fmaxf(fabsf(score), 1e-6f)) * ((score < 0) - (score > 0))));
  const float scale = share / sqrtf(share * share * sum(squares) / width + args.norm_eps);
  for (int i = 0; i < width; i += kLanes) {
    write(inputs, dtype, i, width, gained(value, args.output_norm, i) * scale);
    write(out, dtype, i, width, fma(read(value, dtype, i, width), share, read(query, dtype, i, width)));
  }
}

void add_ngrams(Team& team, const ExqNgrams& args) {
  const int dtype = args.dtype, channels = args.count * args.width;
  const int64_t values = int64_t(args.rows) * channels;
  team.share(int64_t(args.rows) * args.count, 4 * values, [&](int64_t stream, int) { gate(args, stream); });
  const int kept = (args.taps - 1) * args.dilation;
  const Window window{args.tokens, args.filters, args.offset, dtype, args.taps, kept, args.dilation};
  team.share(Run::count(args.rows, channels), 16 * values, [&](int64_t task, int) {
    const Run run = Run::of(task, args.rows, channels);
    const auto own = [&](void* tensor, int64_t row) { return at(tensor, dtype, row * channels + run.channel); };
    const auto input = [&](int row, int i) { return read(own(args.inputs, row), dtype, i, run.size); };
    window.convolve(run, input, [&](int row, const float* sums) {
      char* const out = own(args.out, row);
      for (int i = 0; i < run.size; i += kLanes)
        write(out, dtype, i, run.size, read(out, dtype, i, run.size) + silu(load<Floats>(sums + i)));
    });
  });
}

}  // namespace
}  // namespace exq

using namespace exq;

int exq_ngram_rows(const ExqQueue* queue, const ExqNgramRows* args) { return launch<find_rows>(*queue, *args); }
int exq_add_ngrams(const ExqQueue* queue, const ExqNgrams* args) { return launch<add_ngrams>(*queue, *args); }
