"""The norms and the rotary embedding of a qkv projection's heads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue


class Angles(NamedTuple):
    turns: torch.Tensor  # fp32 [rows, pairs, 2]: cosines and sines
    query_scales: torch.Tensor | None  # fp32 [rows]

    @classmethod
    def of(cls, heads: Heads, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> "Angles":
        """`positions` is [rows, 1], or [rows, 3] for each token's time, height and width."""
        variant, positions = heads.variant, positions.float()
        pairs, by_pair = variant.pairs or heads.size // 2, positions[:, :1]
        if positions.shape[1] > 1:
            height, width = heads.axes
            by_pair = positions[:, [(height >> pair & 1) + 2 * (width >> pair & 1) for pair in range(pairs)]]
        angles = by_pair * frequencies[:pairs].float()
        turns = torch.stack([angles.cos(), angles.sin()], dim=2).mul_(scale)
        if not variant.growth_period:
            return cls(turns, None)
        return cls(turns, 1 + variant.query_growth * (positions[:, 0] // variant.growth_period).log1p())


def rotate(
    queue: Queue, qkv: torch.Tensor, heads: Heads, angles: Angles, out: torch.Tensor, grads: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Writes the rotated queries and keys into `out`, and the values if they have a norm. Both are contiguous.

    Given the contiguous `grads` of the queries, keys and values, it writes the gradient of `qkv` instead. Those of the
    keys and values may have one more dimension in front, over which they are summed.
    """
    variant = heads.variant
    described = abi.Heads(
        qkv.data_ptr(),
        abi.address(heads.query_norm),
        abi.address(heads.key_norm),
        qkv.shape[0],
        heads.query_heads,
        0 if variant.shares_kv else heads.kv_heads,
        heads.size,
        abi.DTYPE_CODES[qkv.dtype],
        heads.norm_eps,
    )
    arguments = abi.Rotate(
        described,
        out.data_ptr(),
        tuple([each.data_ptr() for each in grads]),
        angles.turns.data_ptr(),
        abi.address(angles.query_scales),
        angles.turns.shape[1],
        variant.adjacent,
        variant.gated,
        variant.norm_offset,
        variant.normalises_values,
        grads[-1].shape[0] if grads and grads[-1].ndim == 4 else 1,
    )
    queue.run("exq_rotate", arguments)
    return out
