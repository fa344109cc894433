"""The attention kernels, on keys and values in pages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from hf_exq.ops.attention import kv_entry
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import decode_splits, query_tile_buffers
from hf_exq.ops.layout import ceil_div

UNQUANTIZED = 16  # Such a cache holds the model's dtype, even if that is fp32.
MAX_HEAD_SIZE = abi.CONSTANTS["MAX_HEAD_SIZE"]
PLAIN_HEAD_SIZE = abi.CONSTANTS["PLAIN_HEAD_SIZE"]
QUERY_TILE = abi.CONSTANTS["QUERY_TILE"]
TOKEN_BYTES = 16  # the size of abi.Token
FLASH_HEAD_SIZE = 256  # the widest head that torch's FlashAttention takes
SPATIAL_PAIRS = 64  # the most that `Heads.axes` has bits for
TO_PAGES, FROM_PAGES, UNPACKED_FROM_PAGES = (
    abi.CONSTANTS[name] for name in ("TO_PAGES", "FROM_PAGES", "UNPACKED_FROM_PAGES")
)
_PLAIN_DECODE_SIZES = (64, 128)
_TOTALS = 4  # floats after a partial sum's values


class Variant(NamedTuple):
    """How heads differ from Llama's. ExqVariant explains each field."""

    pairs: int = 0  # 0 for the whole head
    adjacent: bool = False
    norm_offset: int = 0
    normalises_values: bool = False
    gated: bool = False
    shares_kv: bool = False
    sees_images: bool = False
    growth_period: int = 0
    query_growth: float = 0.0
    soft_cap: float = 0.0
    sinks: torch.Tensor | None = None


PLAIN = Variant()


class TokenShape(Protocol):
    """What a layer keeps of each token. It is a plain value, and all that pages and caches know of the layer."""

    @property
    def window(self) -> int | None: ...

    @property
    def is_shared(self) -> bool:
        """Whether it reads what the last layer with its window keeps, and keeps nothing itself."""

    def page_bytes(self, tokens: int, bits: int, dtype: torch.dtype) -> int: ...


class KvShape(NamedTuple):
    kv_heads: int
    size: int
    window: int | None = None
    is_shared: bool = False

    def page_bytes(self, tokens: int, bits: int, dtype: torch.dtype) -> int:
        return 2 * self.kv_heads * tokens * entry_bytes(self.size, bits, dtype)


class TiledHeads(Protocol):
    """What a step must know of a layer's heads to cut its queries into tiles and long runs."""

    @property
    def kv_heads(self) -> int: ...

    @property
    def split_bytes(self) -> int: ...

    @property
    def tile_tokens(self) -> int: ...

    @property
    def takes_long_runs(self) -> bool: ...

    def can_decode(self, bits: int) -> bool:
        """Whether a step with one new token in each sequence needs no tiles."""


class Heads(NamedTuple):
    """What a row of the qkv projection holds, and how its heads attend."""

    query_heads: int
    kv_heads: int
    size: int  # a multiple of 16
    score_scale: float
    window: int | None = None
    query_norm: torch.Tensor | None = None
    key_norm: torch.Tensor | None = None
    norm_eps: float = 0.0
    variant: Variant = PLAIN
    rope: int = 0  # an index into the model's tables of frequencies
    axes: tuple[int, int] = (0, 0)  # bit masks of the pairs that a token's height and its width rotate

    @property
    def group(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.query_heads * self.size << self.variant.gated

    @property
    def is_plain(self) -> bool:
        """Whether the core library's kernels take these heads."""
        return self.size <= PLAIN_HEAD_SIZE and self.variant.sinks is None and self.variant == PLAIN

    @property
    def split_bytes(self) -> int:
        """The size of the partial sums that one split of a query tile leaves."""
        return 4 * self.kv_heads * QUERY_TILE * (self.size + _TOTALS)

    @property
    def tile_tokens(self) -> int:
        """The most tokens in a query tile. A block has a warp for each 16 queries of each slice of a head."""
        slices = _padded_size(self.size) // PLAIN_HEAD_SIZE
        return min(QUERY_TILE, 16 * abi.CONSTANTS["QUERY_TILE_WARPS"] // slices) // self.group

    @property
    def takes_long_runs(self) -> bool:
        return self.size <= FLASH_HEAD_SIZE and not self.variant.soft_cap

    @property
    def cached(self) -> KvShape:
        return KvShape(self.kv_heads, self.size, self.window, self.variant.shares_kv)

    def can_decode(self, bits: int) -> bool:
        """Whether `decode` takes these heads. `attend_tiles` takes all."""
        return bits == UNQUANTIZED or self.is_plain


def _padded_size(size: int) -> int:
    return max(PLAIN_HEAD_SIZE, 1 << (size - 1).bit_length())


class Tokens(NamedTuple):
    """The device addresses of a step's description. Kernels read it when they run, so a graph sees new values."""

    tokens: int  # an abi.Token for each row
    frequencies: int  # fp32 [head size / 2]
    rope_scale: float
    tile_count: int = 0
    tiles: int = 0  # abi.QueryTile
    spatial: int = 0  # each row's height and width, if any differs from its position

    def address_of(self, row: int) -> int:
        """Returns the address of a row's abi.Token."""
        return self.tokens + row * TOKEN_BYTES


def entry_bytes(size: int, bits: int, dtype: torch.dtype) -> int:
    """Returns the bytes that one head of one token takes in the cache."""
    return size * dtype.itemsize if bits == UNQUANTIZED else size * bits // 8 + kv_entry.RANGE_BYTES


def describe(qkv: torch.Tensor, heads: Heads, pages: Any, step: Tokens, **more: Any) -> Any:
    """Returns an abi.Attention, with `more` of its fields."""
    if not heads.is_plain or step.spatial or heads.size not in _PLAIN_DECODE_SIZES:
        pairs, *options, sinks = heads.variant
        more["variant"] = abi.Variant(pairs or heads.size // 2, *options, abi.address(sinks), *heads.axes, step.spatial)
    return abi.Attention(
        heads=abi.Heads(
            qkv=qkv.data_ptr(),
            query_norm=abi.address(heads.query_norm),
            key_norm=abi.address(heads.key_norm),
            rows=len(qkv),
            query_heads=heads.query_heads,
            kv_heads=heads.kv_heads,
            head_size=heads.size,
            dtype=abi.DTYPE_CODES[qkv.dtype],
            norm_eps=heads.norm_eps,
        ),
        pages=pages,
        window=heads.window or 0,
        score_scale=heads.score_scale,
        tokens=step.tokens,
        frequencies=step.frequencies,
        rope_scale=step.rope_scale,
        tile_count=step.tile_count,
        tiles=step.tiles,
        **more,
    )


@contextlib.contextmanager
def by_rows(
    queue: Queue,
    qkv: torch.Tensor,
    heads: Heads,
    pages: Any,
    step: Tokens,
    out: torch.Tensor,
    upcoming: Sequence[torch.Tensor] = (),
) -> Iterator[Any]:
    """Gives the arguments and scratch for a kernel that divides its work as csrc/attention/decode.cuh does."""
    rows = len(qkv)
    head_blocks = rows * heads.kv_heads * ceil_div(heads.group, abi.CONSTANTS["DECODE_HEADS"])
    partials = arrivals = None
    if (splits := decode_splits(queue.library.limits, head_blocks)) > 1:
        partials = queue.empty((rows, heads.query_heads, splits, heads.size + _TOTALS), torch.float32)
        arrivals = queue.counters(rows * heads.query_heads)
    yield describe(
        qkv,
        heads,
        pages,
        step,
        out=out.data_ptr(),
        partials=abi.address(partials),
        arrivals=abi.address(arrivals),
        splits=splits,
        upcoming=tuple(weight.data_ptr() for weight in upcoming),
        upcoming_bytes=min((weight.nbytes for weight in upcoming), default=0),
    )


def decode(
    queue: Queue, qkv: torch.Tensor, heads: Heads, pages: Any, step: Tokens, upcoming: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Rotates and stores one new token of each sequence, and returns its attention.

    Idle blocks prefetch a part of the two `upcoming` weights.
    """
    out = queue.empty((len(qkv), heads.query_heads * heads.size), qkv.dtype)
    kernel = "exq_decode" if heads.is_plain and heads.size in _PLAIN_DECODE_SIZES else "exq_general_decode"
    with by_rows(queue, qkv, heads, pages, step, out, upcoming) as arguments:
        queue.run(kernel if pages.bits == UNQUANTIZED else "exq_decode_quantized", arguments)
    return out


def append(queue: Queue, qkv: torch.Tensor, heads: Heads, pages: Any, step: Tokens) -> None:
    """Normalises and rotates queries and keys in place, and stores keys and values."""
    kernel = "exq_append" if heads.is_plain and not step.spatial else "exq_general_append"
    queue.run(kernel, describe(qkv, heads, pages, step))


def attend_tiles(
    queue: Queue, qkv: torch.Tensor, heads: Heads, pages: Any, step: Tokens, out: torch.Tensor, blocks: int, places: int
) -> None:
    """Attends after `append`. `blocks` share each kv head's query tiles, whose splits number at most `places`."""
    partials = queue.empty((places, heads.kv_heads, QUERY_TILE, heads.size + _TOTALS), torch.float32)
    arrivals = queue.counters(places * heads.kv_heads)
    scratch = {"partials": partials.data_ptr(), "arrivals": arrivals.data_ptr()}
    buffers = query_tile_buffers(queue.library.limits, _padded_size(heads.size))
    arguments = describe(qkv, heads, pages, step, out=out.data_ptr(), splits=blocks, buffers=buffers, **scratch)
    queue.run("exq_attend_tiles" if heads.is_plain else "exq_general_attend_tiles", arguments)


def transfer(
    queue: Queue, direction: int, pages: Any, sequences: int, slot: int, keys: torch.Tensor, values: torch.Tensor
) -> None:
    """Copies between the slots from `slot` on and two tensors of [rows, kv_heads, columns, a head or its entry].

    They are strided alike, with adjacent last values. `sequences` is the address of an abi.Token for each row.
    """
    rows, kv_heads, columns, size = keys.shape
    if not keys.numel():
        return
    if keys.dtype == torch.uint8:
        size = (size - kv_entry.RANGE_BYTES) * 8 // pages.bits
    strides = [stride * keys.itemsize for stride in keys.stride()[:3]]
    dtype = abi.DTYPE_CODES.get(keys.dtype, 0)  # entries are only copied
    sizes = (rows, slot, columns, kv_heads, size, dtype, direction)
    queue.run("exq_transfer", abi.Transfer(pages, sequences, keys.data_ptr(), values.data_ptr(), *strides, *sizes))
