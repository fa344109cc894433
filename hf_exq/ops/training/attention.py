"""Causal attention within each of many packed sequences, forwards and backwards.

Tensors are [tokens, heads, size], and `totals` are the scores' log-sum-exps, [heads, tokens]. torch's FlashAttention
takes any lengths with no planning. Sparse attention, and whatever else it refuses, is computed
in blocks of queries, on cuBLAS.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue

BLOCK_SCORES = 1 << 26  # the most scores in a block
BLOCK_QUERIES = 512

_aten = torch.ops.aten  # The public functions give no log-sum-exp.

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Flash(NamedTuple):
    bounds: torch.Tensor  # int32: where each sequence starts, and where the last one ends
    longest: int

    @classmethod
    def of(cls, kernels: Library, bounds: np.ndarray) -> "Flash":
        longest = max(2, int(np.diff(bounds).max()))  # At 1, FlashAttention would take its path for decoding.
        return cls(kernels.upload(bounds.astype(np.int32).tobytes()).view(torch.int32), longest)

    def _arguments(self) -> tuple[Any, ...]:
        return self.bounds, self.bounds, self.longest, self.longest, 0.0, True

    @staticmethod
    def _options(heads: Heads) -> dict[str, Any]:
        window = {} if heads.window is None else {"window_size_left": heads.window - 1, "window_size_right": 0}
        return {"scale": heads.score_scale, **window}

    def forward(self, heads: Heads, qkv: Triple) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Returns the output, the totals, and what else `backward` needs."""
        results = _aten._flash_attention_forward(*qkv, *self._arguments(), False, **self._options(heads))
        return results[0], results[1], results[2:4]

    def backward(
        self, heads: Heads, qkv: Triple, out: torch.Tensor, totals: torch.Tensor, state: Any, grad: torch.Tensor
    ) -> Triple:
        return _aten._flash_attention_backward(
            grad, *qkv, out, totals, *self._arguments(), *state, **self._options(heads)
        )


class Choice(NamedTuple):
    """The groups of keys that an indexer has chosen for each token, as ExqBlockScores describes them."""

    groups: torch.Tensor
    group_tokens: int


class Blocks(NamedTuple):
    """Token t sees the keys from firsts[t] to before ends[t], or those of them in its `choice`."""

    kernels: Library
    firsts: np.ndarray
    ends: np.ndarray
    on_device: torch.Tensor  # both, as int64 [2, tokens]
    choice: Choice | None = None

    def _blocks(self, heads: Heads) -> Iterator[tuple[slice, slice]]:
        """Yields each block's queries and keys. cuBLAS is much faster if the keys' number is a multiple of 8."""
        widest, tokens = int((self.ends - self.firsts).max()) + BLOCK_QUERIES, len(self.ends)
        step = max(1, min(BLOCK_QUERIES, BLOCK_SCORES // (heads.query_heads * widest)))
        for first in range(0, tokens, step):
            rows = slice(first, min(first + step, tokens))
            start, end = int(self.firsts[rows].min()), int(self.ends[rows].max())
            end = min(end + (start - end) % 8, tokens)
            yield rows, slice(max(0, start - (start - end) % 8), end)

    def _weights(
        self, heads: Heads, qkv: Triple, rows: slice, seen: slice, totals: torch.Tensor, *backward: torch.Tensor
    ) -> torch.Tensor:
        """Returns a block's weights, [kv heads, queries * group, keys]. ExqBlockScores explains `backward`."""
        (queries, keys, _), choice = qkv, self.choice
        products = torch.bmm(_by_kv_head(queries[rows], heads), keys[seen].permute(1, 2, 0), out_dtype=torch.float32)
        weights = torch.empty_like(products, dtype=keys.dtype)
        tensors = products, weights, *(backward or [None] * 4), totals, *self.on_device, choice and choice.groups
        arguments = abi.BlockScores(
            *map(abi.address, tensors),
            *((choice.groups.shape[1], choice.group_tokens) if choice else (0, 0)),
            *(rows.start, rows.stop - rows.start, seen.start, seen.stop - seen.start),
            *(heads.kv_heads, heads.group, heads.size, abi.DTYPE_CODES[keys.dtype]),
            *(heads.score_scale, heads.variant.soft_cap or 0),
        )
        Queue(self.kernels).run("exq_block_softmax", arguments)
        return weights

    def forward(self, heads: Heads, qkv: Triple) -> tuple[torch.Tensor, torch.Tensor, Any]:
        queries, _, values = qkv
        out, totals = queries.new_empty(queries.shape), queries.new_empty(queries.shape[:2], dtype=torch.float32)
        for rows, seen in self._blocks(heads):
            weights = self._weights(heads, qkv, rows, seen, totals)
            _write_by_token(out[rows], torch.bmm(weights, values[seen].transpose(0, 1)), heads)
            del weights
        return out, totals.T, None

    def backward(
        self, heads: Heads, qkv: Triple, out: torch.Tensor, totals: torch.Tensor, state: Any, grad: torch.Tensor
    ) -> Triple:
        (queries, keys, values), totals, grad = qkv, totals.T.contiguous(), grad.contiguous()
        query_grad = queries.new_empty(queries.shape)
        key_grad, value_grad = keys.new_zeros(2, *keys.shape, dtype=torch.float32)
        for rows, seen in self._blocks(heads):
            own_grad, own_queries = _by_kv_head(grad[rows], heads), _by_kv_head(queries[rows], heads)
            weight_grads = torch.bmm(own_grad, values[seen].permute(1, 2, 0), out_dtype=torch.float32)
            product_grads = torch.empty_like(weight_grads, dtype=out.dtype)
            weights = self._weights(heads, qkv, rows, seen, totals, weight_grads, product_grads, out, grad)
            value_grad[seen].add_(torch.bmm(weights.mT, own_grad, out_dtype=torch.float32).transpose(0, 1))
            key_grad[seen].add_(torch.bmm(product_grads.mT, own_queries, out_dtype=torch.float32).transpose(0, 1))
            _write_by_token(query_grad[rows], torch.bmm(product_grads, keys[seen].transpose(0, 1)), heads)
            del weight_grads, product_grads, weights
        return query_grad, key_grad.to(out.dtype), value_grad.to(out.dtype)


def _by_kv_head(x: torch.Tensor, heads: Heads) -> torch.Tensor:
    """Turns [tokens, query heads, size] into [kv heads, tokens * group, size]."""
    return x.unflatten(1, (-1, heads.group)).transpose(0, 1).flatten(1, 2)


def _write_by_token(to: torch.Tensor, x: torch.Tensor, heads: Heads) -> None:
    """The inverse of `_by_kv_head`."""
    to.unflatten(1, (-1, heads.group)).copy_(x.unflatten(1, (-1, heads.group)).transpose(0, 1))
