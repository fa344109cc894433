"""RoPE, and attention for one new token a row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops import abi, kv_record
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.plan import plan_attention
from hf_exq.ops.queue import Queue

UNQUANTIZED = 16
# By the bits of the cache.
HEAD_SIZES = {UNQUANTIZED: (64, 128), **dict.fromkeys(kv_record.BITS, tuple(range(16, 129, 16)))}
TOKEN_TILE = 16  # a cache's capacity is a multiple of it
BLOCK_HEADS = 8


class Heads(NamedTuple):
    """What a row of the qkv projection holds, and how its heads attend."""

    query_heads: int
    kv_heads: int
    size: int
    score_scale: float
    window: int | None = None
    query_norm: torch.Tensor | None = None
    key_norm: torch.Tensor | None = None
    norm_eps: float = 0.0

    def describe(self, qkv: torch.Tensor) -> Any:
        return abi.Heads(
            qkv=qkv.data_ptr(),
            query_norm=abi.address(self.query_norm),
            key_norm=abi.address(self.key_norm),
            rows=len(qkv),
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            head_size=self.size,
            dtype=abi.DTYPE_CODES[qkv.dtype],
            norm_eps=self.norm_eps,
        )


class Positions(NamedTuple):
    """Where each row's new token goes. Kernels read these when they run, so a graph sees new values."""

    cursors: torch.Tensor  # int32 [rows, 3]: its index, the first index that is not padding, and its position
    frequencies: torch.Tensor  # fp32 [head size / 2]
    rope_scale: float


def rope(queue: Queue, qkv: torch.Tensor, heads: Heads, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Normalises and rotates queries and keys in place. `cos` and `sin` are contiguous, and repeat over the rows."""
    queue.run("exq_rope", abi.Rope(heads.describe(qkv), cos.data_ptr(), sin.data_ptr(), cos.numel() // heads.size))


def attend(
    queue: Queue,
    qkv: torch.Tensor,
    heads: Heads,
    cache: torch.Tensor,
    positions: Positions,
    bits: int = UNQUANTIZED,
    upcoming: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Rotates, appends to the cache and attends. `cache` is int64: the keys' and values' addresses, and capacity.

    Idle blocks prefetch a part of the two `upcoming` weights.
    """
    rows = len(qkv)
    head_blocks = rows * heads.kv_heads * ceil_div(heads.query_heads // heads.kv_heads, BLOCK_HEADS)
    splits = plan_attention(queue.library.limits, head_blocks)
    out = queue.empty("attended", (rows, heads.query_heads * heads.size), qkv.dtype)
    partials = queue.empty("attention splits", (rows, heads.query_heads, splits, heads.size + 4), torch.float32)
    arrivals = queue.counters("attention arrivals", rows * heads.query_heads)
    arguments = abi.Attention(
        heads=heads.describe(qkv),
        out=out.data_ptr(),
        cache=cache.data_ptr(),
        cursors=positions.cursors.data_ptr(),
        frequencies=positions.frequencies.data_ptr(),
        partials=partials.data_ptr(),
        arrivals=arrivals.data_ptr(),
        window=heads.window or 0,
        splits=splits,
        score_scale=heads.score_scale,
        rope_scale=positions.rope_scale,
        cache_bits=bits,
        upcoming=tuple(weight.data_ptr() for weight in upcoming),
        upcoming_bytes=min((weight.nbytes for weight in upcoming), default=0),
    )
    queue.run("exq_attention" if bits == UNQUANTIZED else "exq_attention_quantized", arguments)
    return out
