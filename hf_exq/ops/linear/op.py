"""The quantized linear as a `torch.library` op, with its gradient."""

from typing import Any

import torch

from hf_exq.log import warn_once
from hf_exq.ops.launch import library, pinned
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import NARROW_ROWS
from hf_exq.ops.layout import KernelWeight, Layout
from hf_exq.ops.linear import matmul, reference
from hf_exq.ops.linear.checks import check_arguments, check_weight
from hf_exq.ops.linear.repeat import LaunchLog

_LAST_CALL = "_exq_last_call"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def dequantize(weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    """Returns the dense [out, in] weight."""
    return _dequantize_op(weight.records, weight.order, list(weight.layout), dtype)


def linear(x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x @ weight.T + bias, in the dtype of x or of autocast."""
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and not x.is_meta:
        device_type = x.device.type
        x = x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x
    # The dispatcher costs more than the launch, so it is skipped where nothing could be listening.
    if is_traced(x):
        return _linear_op(x, weight.records, weight.order, list(weight.layout), bias)
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight.records, weight.order, weight.layout, bias)
    return _linear(x, weight, bias)


def dense_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """x @ weight.T + bias for an unquantized weight, on the kernels if they take these tensors as they are."""
    kernels, (outputs, inputs) = library.find(x.device), weight.shape
    are_plain = all(
        each is None
        or (type(each) in _PLAIN and (each.device, each.dtype) == (x.device, x.dtype) and each.is_contiguous())
        for each in (weight, bias)
    )
    fits = x.shape[-1] == inputs and inputs % 8 == 0 and x.numel() and not torch.is_autocast_enabled(x.device.type)
    if kernels is None or x.dtype not in kernels.dtypes or not (fits and are_plain and is_plain_inference(x)):
        return torch.nn.functional.linear(x, weight, bias)
    out, rows = x.new_empty((*x.shape[:-1], outputs)), x.reshape(-1, inputs).contiguous()
    matmul.matmul(Queue(kernels), rows, (matmul.Part(matmul.dense_weight(weight), bias),), out.view(-1, outputs))
    return out


def forget_last_call(records: torch.Tensor) -> None:
    """Makes the next call wait for all earlier kernels before it reads these records, as one may be writing them."""
    records.__dict__.pop(_LAST_CALL, None)


def is_plain_inference(x: torch.Tensor) -> bool:
    """Whether neither autograd nor any tracer has to see what is done with x."""
    return not (is_traced(x) or torch.is_grad_enabled())


def is_traced(x: torch.Tensor) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _linear(x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None) -> torch.Tensor:
    kernels = library.find(x.device)
    if kernels is not None:
        return _linear_on_kernels(kernels, x, weight, bias)
    check_arguments(x, weight, bias)
    if not x.is_cpu:  # The CPU backend has said why it is missing.
        warn_once(f"layers on the {x.device.type} device run on a slow PyTorch path. Use an NVIDIA GPU or the CPU.")
    return reference.linear(x, weight, bias).contiguous()


def _linear_on_kernels(
    kernels: Library, x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None
) -> torch.Tensor:
    records, order, layout = weight
    device = x.device
    key: tuple[Any, ...] = (records.data_ptr(), layout, x.shape, x.dtype, device, x.is_contiguous(), x.data_ptr() % 16)
    key += () if order is None else (order.data_ptr(),)
    key += () if bias is None else (bias.data_ptr(), bias.dtype, bias.shape, bias.stride())
    last = records.__dict__.get(_LAST_CALL)
    if last is not None and last.key == key:
        # Kernels may read early only what nothing in flight writes. An earlier call has read these weights, so no
        # repack is under way, but a bias may be in training.
        return last.run(kernels, x, overlap=bias is None)

    check_arguments(x, weight, bias)
    given_bias, bias = bias, None if bias is None else bias.to(x.dtype).contiguous()
    if x.dtype not in kernels.dtypes:
        warn_once(
            f"{x.dtype} inputs dequantize the weights on every call, which is slow. "
            f"The kernels on this device take {' or '.join(map(str, kernels.dtypes))}."
        )
        return torch.nn.functional.linear(x, matmul.dequantize(Queue(kernels), weight, x.dtype), bias)

    out = x.new_empty((*x.shape[:-1], layout.out_features))
    if not x.numel():
        return out
    rows = x.reshape(-1, layout.in_features)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    repeats = x.is_contiguous() and bias is given_bias and len(rows) < kernels.limits.cublas_rows(layout)
    repeats = repeats and (len(rows) <= NARROW_ROWS or not pinned.holds(records))  # A fetched copy moves.
    queue = LaunchLog(kernels, rows, out) if repeats else Queue(kernels)
    matmul.matmul(queue, rows, (matmul.Part(weight, bias),), out.view(-1, layout.out_features))
    if isinstance(queue, LaunchLog):
        setattr(records, _LAST_CALL, queue.finish(key))
    return out


def _dequantize(weight: KernelWeight, dtype: torch.dtype) -> torch.Tensor:
    check_weight(weight)
    if kernels := library.find(weight.records.device):
        return matmul.dequantize(Queue(kernels), weight, dtype)
    return reference.dequantize(weight, dtype)


@torch.library.custom_op("hf_exq::dequantize", mutates_args=())
def _dequantize_op(
    records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return _dequantize(KernelWeight(records, order, Layout(*layout)), dtype).contiguous()


@_dequantize_op.register_fake
def _(records: torch.Tensor, order: torch.Tensor | None, layout: list[int], dtype: torch.dtype) -> torch.Tensor:
    sizes = Layout(*layout)
    return records.new_empty((sizes.out_features, sizes.in_features), dtype=dtype)


@torch.library.custom_op("hf_exq::linear", mutates_args=())
def _linear_op(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], bias: torch.Tensor | None
) -> torch.Tensor:
    return _linear(x, KernelWeight(records, order, Layout(*layout)), bias)


@_linear_op.register_fake
def _(
    x: torch.Tensor, records: torch.Tensor, order: torch.Tensor | None, layout: list[int], bias: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], Layout(*layout).out_features))


def _keep_packed_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor | None) -> None:
    _, records, order, ctx.layout, _ = inputs
    ctx.save_for_backward(records, order)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    records, order = ctx.saved_tensors
    needs_x, *_, needs_bias = ctx.needs_input_grad
    weight = KernelWeight(records, order, Layout(*ctx.layout))
    grad_x = grad @ (dequantize if is_traced(grad) else _dequantize)(weight, grad.dtype) if needs_x else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if needs_bias else None
    return grad_x, None, None, None, grad_bias


_linear_op.register_autograd(_backward, setup_context=_keep_packed_weight)


class _Linear(torch.autograd.Function):
    """The same op and gradient, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, records, order, layout, bias = inputs
        _keep_packed_weight(ctx, inputs, None)
        return _linear(x, KernelWeight(records, order, layout), bias).detach()  # A view could not change in place.

    backward = staticmethod(_backward)
