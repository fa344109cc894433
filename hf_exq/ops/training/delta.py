"""The gated delta net on packed sequences, forwards and backwards. csrc/delta/training.cu has the formulas."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_exq.ops import delta
from hf_exq.ops.delta import HEAD_SIZE, DeltaRule
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.recurrence import States


class Segments(NamedTuple):
    """The sequences, as ExqDelta describes them."""

    tokens: torch.Tensor
    table: torch.Tensor
    lasts: torch.Tensor  # for each token, the last token of its sequence

    @classmethod
    def of(cls, kernels: Library, bounds: np.ndarray) -> "Segments":
        firsts, lengths = bounds[:-1], np.diff(bounds)
        tokens = np.zeros((bounds[-1], ctypes.sizeof(abi.StateToken) // 4), np.int32)
        tokens[:, abi.StateToken.index.offset // 4] = np.arange(bounds[-1]) - firsts.repeat(lengths)
        table = np.append(len(firsts), np.stack([firsts, lengths], axis=1)).astype(np.int32)
        lasts = (bounds[1:] - 1).repeat(lengths).astype(np.int64)
        on_device = [kernels.upload(each.tobytes()) for each in (tokens, table, lasts)]
        return cls(on_device[0], on_device[1], on_device[2].view(torch.int64))

    @property
    def states(self) -> States:
        """Each sequence starts from no state, and leaves none."""
        return States(self.tokens.data_ptr(), self.table.data_ptr())


class Kept(NamedTuple):
    """What the backward needs of the forward."""

    projected: torch.Tensor
    rates: torch.Tensor
    raw: torch.Tensor  # the output before its gated norm
    errors: torch.Tensor


class Gradients(NamedTuple):
    projected: torch.Tensor
    convolved: torch.Tensor
    beta: torch.Tensor  # fp32 [tokens, value heads], like the next
    log_decay: torch.Tensor


def _describe(queue: Queue, kept: Kept, rule: DeltaRule, segments: Segments, out: torch.Tensor | None) -> Any:
    """Returns the kernels' arguments, and the scratch that they point to."""
    mixed = delta.scan_scratch(queue, len(kept.raw), rule.heads)
    layer = delta.describe(queue, kept.projected, kept.rates, rule, segments.states, mixed, out)
    return abi.DeltaTraining(layer, kept.raw.data_ptr(), kept.errors.data_ptr()), mixed


def forward(
    queue: Queue, projected: torch.Tensor, rates: torch.Tensor, rule: DeltaRule, segments: Segments
) -> tuple[torch.Tensor, Kept]:
    shape = len(projected), rule.heads.value_heads * HEAD_SIZE
    out, raw = queue.empty(shape, projected.dtype), queue.empty(shape, projected.dtype)
    kept = Kept(projected, rates, raw, queue.empty(shape, torch.float32))
    arguments, _mixed = _describe(queue, kept, rule, segments, out)
    queue.run("exq_delta_forward", arguments)
    return out, kept


def backward(queue: Queue, kept: Kept, rule: DeltaRule, segments: Segments, grad: torch.Tensor) -> Gradients:
    rows, heads = len(grad), rule.heads
    scratch = queue.empty((abi.CONSTANTS["DELTA_SCRATCHES"], *grad.shape), torch.float32)
    projected, convolved = torch.empty_like(kept.projected), queue.empty((rows, heads.channels), grad.dtype)
    rates = queue.empty((2, heads.value_heads, rows), torch.float32)
    arguments, _mixed = _describe(queue, kept, rule, segments, None)
    arguments.grad, arguments.scratch, arguments.rate_grads = grad.data_ptr(), scratch.data_ptr(), rates.data_ptr()
    arguments.convolved_grad, arguments.projected_grad = convolved.data_ptr(), projected.data_ptr()
    queue.run("exq_delta_backward", arguments)
    # A token's decay is in the running sums of all later tokens of its sequence. In fp64, no other sequence leaks in.
    sums = rates[1].cumsum(1, dtype=torch.float64)
    return Gradients(projected, convolved, rates[0].T, ((sums[:, segments.lasts] - sums).float() + rates[1]).T)
