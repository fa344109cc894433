// Sparse attention's part of the C ABI. A sequence's tokens form groups, from its first one that is not padding. An
// indexer scores the finished groups for each query, which then attends to the best ones and to the unfinished one.
#pragma once

#include "attention/exq_attention.h"

enum ExqIndexSize {
  EXQ_INDEX_HEADS = 8,  // the most query heads of an indexer
  EXQ_INDEX_HEAD_SIZE = 128,
  EXQ_SPARSE_HEAD_SIZE = 256,  // the widest head of the attention itself
};

// A row with at most `count` finished groups attends to all of its context, and its `groups` are not written.
struct ExqChoice {
  int32_t* groups;  // [rows, count], in ascending order
  int32_t count, group_tokens;
  // 1 if an earlier kernel has stored the rows' keys, and 0 if each row is a sequence's one new token.
  int32_t appended;
};

// Where the parts of an indexer's past are, in bytes from the layer's offset in a page. A group's entry lies in the
// page of one of its tokens, and has the number slot_in_page / group_tokens.
struct ExqIndexPlaces {
  int32_t pooled;     // by a group's last token: its mean key, normalised and rotated
  int32_t keys;       // for each token: its key as it was projected
  int32_t positions;  // for each token, as int32: its position, height and width
  int32_t angles;     // by a group's first token: RoPE's cosines, then its sines
};

struct ExqIndex {
  // Its `heads` are the indexer's, whose rows hold the query heads and one key. It also gives the pages, the tokens and
  // RoPE. `splits` blocks may share a row, and count their `arrivals`, [rows].
  ExqAttention attention;
  ExqIndexPlaces places;
  ExqChoice choice;
  uint32_t* candidates;    // [rows, 2, row_candidates]: the splits' best scores, then their groups
  int32_t row_candidates;  // a multiple of 4, and at least splits * count
  int32_t capacity;        // the scores that a block holds at once; a multiple of 4, and more than count
};

struct ExqSparseAttention {
  ExqAttention attention;
  ExqChoice choice;
};

// Moves the same bytes of each page to or from a tensor of [rows, pages, bytes]. Missing pages read as zeros.
struct ExqPageTransfer {
  ExqPages pages;
  const ExqToken* sequences;  // one for each row; only `table` counts
  void* outside;
  int32_t rows, page_count, bytes, direction;  // `bytes` is a multiple of 16
};

EXQ_API int exq_store_index(const ExqQueue*, const ExqIndex*);
EXQ_API int exq_choose_groups(const ExqQueue*, const ExqIndex*);
EXQ_API int exq_attend_groups(const ExqQueue*, const ExqSparseAttention*);
EXQ_API int exq_transfer_pages(const ExqQueue*, const ExqPageTransfer*);
