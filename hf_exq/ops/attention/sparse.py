"""Sparse attention: an indexer chooses groups of tokens for each query, which attends to those alone."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops.attention import paged
from hf_exq.ops.attention.paged import UNQUANTIZED, Heads, KvShape, Tokens, Variant
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import ceil_div

MAX_HEADS, MAX_SIZE = abi.CONSTANTS["INDEX_HEADS"], abi.CONSTANTS["INDEX_HEAD_SIZE"]
MAX_ATTENTION_SIZE = abi.CONSTANTS["SPARSE_HEAD_SIZE"]
MAX_CHOSEN = 2048  # With more groups, a block's scores would not fit the shared memory of every card.
HELD_SCORES = 4096
MOST_SPLITS = 64  # The last split of a row to finish reads the best scores of all.
AXES = 3  # a token's position, height and width
_TEMPORARY_PAGE_SHIFT = 5


class IndexPlaces(NamedTuple):
    """The byte offsets of an indexer's past in a page. ExqIndexPlaces explains each."""

    pooled: int
    keys: int
    positions: int
    angles: int
    end: int


class IndexedShape(NamedTuple):
    """Keys and values, followed in each page by what an indexer keeps."""

    kv_heads: int
    size: int
    index_size: int
    group: int
    pairs: int  # the pairs that RoPE rotates
    window: None = None
    is_shared: bool = False

    def places(self, tokens: int, dtype: torch.dtype) -> IndexPlaces:
        groups, key_bytes = ceil_div(tokens, self.group), self.index_size * dtype.itemsize
        first = KvShape(self.kv_heads, self.size).page_bytes(tokens, UNQUANTIZED, dtype)
        sizes = groups * key_bytes, tokens * key_bytes, 4 * tokens * AXES, 2 * groups * self.pairs * dtype.itemsize
        *starts, end = itertools.accumulate((first, *sizes))
        return IndexPlaces._make([*starts, 128 * ceil_div(end, 128)])

    def page_bytes(self, tokens: int, bits: int, dtype: torch.dtype) -> int:
        if bits != UNQUANTIZED:
            raise ValueError(f"Sparse attention cannot read a KV cache of {bits} bits. Use the default of 16.")
        return self.places(tokens, dtype).end


class Indexer(NamedTuple):
    """Scores a group by the sum over `heads` of relu(query . key), where the key is the mean of the group's.

    A row of its projection holds the query heads, then one key. It takes RoPE and its norms' offset from the attention.
    """

    heads: int
    size: int
    budget: int  # the tokens in a query's chosen groups
    group: int  # the tokens in a group
    query_norm: torch.Tensor
    key_norm: torch.Tensor
    norm_eps: float

    @property
    def chosen(self) -> int:
        return self.budget // self.group

    @property
    def dense_tokens(self) -> int:
        """The longest context, with the query's own token, of which nothing is left out."""
        return self.budget + self.group - 1

    def cached_with(self, heads: Heads) -> IndexedShape:
        return IndexedShape(heads.kv_heads, heads.size, self.size, self.group, heads.variant.pairs or heads.size // 2)


def _describe(projected: torch.Tensor, indexer: Indexer, heads: Heads, pages: Any, step: Tokens) -> Any:
    shape = indexer.cached_with(heads)
    own = heads._replace(
        query_heads=indexer.heads,
        size=indexer.size,
        query_norm=indexer.query_norm,
        key_norm=indexer.key_norm,
        norm_eps=indexer.norm_eps,
        variant=Variant(shape.pairs, norm_offset=heads.variant.norm_offset),
    )
    places = abi.IndexPlaces(*shape.places(1 << pages.page_shift, projected.dtype)[:-1])
    return abi.Index(
        paged.describe(projected, own, pages, step), places, abi.Choice(None, indexer.chosen, indexer.group)
    )


def choose(
    queue: Queue, projected: torch.Tensor, indexer: Indexer, heads: Heads, pages: Any, step: Tokens, decodes: bool
) -> torch.Tensor:
    """Stores the rows' keys for the indexer, and returns each row's best groups as ExqChoice describes them.

    Of groups with equal scores, the earlier wins. If it `decodes`, each row is the one new token of its sequence.
    """
    rows, arguments = len(projected), _describe(projected, indexer, heads, pages, step)
    splits = max(1, min(MOST_SPLITS, 2 * queue.library.limits.multiprocessors // rows))
    groups = queue.empty((rows, indexer.chosen), torch.int32)
    arguments.choice.groups, arguments.choice.appended = groups.data_ptr(), not decodes
    arguments.attention.splits, arguments.capacity = splits, HELD_SCORES
    if splits > 1:
        arguments.row_candidates = 4 * ceil_div(splits * indexer.chosen, 4)
        candidates, arrivals = queue.empty((rows, 2, arguments.row_candidates), torch.int32), queue.counters(rows)
        arguments.candidates, arguments.attention.arrivals = candidates.data_ptr(), arrivals.data_ptr()
    if not decodes:
        queue.run("exq_store_index", arguments)
    queue.run("exq_choose_groups", arguments)
    return groups


class Rope(NamedTuple):
    """RoPE for rows that are not a step of the engine."""

    positions: torch.Tensor  # [rows], or [3, rows] with each token's height and width
    frequencies: torch.Tensor  # one for each pair
    scale: float


@contextlib.contextmanager
def _whole_sequences(
    queue: Queue, lengths: Sequence[int], firsts: Sequence[int], page_tokens: int, rope: Rope
) -> Iterator[Tokens]:
    """Describes rows that hold these sequences in turn, as does their page table. Each has padding up to its first."""
    words, table = torch.zeros((sum(lengths), 4), dtype=torch.int32, device="cpu"), 0  # an abi.Token for each row
    for own, first in zip(words.split(list(lengths)), firsts, strict=True):
        own[:, 0], own[:, 1], own[:, 2] = table, torch.arange(len(own), device="cpu"), first
        table += ceil_div(len(own), page_tokens)
    tokens = queue.library.upload(words.numpy().tobytes()).view(torch.int32)
    axes = rope.positions.to(tokens).reshape(-1, len(words))
    tokens[3::4] = axes[0]
    spatial = axes[1:].T.contiguous() if len(axes) > 1 else None
    frequencies = torch.zeros(MAX_SIZE // 2, dtype=torch.float32, device=tokens.device)
    frequencies[: len(rope.frequencies)] = rope.frequencies
    yield Tokens(tokens.data_ptr(), frequencies.data_ptr(), rope.scale, spatial=abi.address(spatial) or 0)


def choose_without_cache(
    queue: Queue,
    projected: torch.Tensor,
    indexer: Indexer,
    heads: Heads,
    lengths: Sequence[int],
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    rope_scale: float,
) -> torch.Tensor:
    """Returns what `choose` does, for whole sequences that follow each other in the rows. See `Rope` for the rest."""
    queue = Queue(queue.library)  # The kernels read their tokens early, so they must not overlap what writes those.
    heads, page_tokens = heads._replace(kv_heads=0), 1 << _TEMPORARY_PAGE_SHIFT
    page_bytes = indexer.cached_with(heads).page_bytes(page_tokens, UNQUANTIZED, projected.dtype)
    memory = queue.empty((sum(ceil_div(length, page_tokens) for length in lengths), page_bytes), torch.uint8)
    table = torch.arange(len(memory), device=memory.device) * page_bytes + memory.data_ptr()
    pages, rope = abi.Pages(table.data_ptr(), 0, 1, _TEMPORARY_PAGE_SHIFT), Rope(positions, frequencies, rope_scale)
    with _whole_sequences(queue, lengths, [0] * len(lengths), page_tokens, rope) as step:
        return choose(queue, projected, indexer, heads, pages, step, False)


def store(
    queue: Queue, keys: torch.Tensor, indexer: Indexer, heads: Heads, pages: Any, firsts: Sequence[int], rope: Rope
) -> None:
    """Stores and pools an indexer's keys, [sequences, tokens, size]. Each sequence has padding up to its first."""
    rows = keys.flatten(0, 1).clone(memory_format=torch.contiguous_format)
    with _whole_sequences(queue, [keys.shape[1]] * len(keys), firsts, 1 << pages.page_shift, rope) as step:
        queue.run("exq_store_index", _describe(rows, indexer._replace(heads=0), heads, pages, step))


def decode(
    queue: Queue,
    qkv: torch.Tensor,
    heads: Heads,
    pages: Any,
    step: Tokens,
    groups: torch.Tensor,
    group: int,
    upcoming: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Does what `paged.decode` does, but a row with a long context attends only to its chosen `groups`."""
    out = queue.empty((len(qkv), heads.query_heads * heads.size), qkv.dtype)
    choice = abi.Choice(groups.data_ptr(), groups.shape[1], group, False)
    with paged.by_rows(queue, qkv, heads, pages, step, out, upcoming) as attention:
        queue.run("exq_attend_groups", abi.SparseAttention(attention, choice))
    return out


def attend_groups(
    queue: Queue,
    qkv: torch.Tensor,
    heads: Heads,
    pages: Any,
    step: Tokens,
    groups: torch.Tensor,
    group: int,
    out: torch.Tensor,
) -> None:
    """Does what `decode` does for any rows, after `paged.append`. Padding before a sequence's tokens gets zeros."""
    choice = abi.Choice(groups.data_ptr(), groups.shape[1], group, True)
    with paged.by_rows(queue, qkv, heads, pages, step, out) as attention:
        queue.run("exq_attend_groups", abi.SparseAttention(attention, choice))


def transfer(queue: Queue, direction: int, pages: Any, sequences: int, offset: int, outside: torch.Tensor) -> None:
    """Copies between each page's bytes from `offset` on and a contiguous uint8 tensor of [rows, pages, bytes]."""
    arguments = abi.PageTransfer(pages, sequences, outside.data_ptr(), *outside.shape, direction)
    arguments.pages.offset += offset
    if outside.numel():
        queue.run("exq_transfer_pages", arguments)
