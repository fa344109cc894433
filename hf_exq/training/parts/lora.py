"""The thin products of a projection's adapters. The quantized matmuls add the wide ones, as an `Update`."""

from typing import Any

import torch

from hf_exq.ops.experts.op import Groups
from hf_exq.ops.launch import abi
from hf_exq.ops.linear.matmul import Update
from hf_exq.ops.rowwise import aligned
from hf_exq.ops.training.factors import PackedPair
from hf_exq.training.step import Step


class LowRank:
    """One use of a pair of packed factors, on `step.rows`, or on rows that `groups` has sorted by expert."""

    def __init__(self, step: Step, pair: PackedPair, groups: Groups | None = None) -> None:
        self._step, self._pair, self._groups, self._first_row = step, pair, groups, step.rows.start
        self._low: Any = None  # the input times A

    def _run(
        self, kernel: str, launches: list[bytes], factors: torch.Tensor, *sides: Any, accumulates: bool = False
    ) -> None:
        """Each of the `sides` is an x and its `low`."""
        step, groups = self._step, self._groups
        for template in launches:
            arguments = abi.ThinProducts.from_buffer_copy(template)
            for side, (x, low) in enumerate(sides):
                arguments.x[side], arguments.x_strides[side], arguments.low[side] = (
                    x.data_ptr(),
                    x.stride(0),
                    low.data_ptr(),
                )
            arguments.factors, arguments.rows, arguments.accumulates = factors.data_ptr(), x.shape[0], accumulates
            arguments.multiprocessors = step.queue.library.limits.multiprocessors
            if step.seed is not None:
                arguments.seed, arguments.first_row = step.seed.data_ptr(), self._first_row
            if groups and groups.batches:
                arguments.ends, arguments.choices = groups.ends.data_ptr(), groups.batches.struct
            step.queue.run(kernel, arguments)

    def _shrunk(self, launches: list[bytes], x: torch.Tensor) -> torch.Tensor:
        queue = self._step.queue
        low = queue.empty((x.shape[0], self._pair.a.shape[-2]), x.dtype)
        self._run("exq_shrink", launches, self._step.packed, (aligned(queue, x), low))
        return low

    def forward(self, x: torch.Tensor) -> Update:
        self._low = self._shrunk(self._pair.shrinks_input, x)
        return Update(self._low, self._pair.b.view(self._step.packed))

    def input_gradient(self, grad: torch.Tensor) -> tuple[torch.Tensor | None, Update | None]:
        """Returns the adapters' share: as a tensor if they have dropout, and otherwise as an update."""
        step, pair = self._step, self._pair
        self._low_grad = self._shrunk(pair.shrinks_grad, grad)
        if not pair.drops:
            return None, Update(self._low_grad, pair.a.view(step.packed))
        total = step.queue.empty((grad.shape[0], pair.a.shape[-1]), grad.dtype)
        self._run("exq_expand_dropped", pair.shrinks_input, step.packed, (total, self._low_grad))
        return total, None

    def weight_gradients(self, x: torch.Tensor, grad: torch.Tensor) -> None:
        """It must follow `input_gradient`, but needs no `forward`."""
        step, pair = self._step, self._pair
        if pair.outers:
            low = self._shrunk(pair.shrinks_input, x) if self._low is None else self._low
            grads, is_written = step.factor_gradients(pair)
            sides = (aligned(step.queue, x), self._low_grad), (aligned(step.queue, grad), low)
            self._run("exq_outer", pair.outers, grads, *sides, accumulates=is_written)
