// Stores each row's entry and rotates its queries. Then multiplies each head's plain query by the expansion's key rows,
// so that it can score latents directly. A task of that takes one head, one stage of the columns, and some rows.
#include "cpu/attention/heads.h"
#include "cpu/formats/format.h"
#include "cpu/latent/entries.h"

namespace exq::latent {
namespace {

constexpr int kTaskRows = 32;

void store_and_rotate(const ExqFold& args, int64_t row) {
  const ExqLatentHeads& heads = args.heads;
  const ExqToken token = args.tokens[row];
  if (token.slot < 0) return;
  const int dtype = heads.dtype, pairs = heads.rotary / 2, width = width_of(heads);
  Floats cosines[EXQ_MAX_ROTARY / kStrip], sines[EXQ_MAX_ROTARY / kStrip];
  for (int i = 0; i < pairs / kLanes; ++i)
    attention::cos_and_sin(load<Floats>(args.frequencies + i * kLanes) * float(token.position), cosines[i], sines[i]);
  const auto rotate = [&](float* to, const char* from) {
    for (int i = 0; i < pairs; i += kLanes) {
      const Floats cos = cosines[i / kLanes] * args.rope_scale, sin = sines[i / kLanes] * args.rope_scale;
      const auto [low, high] = args.reads_adjacent ? load_strip(at(from, dtype, 2 * i), dtype)
                                                   : Strip{load_floats(at(from, dtype, i), dtype),
                                                           load_floats(at(from, dtype, pairs + i), dtype)};
      const Strip turned = {low * cos - high * sin, high * cos + low * sin};
      if (args.writes_adjacent) store_strip(to + 2 * i, turned);
      else store(to + i, turned.even), store(to + pairs + i, turned.odd);
    }
  };

  float values[kMostWidth];
  for (int head = 0; head < heads.count; ++head) {
    char* const query =
        at(args.queries, dtype, row * args.queries_stride + head * (heads.plain + heads.rotary) + heads.plain);
    rotate(values, query);
    char* const to = args.folded ? at(args.folded, dtype, (row * heads.count + head) * width + heads.latent) : query;
    convert(to, dtype, values, EXQ_F32, heads.rotary);
  }
  const char* const compressed = at(args.compressed, dtype, row * args.compressed_stride);
  Norm{args.norm, args.norm_eps}.apply(values, EXQ_F32, compressed, dtype, heads.latent);
  rotate(values + heads.latent, at(compressed, dtype, heads.latent));
  const attention::PagedHead halves = halves_of(heads, args.pages, token.table);
  for (int half = 0; half < 2; ++half)
    convert(halves.key(token.slot) + half * halves.to_values(), dtype, values + half * width / 2, EXQ_F32, width / 2);
}

// One head's plain queries for some rows, and their products with one stage of its key rows.
struct Piece {
  int first_output, stage, rows;
  alignas(64) float queries[kTaskRows][EXQ_MAX_PLAIN], sums[kTaskRows][kStage];
};

// Each lane sums its own column.
void multiply_dense(const ExqFold& args, Piece& piece) {
  constexpr int kVectors = 4;
  const int dtype = args.heads.dtype, latent = args.heads.latent;
  const char* const weights = at(args.expansion.weights.parts[0].records, dtype, int64_t(piece.first_output) * latent);
  for (int row = 0; row < piece.rows; ++row) {
    for (int first = 0; first < kStage; first += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int output = 0; output < args.heads.plain; ++output) {
#pragma GCC unroll 4
        for (int i = 0; i < kVectors; ++i) {
          const int column = piece.stage * kStage + first + i * kLanes;
          const Floats own =
              column < latent ? load_floats(at(weights, dtype, output * latent + column), dtype) : Floats{};
          sums[i] = fma(own, piece.queries[row][output], sums[i]);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) store(piece.sums[row] + first + i * kLanes, sums[i]);
    }
  }
}

// Returns the sum of each of kLanes vectors, which it overwrites. Each round halves their number.
template <int Count = kLanes / 2>
EXQ_INLINE Floats sum_each(Floats* vectors) {
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i)
    vectors[i] = interleave<0>(vectors[i], vectors[i + Count]) + interleave<1>(vectors[i], vectors[i + Count]);
  if constexpr (Count == 1) return vectors[0];
  else return sum_each<Count / 2>(vectors);
}

// Packed weights come out with their outputs across the lanes, so a column's sum is reduced over them at the end.
void multiply_packed(const ExqFold& args, const Format& format, Piece& piece, Strip* unpacked) {
  const ExqWeights& weights = args.expansion.weights;
  const int strips = args.heads.plain / kStrip, spans = kStage / weights.span;
  for (int strip = 0; strip < strips; ++strip) {
    const int64_t tile = piece.first_output / kTile + strip / kStrips;
    const Record record(format, weights, weights.parts[0].records, tile, weights.stages * kStage);
    format.unpack_floats(record, strip % kStrips, piece.stage * spans, spans, unpacked + strip * kStage);
    for (int row = 0; row < piece.rows; ++row) {
      float* const query = piece.queries[row] + strip * kStrip;
      store(query, load_strip(reinterpret_cast<const char*>(query), EXQ_F32));
    }
  }
  for (int first = 0; first < kStage; first += kLanes) {
    for (int row = 0; row < piece.rows; ++row) {
      Floats sums[kLanes] = {};
      for (int strip = 0; strip < strips; ++strip) {
        const Strip query = load<Strip>(piece.queries[row] + strip * kStrip), *own = unpacked + strip * kStage + first;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) sums[i] = fma(own[i].odd, query.odd, fma(own[i].even, query.even, sums[i]));
      }
      store(piece.sums[row] + first, sum_each(sums));
    }
  }
}

void fold(Team& team, const WithFormat<ExqFold>& given) {
  const ExqFold& args = given.args;
  const ExqLatentHeads& heads = args.heads;
  const ExqExpansion& expansion = args.expansion;
  const int64_t head_rows = int64_t(args.rows) * heads.count;
  team.share(args.rows, 4 * head_rows * heads.rotary, [&](int64_t row, int) { store_and_rotate(args, row); });
  if (!args.folded) return;

  const int dtype = heads.dtype, stages = expansion.weights.stages, room = heads.plain / kStrip * kStage;
  const Scratch<Strip> unpacked(team.size() * room);
  const int64_t tasks = ceil_div(args.rows, kTaskRows) * heads.count * stages;
  team.share(tasks, head_rows * heads.plain * heads.latent, [&](int64_t task, int thread) {
    const int64_t head = task / stages % heads.count, first_row = task / stages / heads.count * kTaskRows;
    Piece piece;
    piece.first_output = first_output(heads, head), piece.stage = task % stages;
    piece.rows = least<int64_t>(kTaskRows, args.rows - first_row);
    for (int row = 0; row < piece.rows; ++row) {
      const char* query =
          at(args.queries, dtype, (first_row + row) * args.queries_stride + head * (heads.plain + heads.rotary));
      for (int i = 0; i < heads.plain; i += kLanes) {
        const Floats scales =
            expansion.output_scale ? load<Floats>(expansion.output_scale + piece.first_output + i) : splat(1);
        store(piece.queries[row] + i, load_floats(at(query, dtype, i), dtype) * scales);
      }
    }
    if (expansion.weights.bits == kDenseBits) multiply_dense(args, piece);
    else multiply_packed(args, *given.format, piece, unpacked + thread * room);
    for (int row = 0, first = piece.stage * kStage; row < piece.rows; ++row) {
      char* const to = at(args.folded, dtype, ((first_row + row) * heads.count + head) * width_of(heads));
      for (int i = 0; !expansion.order && i < kStage; i += kLanes)
        write(to, dtype, first + i, heads.latent, load<Floats>(piece.sums[row] + i));
      for (int i = 0; expansion.order && i < kStage; ++i)
        if (const int input = expansion.order[first + i]; input >= 0) write_one(to, dtype, input, piece.sums[row][i]);
    }
  });
}

}  // namespace
}  // namespace exq::latent

using namespace exq;

EXQ_API int exq_latent_fold_any(const ExqQueue* queue, const ExqFold* args, FormatOf format_of) {
  return launch<latent::fold>(*queue, WithFormat<ExqFold>{*args, format_of(&args->expansion.weights)});
}
