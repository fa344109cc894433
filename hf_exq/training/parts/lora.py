"""The thin products of a projection's adapters. The quantized matmuls add the wide ones, as an `Update`."""

import struct
from typing import Any

import torch

from hf_exq.ops.experts.op import Groups
from hf_exq.ops.launch import abi
from hf_exq.ops.linear.update import Update
from hf_exq.ops.rowwise import aligned
from hf_exq.ops.training.factors import PackedPair
from hf_exq.training.step import Step

_HEADER = struct.Struct("7Q4i")  # the first fields of ExqThinProducts, which are quicker to write at once


class LowRank:
    """One use of a pair of packed factors, on `step.rows`, or on rows that `groups` has sorted by expert."""

    __slots__ = ("_first_row", "_groups", "_low", "_low_grad", "_outers", "_step", "pair")

    def __init__(self, step: Step, pair: PackedPair, groups: Groups | None = None) -> None:
        self._step, self.pair, self._groups, self._first_row = step, pair, groups, step.rows.start
        self._low: Any = None  # the input times A
        self._outers = pair.outers

    def _run(
        self, kernel: str, launches: list[bytes], factors: torch.Tensor, x: torch.Tensor, low: torch.Tensor,
        second: tuple[int, ...] = (0, 0, 0), accumulates: bool = False,
    ) -> None:  # fmt: skip
        queue, seed, groups = self._step.queue, self._step.seed, self._groups
        sides = x.data_ptr(), low.data_ptr(), x.stride()[0], *second
        sizes = x.shape[0], self._first_row, queue.library.limits.multiprocessors, accumulates
        for template in launches:
            arguments = abi.ThinProducts.from_buffer_copy(template)
            _HEADER.pack_into(arguments, 0, *sides, factors.data_ptr(), *sizes)
            if seed is not None:
                arguments.seed = seed.data_ptr()
            if groups and groups.batches:
                arguments.ends, arguments.choices = groups.ends.data_ptr(), groups.batches.struct
            queue.run(kernel, arguments)

    def _shrunk(self, launches: list[bytes], x: torch.Tensor) -> torch.Tensor:
        step, (rows, width) = self._step, x.shape
        low = step.queue.empty((rows, self.pair.a.shape[-2]), x.dtype)
        self._run("exq_shrink", launches, step.packed, aligned(step.queue, x) if width % 8 else x, low)
        return low

    def forward(self, x: torch.Tensor) -> Update:
        self._low = self._shrunk(self.pair.shrinks_input, x)
        return Update(self._low, self._step.packed, self.pair.b)

    def input_gradient(self, grad: torch.Tensor) -> tuple[torch.Tensor | None, Update | None]:
        """Returns the adapters' share: as a tensor if they have dropout, and otherwise as an update."""
        step, pair = self._step, self.pair
        self._low_grad = self._shrunk(pair.shrinks_grad, grad)
        if not pair.drops:
            return None, Update(self._low_grad, step.packed, pair.a)
        total = step.queue.empty((grad.shape[0], pair.a.shape[-1]), grad.dtype)
        self._run("exq_expand_dropped", pair.shrinks_input, step.packed, total, self._low_grad)
        return total, None

    def weight_gradients(self, x: torch.Tensor, grad: torch.Tensor) -> None:
        """It must follow `input_gradient`, but needs no `forward`. After `gate_backward`, it finds only the rest."""
        step = self._step
        if self._outers:
            low = self._shrunk(self.pair.shrinks_input, x) if self._low is None else self._low
            grad = aligned(step.queue, grad) if grad.shape[1] % 8 else grad
            grads, is_written = step.factor_gradients(self._outers)
            second = grad.data_ptr(), low.data_ptr(), grad.stride()[0]
            self._run("exq_outer", self._outers, grads, x, self._low_grad, second, is_written)

    def shares_gate_with(self, after: "LowRank") -> bool:
        has_lows = self._low is not None and after._low is not None
        return self.pair.precedes_gate and after.pair.follows_gate and has_lows

    def gate_backward(self, after: "LowRank", gated: Any) -> None:
        """Runs the backward of the gate that lies between the two, and finds our B's gradient and its A's."""
        step, own, theirs = self._step, self.pair.outers_by_side, after.pair.outers_by_side
        arguments = abi.GatedOuter.from_buffer_copy(bytes(gated) + own[1][0] + theirs[0][0])
        grads, is_written = step.factor_gradients(own[1])
        for products, low in (arguments.before, self._low.data_ptr()), (arguments.after, after._low_grad.data_ptr()):
            _HEADER.pack_into(products, 0, 0, low, 0, 0, low, 0, grads.data_ptr(), 0, 0, 0, is_written)
        step.queue.run("exq_gated_outer", arguments)
        self._outers, after._outers = own[0], theirs[1]
