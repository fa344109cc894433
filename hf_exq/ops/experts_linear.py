"""Each row times its own expert's weight, as a `torch.library` op with its gradient."""

from typing import Any, NamedTuple, Self

import torch
from torch.nn.functional import grouped_mm, pad

from hf_exq.log import warn_once
from hf_exq.ops import library
from hf_exq.ops.experts import MAX_EXPERTS, Choices, Stack, Stacks, project
from hf_exq.ops.experts_layout import dequantize_stack, expert_of
from hf_exq.ops.layout import TILE, KernelWeight, Layout
from hf_exq.ops.linear import linear
from hf_exq.ops.queue import Queue


class Groups(NamedTuple):
    """Rows that are sorted by expert. Those that go to none come last."""

    experts: torch.Tensor  # int64 [rows]; the number of experts for none
    ends: torch.Tensor  # int32 [experts]

    @classmethod
    def sort(cls, choices: torch.Tensor, count: int) -> tuple[Self, torch.Tensor]:
        """The groups of these rows, and which row each sorted one is. The host does not wait."""
        experts, rows = choices.long().where((choices >= 0) & (choices < count), count).sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=choices.device), right=True, out_int32=True)
        return cls(experts, ends), rows

    def slices(self) -> list[tuple[int, slice]]:
        """Each expert that has rows, with them. The host waits."""
        ends = self.ends.tolist()
        bounds = enumerate(zip([0, *ends], ends, strict=False))
        return [(expert, slice(first, end)) for expert, (first, end) in bounds if end > first]


def dense_grouped_linear(x: torch.Tensor, weights: torch.Tensor, groups: Groups) -> torch.Tensor:
    """For dense [experts, in, out] `weights`. Rows without an expert take the last, or they would hold garbage."""
    _, inputs, outputs = weights.shape
    if inputs % 8 or outputs % 8:  # torch's kernels take rows of a multiple of 16 bytes
        x, weights = pad(x, (0, -inputs % 8)), pad(weights, (0, -outputs % 8, 0, -inputs % 8))
    weights = weights if weights.mT.is_contiguous() else weights.contiguous()
    return grouped_mm(x.contiguous(), weights, offs=pad(groups.ends[:-1], (0, 1), value=len(x)))[:, :outputs]


def grouped_linear(x: torch.Tensor, stack: KernelWeight, groups: Groups) -> torch.Tensor:
    """[rows, in] to [rows, out]. Rows without an expert give zeros."""
    return _grouped_op(x, stack.records, stack.order, list(stack.layout), *groups)


@torch.library.custom_op("hf_exq::grouped_linear", mutates_args=())
def _grouped_op(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], experts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    stack = KernelWeight(records, order, Layout(*layout))
    kernels, count = library.find(x.device), len(ends)
    if kernels and x.dtype in kernels.dtypes and count <= MAX_EXPERTS:
        queue, out = Queue(kernels), x.new_zeros(len(x), TILE * stack.layout.tiles)
        choices = Choices(queue, experts.int()[:, None], count)
        return project(queue, x.contiguous(), Stacks((Stack(stack),)), choices, out).contiguous()
    if kernels:
        warn_once(f"experts run one by one, which is slow. The kernels take up to {MAX_EXPERTS}, in 16-bit dtypes.")
    out = x.new_zeros(len(x), stack.layout.out_features)
    for expert, rows in Groups(experts, ends).slices():
        out[rows] = linear(x[rows], expert_of(stack, expert))
    return out


@_grouped_op.register_fake
def _(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], experts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    return x.new_empty(x.shape[0], Layout(*layout).out_features)


@torch.library.custom_op("hf_exq::grouped_linear_backward", mutates_args=())
def _backward_op(
    grad: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], experts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """One projection is dense for as long as this call lasts."""
    weights = dequantize_stack(KernelWeight(records, order, Layout(*layout)), grad.dtype)
    return dense_grouped_linear(grad, weights, Groups(experts, ends)).where((experts < len(ends))[:, None], 0)


@_backward_op.register_fake
def _(
    grad: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], experts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    return grad.new_empty(grad.shape[0], Layout(*layout).in_features)


def _keep_packed_stack(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, records, order, ctx.layout, experts, ends = inputs
    ctx.save_for_backward(records, order, experts, ends)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    records, order, experts, ends = ctx.saved_tensors
    return _backward_op(grad, records, order, ctx.layout, experts, ends), None, None, None, None, None


_grouped_op.register_autograd(_backward, setup_context=_keep_packed_stack)
