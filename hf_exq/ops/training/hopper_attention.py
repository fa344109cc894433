"""Training's attention on our own kernels, which need sm_90a. attention.py says how the tensors are laid out."""

from typing import Any, NamedTuple

import numpy as np
import torch

from hf_exq.ops.attention.paged import Heads
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.library import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training.attention import Triple

TILE_TOKENS = abi.CONSTANTS["TILE_TOKENS"]
HEAD_SIZES = (64, 128)
NO_WINDOW = 1 << 30


class Hopper(NamedTuple):
    kernels: Library
    tiles: torch.Tensor  # as ExqPackedAttention describes them
    count: int
    lengths: np.ndarray  # for each tile, the tokens from its first to its sequence's end

    @staticmethod
    def takes(kernels: Library, heads: Heads) -> bool:
        return kernels.limits.hopper and heads.size in HEAD_SIZES and not heads.variant.soft_cap

    @classmethod
    def of(cls, kernels: Library, bounds: np.ndarray) -> "Hopper":
        counts = -(-np.diff(bounds) // TILE_TOKENS)
        indices, firsts, ends = np.arange(counts.sum()), bounds[:-1].repeat(counts), bounds[1:].repeat(counts)
        earlier = TILE_TOKENS * (indices - (counts.cumsum() - counts).repeat(counts))
        tiles, lengths = np.stack([firsts + earlier, firsts, ends, indices], axis=1), ends - firsts - earlier
        table = tiles[np.argsort([-earlier, -lengths], kind="stable")].astype(np.int32)
        return cls(kernels, kernels.upload(table.tobytes()), len(tiles), lengths)

    def _describe(self, heads: Heads, qkv: Triple, out: torch.Tensor, totals: torch.Tensor) -> Any:
        return abi.PackedAttention(
            *[(each.data_ptr(), each.stride(0), max(each.stride(1), heads.size)) for each in qkv],
            out.data_ptr(),
            totals.data_ptr(),
            self.tiles.data_ptr(),
            tokens=out.shape[0],
            tile_count=self.count,
            query_heads=heads.query_heads,
            kv_heads=heads.kv_heads,
            size=heads.size,
            dtype=abi.DTYPE_CODES[out.dtype],
            multiprocessors=self.kernels.limits.multiprocessors,
            window=min(heads.window or NO_WINDOW, NO_WINDOW),
            scale=heads.score_scale,
        )

    def _splits(self, heads: Heads) -> int:
        """Returns among how many blocks a kv head's queries are divided, so that the longest does not end last."""
        work = np.minimum(self.lengths, (heads.window or NO_WINDOW) + TILE_TOKENS)
        needed = work.max() * self.kernels.limits.multiprocessors / (work.sum() * heads.kv_heads)
        return next((each for each in range(1, heads.group) if heads.group % each == 0 and each >= needed), heads.group)

    def forward(self, heads: Heads, qkv: Triple) -> tuple[torch.Tensor, torch.Tensor, Any]:
        queue, shape = Queue(self.kernels), qkv[0].shape
        out, totals = queue.empty(shape, qkv[0].dtype), queue.empty((shape[1], shape[0]), torch.float32)
        queue.run("exq_packed_attention", self._describe(heads, qkv, out, totals))
        return out, totals, None

    def backward(
        self, heads: Heads, qkv: Triple, out: torch.Tensor, totals: torch.Tensor, state: Any, grad: torch.Tensor
    ) -> Triple:
        """The gradients of the keys and values have one more dimension in front, which is still to be summed."""
        queue, arguments = Queue(self.kernels), self._describe(heads, qkv, out, totals)
        arguments.splits = splits = self._splits(heads)
        query_grad, kv_grads = torch.empty_like(out), queue.empty((2, splits, *qkv[1].shape), out.dtype)
        statistics = queue.empty((2, heads.query_heads, self.count * TILE_TOKENS), torch.float32)
        arguments.grad, arguments.statistics = grad.data_ptr(), statistics.data_ptr()
        arguments.grads = query_grad.data_ptr(), kv_grads.data_ptr(), kv_grads.data_ptr() + kv_grads.nbytes // 2
        queue.run("exq_packed_attention_backward", arguments)
        key_grad, value_grad = kv_grads.unbind()
        return query_grad, key_grad, value_grad
