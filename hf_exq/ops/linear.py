"""The quantized linear as a `torch.library` op, with its gradient."""

from typing import Any

import torch

from hf_exq.ops import reference
from hf_exq.ops.layout import KernelWeight, Layout


def dequantize(weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    """The dense [out, in] weight."""
    return _dequantize_op(weight.records, weight.order, list(weight.layout), dtype)


def linear(x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x @ weight.T + bias, in the dtype of x or of autocast."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _linear_op(x, weight.records, weight.order, list(weight.layout), bias)


@torch.library.custom_op("hf_exq::dequantize", mutates_args=())
def _dequantize_op(
    records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return reference.dequantize(KernelWeight(records, order, Layout(*layout)), dtype).contiguous()


@_dequantize_op.register_fake
def _(records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype) -> torch.Tensor:
    sizes = Layout(*layout)
    return records.new_empty((sizes.out_features, sizes.in_features), dtype=dtype)


@torch.library.custom_op("hf_exq::linear", mutates_args=())
def _linear_op(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], bias: torch.Tensor | None
) -> torch.Tensor:
    return reference.linear(x, KernelWeight(records, order, Layout(*layout)), bias).contiguous()


@_linear_op.register_fake
def _(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], bias: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], Layout(*layout).out_features))


def _keep_packed_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, records, order, ctx.layout, _ = inputs
    ctx.save_for_backward(records, order)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    records, order = ctx.saved_tensors
    needs_x, *_, needs_bias = ctx.needs_input_grad
    grad_x = grad @ _dequantize_op(records, order, ctx.layout, grad.dtype) if needs_x else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if needs_bias else None
    return grad_x, None, None, None, grad_bias


_linear_op.register_autograd(_backward, setup_context=_keep_packed_weight)
