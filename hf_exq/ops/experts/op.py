"""Each row times its own expert's weight, as a `torch.library` op with its gradient.

The host limits a training step, so what a layer's projections share is computed once, and the dispatcher is skipped.
"""

from typing import Any, NamedTuple, Self

import torch
from torch.nn.functional import grouped_mm, pad

from hf_exq.log import warn_once
from hf_exq.ops.experts.layout import dequantize_stack, expert_of
from hf_exq.ops.experts.matmul import MAX_EXPERTS, Choices, Stack, Stacks, project
from hf_exq.ops.launch import library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import TILE, KernelWeight, Layout
from hf_exq.ops.linear.op import is_traced, linear


class Groups(NamedTuple):
    """Rows that are sorted by expert. Those that go to none come last."""

    experts: torch.Tensor  # [rows]; the number of experts for none
    ends: torch.Tensor  # int32 [experts]
    dense_ends: torch.Tensor  # `ends`, with unchosen rows as the last expert's, so that torch writes them
    is_unchosen: Any  # [rows, 1], or None in the fused training step, where every row is chosen
    batches: Choices | None  # None where the kernels do not run

    @classmethod
    def of(cls, experts: torch.Tensor, ends: torch.Tensor) -> Self:
        kernels = None if is_traced(experts) or len(ends) > MAX_EXPERTS else library.find(experts.device)
        column = experts[:, None]
        batches = Choices(Queue(kernels), column.int(), len(ends)) if kernels and experts.numel() else None
        return cls(experts, ends, pad(ends[:-1], (0, 1), value=len(experts)), column == len(ends), batches)

    @classmethod
    def sort(cls, choices: torch.Tensor, count: int) -> tuple[Self, torch.Tensor]:
        """Returns these rows' groups, and each sorted row's original index. The host does not wait for the device."""
        experts, rows = (choices.long().clamp(-1, count) % (count + 1)).sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=choices.device), right=True, out_int32=True)
        return cls.of(experts, ends), rows

    def slices(self) -> list[tuple[int, slice]]:
        """Returns each expert that has rows, with those rows. The host waits for the device."""
        ends = self.ends.tolist()
        bounds = enumerate(zip([0, *ends], ends, strict=False))
        return [(expert, slice(first, end)) for expert, (first, end) in bounds if end > first]


def dense_grouped_linear(x: torch.Tensor, weights: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Multiplies each row by its expert's dense [in, out] weight. Rows without an expert take the last one's."""
    _, inputs, outputs = weights.shape
    if inputs % 8 or outputs % 8:  # torch's kernels take rows of a multiple of 16 bytes
        x, weights = pad(x, (0, -inputs % 8)), pad(weights, (0, -outputs % 8, 0, -inputs % 8))
    weights = weights if weights.mT.is_contiguous() else weights.contiguous()
    out = grouped_mm(x.contiguous(), weights, offs=groups.dense_ends)
    return out[:, :outputs] if outputs % 8 else out  # a slice's gradient is a copy


def grouped_linear(x: torch.Tensor, stack: KernelWeight, groups: Groups) -> torch.Tensor:
    """Multiplies each row by its expert's packed weight. Rows without an expert give zeros."""
    if is_traced(x):
        return _grouped_op(x, stack.records, stack.order, list(stack.layout), groups.experts, groups.ends)
    return _GroupedLinear.apply(x, *stack, groups)


def _product(x: torch.Tensor, stack: KernelWeight, groups: Groups) -> torch.Tensor:
    kernels = library.find(x.device)
    if kernels and x.dtype in kernels.dtypes and groups.batches:
        out = x.new_zeros(len(x), TILE * stack.layout.tiles)
        return project(Queue(kernels), x.contiguous(), Stacks((Stack(stack),)), groups.batches, out).contiguous()
    if kernels:
        dtypes = "16-bit dtypes or fp32" if torch.float32 in kernels.dtypes else "16-bit dtypes"
        warn_once(f"experts run one by one, which is slow. The kernels take up to {MAX_EXPERTS}, in {dtypes}.")
    out = x.new_zeros(len(x), stack.layout.out_features)
    for expert, rows in groups.slices():
        out[rows] = linear(x[rows], expert_of(stack, expert))
    return out


def _gradient(grad: torch.Tensor, stack: KernelWeight, groups: Groups) -> torch.Tensor:
    """Returns the input's gradient. The whole stack is dequantized for the length of this call."""
    product = dense_grouped_linear(grad, dequantize_stack(stack, grad.dtype), groups)
    return product.masked_fill(groups.is_unchosen, 0).contiguous()


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, records, order, ctx.layout, ctx.groups = inputs
        ctx.save_for_backward(records, order)
        return _product(x, KernelWeight(records, order, ctx.layout), ctx.groups).detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        records, order = ctx.saved_tensors
        if is_traced(grad := grads[0]):
            grad_x = _backward_op(grad, records, order, list(ctx.layout), ctx.groups.experts, ctx.groups.ends)
        else:
            grad_x = _gradient(grad, KernelWeight(records, order, ctx.layout), ctx.groups)
        return grad_x, None, None, None, None


@torch.library.custom_op("hf_exq::grouped_linear", mutates_args=())
def _grouped_op(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], experts: torch.Tensor,
    ends: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    return _product(x, KernelWeight(records, order, Layout(*layout)), Groups.of(experts, ends))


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
    return _gradient(grad, KernelWeight(records, order, Layout(*layout)), Groups.of(experts, ends))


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
