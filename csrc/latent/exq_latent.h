// Latent attention's part of the C ABI.
//
// A token's entry in the pages is its latent and then its rotary key. ExqPages holds it as one kv head, whose key is
// the entry's first half and whose value is the second. The expansion is the linear that maps a latent to each head's
// plain key and then its value. A step folds its key rows into the queries, attends on the entries, and unfolds the
// sums of latents through its value rows.
#pragma once

#include "attention/exq_attention.h"
#include "matmul/exq_matmul.h"

enum ExqLatentSize {
  EXQ_MAX_LATENT = 512,
  EXQ_MAX_ROTARY = 64,
  EXQ_MAX_PLAIN = 192,
  EXQ_LATENT_KEYS = 32,       // keys in a buffer of the attention kernel
  EXQ_LATENT_STAGES = 8,      // the most stages of a packed expansion
  EXQ_UNFOLDED_ROWS = 256,    // the most rows of one block that unfolds
  EXQ_UNFOLDED_OUTPUTS = 64,  // the outputs of such a block
};

// All sizes are multiples of 32. A query has `plain` values, and then `rotary` ones.
struct ExqLatentHeads {
  int32_t count, latent, plain, rotary, value, dtype;
};

// A dense expansion has 16 bits, and its `span` is the length of a row.
struct ExqExpansion {
  ExqWeights weights;
  const int32_t* order;       // optional: each column's input, or -1
  const float* output_scale;  // optional; 16-byte aligned
  int32_t is_float;           // whether the codes are floats
  int32_t is_scratch;         // whether an earlier kernel of this step writes the weights
};

// Normalises, rotates and stores each row's entry, and rotates and folds its queries.
struct ExqFold {
  ExqLatentHeads heads;
  ExqExpansion expansion;
  ExqPages pages;
  const ExqToken* tokens;
  const float* frequencies;
  void* queries;           // rows are 16-byte aligned, like those of the next
  const void* compressed;  // each row's latent and rotary key, before the norm and RoPE
  const void* norm;
  void* folded;  // [rows, heads, latent + rotary], interleaved. If null, queries are only rotated, in place
  int64_t queries_stride, compressed_stride;
  int32_t rows, block_rows;
  int32_t reads_adjacent;   // RoPE pairs 2i with 2i + 1, and not i with i + rotary / 2
  int32_t writes_adjacent;  // the same for where it puts the rotated pairs
  float norm_eps, rope_scale;
};

// The softmax-weighted means of latents. A tile without splits has its tokens' own rows. Split s of another has
// `tile_tokens` rows from `step_rows + (partial + s) * tile_tokens` on.
struct ExqLatentMeans {
  void* means;    // [rows, heads, latent], interleaved; zeros for a query that has no key
  float* totals;  // [rows, heads]: log2 of each mean's total weight
  const ExqQueryTile* tiles;
  const int32_t* tile_count;
  int32_t step_rows, tile_tokens;
};

struct ExqLatentAttention {
  ExqLatentHeads heads;
  ExqPages pages;
  ExqLatentMeans means;
  const void* folded;
  int32_t blocks;                       // blocks that share the tiles
  int32_t block_queries, query_blocks;  // 32 or 64, and how many blocks share a tile's queries
  int32_t shared_bytes;                 // the most that a block may have
  float score_scale;
};

// Merges the splits of rows [first_row, first_row + rows), and multiplies by the expansion's value rows.
struct ExqUnfold {
  ExqLatentHeads heads;
  ExqExpansion expansion;
  ExqLatentMeans means;
  void* out;     // [rows, heads, value], from `first_row` on; a row in no tile gets only the bias
  void* merged;  // optional: receives the merged means, [rows, heads, latent], interleaved
  int32_t first_row, rows, block_rows;
};

// Adds the expansion's adapters to folded queries, or to the heads' outputs.
struct ExqAdaptLatent {
  ExqLatentHeads heads;
  ExqLowRank low_rank;  // Only its first part and its mix count. Without a mix, the `only` LoRA may have a bias
  const void* from;     // the queries, or the merged means
  void* to;             // the folded queries, or the outputs
  int64_t from_stride;
  int32_t rows, to_outputs;
};

EXQ_API int exq_latent_fold(const ExqQueue*, const ExqFold*);
EXQ_API int exq_latent_attend(const ExqQueue*, const ExqLatentAttention*);
EXQ_API int exq_latent_unfold(const ExqQueue*, const ExqUnfold*);
EXQ_API int exq_latent_adapt(const ExqQueue*, const ExqAdaptLatent*);
