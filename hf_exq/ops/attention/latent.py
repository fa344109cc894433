"""The kernels of latent attention. csrc/latent/exq_latent.h explains entries, the expansion and folding."""

import math
from typing import Any, NamedTuple

import torch

from hf_exq.ops.attention.paged import FLASH_HEAD_SIZE, FROM_PAGES, Tokens, transfer
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import NARROW_ROWS, RESIDENT_TILE_BLOCKS
from hf_exq.ops.layout import TILE, ceil_div
from hf_exq.ops.linear import lora
from hf_exq.ops.linear.matmul import DENSE_BITS, Part, dense_columns, dense_weight, describe_weights, point_at
from hf_exq.ops.rowwise import Norm

MAX_LATENT, MAX_ROTARY, MAX_PLAIN, MAX_STAGES, BUFFER_KEYS = (
    abi.CONSTANTS[name] for name in ("MAX_LATENT", "MAX_ROTARY", "MAX_PLAIN", "LATENT_STAGES", "LATENT_KEYS")
)
FEW_QUERIES, MANY_QUERIES = 32, 64  # the two sizes of a block that attends
RESIDENT_BLOCKS = 2  # blocks that fold or unfold on one multiprocessor; but one that unfolds few rows is alone
STEP_SPLITS = 40  # On an H100, merging this many splits of a token takes as long as attending on one buffer.


class LatentHeads(NamedTuple):
    query_heads: int
    latent: int
    plain: int  # the values of a query that RoPE leaves alone
    rotary: int
    value: int
    score_scale: float
    reads_adjacent: bool = False  # whether RoPE pairs 2i with 2i + 1
    writes_adjacent: bool = False  # whether it leaves them so, which shows only in the cache
    rope: int = 0  # an index into the model's tables of frequencies

    @property
    def query_size(self) -> int:
        return self.plain + self.rotary

    @property
    def entry_size(self) -> int:
        return self.latent + self.rotary

    @property
    def kv_heads(self) -> int:
        """How many blocks share a query tile, as they would for that many kv heads."""
        return ceil_div(self.query_heads, MANY_QUERIES)

    @property
    def tile_tokens(self) -> int:
        return max(1, MANY_QUERIES // self.query_heads)

    @property
    def split_bytes(self) -> int:
        return self.tile_tokens * self.query_heads * (2 * self.latent + 4)

    @property
    def takes_long_runs(self) -> bool:
        """FlashAttention needs values as wide as queries, so the plain key must make up any difference."""
        return self.rotary <= self.value <= self.query_size <= FLASH_HEAD_SIZE

    def can_decode(self, bits: int) -> bool:
        """Decoding takes tiles too, which share the card among contexts by their lengths."""
        return False

    def described(self, dtype: torch.dtype) -> Any:
        return abi.LatentHeads(*self[:5], abi.DTYPE_CODES[dtype])


def split_count(keys: int, tokens: int, share: float, places: int) -> int:
    """Returns the splits of a query tile with this `share` of a step's keys. Only one block fits a multiprocessor.

    More splits shorten attention, but all tiles' splits are merged through the same L2.
    """
    steps = ceil_div(keys, BUFFER_KEYS)
    most = min(share * places / RESIDENT_TILE_BLOCKS + 1e-6, math.sqrt(STEP_SPLITS * steps * share / tokens) + 1)
    return 1 if most < 2 else ceil_div(steps, ceil_div(steps, int(most)))


class Rows(NamedTuple):
    """A step's projections, before any norm or RoPE, and where their entries go. Rows are aligned."""

    heads: LatentHeads
    queries: torch.Tensor
    compressed: torch.Tensor  # each token's latent and rotary key
    norm: Norm  # of the latent
    pages: Any
    tokens: Tokens

    def described(self, own: slice) -> Any:
        heads, queries, compressed = self.heads, self.queries[own], self.compressed[own]
        return abi.Fold(
            heads=heads.described(queries.dtype),
            pages=self.pages,
            tokens=self.tokens.address_of(own.start),
            frequencies=self.tokens.frequencies,
            queries=queries.data_ptr(),
            compressed=compressed.data_ptr(),
            norm=self.norm.weight.data_ptr(),
            queries_stride=queries.stride(0),
            compressed_stride=compressed.stride(0),
            rows=len(queries),
            reads_adjacent=heads.reads_adjacent,
            writes_adjacent=heads.writes_adjacent,
            norm_eps=self.norm.eps,
            rope_scale=self.tokens.rope_scale,
        )


def append(queue: Queue, rows: Rows, own: slice) -> None:
    """Stores some rows' entries, and rotates their queries in place."""
    queue.run("exq_latent_fold", rows.described(own))


def read_entries(queue: Queue, rows: Rows, row: int, slots: range) -> torch.Tensor:
    """Returns the entries at some slots of that row's sequence."""
    entries = queue.empty((1, 1, len(slots), rows.heads.entry_size), rows.queries.dtype)
    transfer(queue, FROM_PAGES, rows.pages, rows.tokens.address_of(row), slots.start, *entries.chunk(2, dim=3))
    return entries[0, 0]


class FoldedAttention:
    """One layer's attention for a step's query tiles. `fold` all of their rows, then `attend`, and `unfold` them."""

    def __init__(
        self, queue: Queue, rows: Rows, expansion: Part, places: int, mix: lora.Mix | None, adapter_runs: lora.Runs
    ) -> None:
        """The tiles' splits number at most `places`. A graph's adapters follow `mix`, and others `adapter_runs`."""
        self._queue, self._rows, self._adapters, self._mix, self._runs = (
            queue,
            rows,
            expansion.adapters,
            mix,
            adapter_runs,
        )
        heads, tokens, count, dtype = rows.heads, rows.tokens, len(rows.queries), rows.queries.dtype
        self._heads = heads.described(dtype)
        self._expansion, self._weights = _described(queue, expansion, dtype)
        # The CPU's kernels are given the expansion's format, by the suffix of their names.
        self._suffix = expansion.weight.layout.traits.kernels if queue.library.limits.is_cpu else ""
        self._folded = queue.empty((count, heads.query_heads * heads.entry_size), dtype)
        shape = (count + places * heads.tile_tokens, heads.query_heads)
        self._scratch = queue.empty((*shape, heads.latent), dtype), queue.empty(shape, torch.float32)
        addresses = [each.data_ptr() for each in self._scratch]
        self._means = abi.LatentMeans(*addresses, tokens.tiles, tokens.tile_count, count, heads.tile_tokens)

    def _block_rows(self, rows: int, head_blocks: float) -> int:
        """Returns the rows for each block, so that all blocks run at once and decode their weights only once."""
        sharers = self._queue.library.limits.multiprocessors // (head_blocks * self._rows.heads.query_heads)
        return ceil_div(rows, max(1, int(sharers)))

    def fold(self, own: slice) -> None:
        """It also stores the rows' entries."""
        arguments, folded = self._rows.described(own), self._folded[own]
        arguments.expansion, arguments.folded = self._expansion, folded.data_ptr()
        arguments.block_rows = max(16, self._block_rows(len(folded), self._expansion.weights.stages / RESIDENT_BLOCKS))
        self._queue.run(f"exq_latent_fold{self._suffix}", arguments)
        self._adapt(own, self._rows.queries, self._folded, to_outputs=False)

    def attend(self, blocks: int, decodes: bool) -> None:
        """`blocks` is at least the number of tiles, or enough to fill the card."""
        heads, limits = self._rows.heads, self._queue.library.limits
        arguments = abi.LatentAttention(
            heads=self._heads,
            pages=self._rows.pages,
            means=self._means,
            folded=self._folded.data_ptr(),
            blocks=max(1, min(blocks, limits.multiprocessors // heads.kv_heads)),
            block_queries=FEW_QUERIES if decodes and heads.query_heads <= FEW_QUERIES else MANY_QUERIES,
            query_blocks=heads.kv_heads,
            shared_bytes=limits.shared_bytes,
            score_scale=heads.score_scale,
        )
        self._queue.run("exq_latent_attend", arguments)

    def unfold(self, own: slice, out: torch.Tensor) -> None:
        """`out` is contiguous, with all of the step's rows."""
        heads, count = self._rows.heads, own.stop - own.start
        head_blocks = ceil_div(heads.value, abi.CONSTANTS["UNFOLDED_OUTPUTS"])
        block_rows = self._block_rows(count, head_blocks / (RESIDENT_BLOCKS if count > NARROW_ROWS else 1))
        block_rows = min(abi.CONSTANTS["UNFOLDED_ROWS"], block_rows)
        arguments = abi.Unfold(self._heads, self._expansion, self._means, out[own].data_ptr())
        arguments.first_row, arguments.rows, arguments.block_rows = own.start, count, block_rows
        # The folded queries are no longer needed.
        merged = self._folded.view(-1)[: len(out) * heads.query_heads * heads.latent].view(len(out), -1)
        if self._adapters.terms:
            arguments.merged = merged[own].data_ptr()
        self._queue.run(f"exq_latent_unfold{self._suffix}", arguments)
        self._adapt(own, merged, out, to_outputs=True)

    def _adapt(self, own: slice, given: torch.Tensor, out: torch.Tensor, to_outputs: bool) -> None:
        queue, (terms, output_scale, tables) = self._queue, self._adapters

        def run(rows: slice, part: Any, mix: lora.Mix | None = None) -> None:
            part.output_scale = abi.address(output_scale)
            low_rank = abi.LowRank(parts=(part,), **{"mix": mix.address, "mix_bands": mix.bands} if mix else {})
            tensors = given[rows].data_ptr(), out[rows].data_ptr(), given.stride(0)
            queue.run("exq_latent_adapt", abi.AdaptLatent(self._heads, low_rank, *tensors, len(out[rows]), to_outputs))

        if not terms:
            return
        runs = self._runs
        if isinstance(queue, Graph):
            if self._mix is not None:
                loras = tables[0] if tables else queue.constant(b"".join(map(lora.describe_term, terms))).data_ptr()
                return run(own, abi.AdaptedPart(loras=loras, bands=self._mix.bands), self._mix)
            runs = [(0, range(len(out)))]
        for index, rows in runs:
            common = slice(max(own.start, rows.start), min(own.stop, rows.stop))
            if (term := terms[index]) is not None and common.start < common.stop:
                run(
                    common, abi.AdaptedPart(only=lora.describe_term(term), bands=ceil_div(len(term.a), lora.BAND_RANKS))
                )


def _described(queue: Queue, part: Part, dtype: torch.dtype) -> tuple[Any, torch.Tensor]:
    """Returns an `abi.Expansion`, and the tensor that it points to. A GPU dequantizes GGUF's blocks for this step."""
    _, order, layout = part.weight
    if is_scratch := layout.traits.is_block and not queue.library.limits.is_cpu:
        part = part._replace(weight=dense_weight(dense_columns(queue, [part], 0, layout.out_features, dtype)))
        layout = part.weight.layout
    options = abi.address(order), abi.address(part.adapters.output_scale), bool(layout.encoding), is_scratch
    expansion = abi.Expansion(describe_weights((layout,)), *options)
    point_at(expansion.weights, [part])
    if layout.bits == DENSE_BITS:
        expansion.weights.span, expansion.weights.tile_bytes = layout.in_features, 2 * TILE * layout.in_features
    return expansion, part.weight.records
