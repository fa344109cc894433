"""Training's attention on our own kernels, which need sm_90a. attention.py says how the tensors are laid out."""

from typing import Any

import numpy as np
import torch

from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training.attention import Triple

TILE_TOKENS = abi.CONSTANTS["TILE_TOKENS"]
HEAD_SIZES = (64, 128)
NO_WINDOW = 1 << 30


class Hopper:
    @staticmethod
    def takes(kernels: Library, heads: Heads) -> bool:
        return kernels.limits.hopper and heads.size in HEAD_SIZES and not heads.variant.soft_cap

    def __init__(self, kernels: Library, bounds: np.ndarray) -> None:
        counts = -(-np.diff(bounds) // TILE_TOKENS)
        indices, firsts, ends = np.arange(counts.sum()), bounds[:-1].repeat(counts), bounds[1:].repeat(counts)
        earlier = TILE_TOKENS * (indices - (counts.cumsum() - counts).repeat(counts))
        self._later = ends - firsts - earlier  # for each tile, the tokens from its first to its sequence's end
        tiles = np.stack([firsts + earlier, firsts, ends, indices], axis=1).astype(np.int32)
        self._tiles = kernels.upload(tiles[np.argsort([-earlier, -self._later], kind="stable")].tobytes())
        self._kernels, self._queue = kernels, Queue(kernels, overlap=True)  # These kernels read no weights.
        self._templates: dict[Any, bytes] = {}  # Layers that are alike have the same arguments, but for the pointers.

    def _splits(self, heads: Heads) -> int:
        """Returns among how many blocks a kv head's queries are divided, so that the longest does not end last."""
        work = np.minimum(self._later, (heads.window or NO_WINDOW) + TILE_TOKENS)
        needed = work.max() * self._kernels.limits.multiprocessors / (work.sum() * heads.kv_heads)
        return next((each for each in range(1, heads.group) if heads.group % each == 0 and each >= needed), heads.group)

    def _template(self, heads: Heads, qkv: Triple) -> Any:
        return abi.PackedAttention(
            *[(None, each.stride(0), max(each.stride(1), heads.size)) for each in qkv],
            tiles=self._tiles.data_ptr(),
            tokens=len(qkv[0]),
            tile_count=len(self._later),
            query_heads=heads.query_heads,
            kv_heads=heads.kv_heads,
            size=heads.size,
            dtype=abi.DTYPE_CODES[qkv[0].dtype],
            multiprocessors=self._kernels.limits.multiprocessors,
            window=min(heads.window or NO_WINDOW, NO_WINDOW),
            splits=self._splits(heads),
            scale=heads.score_scale,
        )

    def forward(self, heads: Heads, qkv: Triple) -> tuple[torch.Tensor, torch.Tensor, Any]:
        queue, (queries, keys, values), shape = self._queue, qkv, qkv[0].shape
        kind = shape, heads.kv_heads, heads.window, heads.score_scale, queries.stride(), keys.stride(), values.stride()
        if kind not in self._templates:
            self._templates[kind] = bytes(self._template(heads, qkv))
        arguments = abi.PackedAttention.from_buffer_copy(self._templates[kind])
        arguments.queries.first, arguments.keys.first, arguments.values.first = map(torch.Tensor.data_ptr, qkv)
        out, totals = queue.empty(shape, queries.dtype), queue.empty((shape[1], shape[0]), torch.float32)
        arguments.out, arguments.totals = out.data_ptr(), totals.data_ptr()
        queue.run("exq_packed_attention", arguments)
        return out, totals, arguments

    def backward(
        self, heads: Heads, qkv: Triple, out: torch.Tensor, totals: torch.Tensor, arguments: Any, grad: torch.Tensor
    ) -> Triple:
        """The gradients of the keys and values have one more dimension in front, which is still to be summed."""
        queue, shape = self._queue, (arguments.splits, *qkv[1].shape)
        grads = torch.empty_like(out), queue.empty(shape, out.dtype), queue.empty(shape, out.dtype)
        statistics = queue.empty((2, heads.query_heads, arguments.tile_count * TILE_TOKENS), torch.float32)
        arguments.totals, arguments.grad, arguments.statistics = map(torch.Tensor.data_ptr, (totals, grad, statistics))
        arguments.grads = tuple(map(torch.Tensor.data_ptr, grads))
        queue.run("exq_packed_attention_backward", arguments)
        return grads
