"""The row-wise steps of training: RMSNorm's backward, and the gate."""

from typing import Any

import torch

from hf_exq.ops.experts.matmul import Gating
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.rowwise import Norm


def norm_backward(
    queue: Queue,
    x: torch.Tensor,
    grad: torch.Tensor,
    norm: Norm,
    out: torch.Tensor,
    addend: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Writes addend + the gradient of scale * norm(x). `out` may be `grad`, and `addend` is strided like it.

    If the weight is several rows long, the rows take its pieces in turn.
    """
    addresses = x.data_ptr(), grad.data_ptr(), norm.weight.data_ptr(), abi.address(addend), out.data_ptr()
    strides, dtype = (x.stride()[0], grad.stride()[0], out.stride()[0]), abi.DTYPE_CODES[x.dtype]
    norms = norm.weight.numel() // x.shape[1]
    arguments = abi.NormBackward(*addresses, *strides, *x.shape, dtype, norm.offset, norm.eps, scale, norms)
    queue.run("exq_norm_backward", arguments)
    return out


def norm_weight_gradient(x: torch.Tensor, grad: torch.Tensor, eps: float, size: int = 0) -> torch.Tensor:
    """Returns the fp32 gradient of the weight of a norm along the last dimension, or of a weight of `size`."""
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps).mul_(grad).reshape(-1, size or x.shape[-1]).sum(0)


def describe_gate(
    gates: torch.Tensor, ups: torch.Tensor, inner: torch.Tensor, gating: Gating, is_backward: bool
) -> Any:
    addresses = gates.data_ptr(), ups.data_ptr(), inner.data_ptr()
    return abi.Gated(*addresses, gates.stride(0), *inner.shape, abi.DTYPE_CODES[inner.dtype], is_backward, gating)


def gate(queue: Queue, gates: torch.Tensor, ups: torch.Tensor, gating: Gating) -> torch.Tensor:
    """Returns the gated `ups`, which are strided like `gates`."""
    inner = queue.empty(gates.shape, gates.dtype)
    queue.run("exq_gated", describe_gate(gates, ups, inner, gating, False))
    return inner


def gate_backward(
    queue: Queue, gates: torch.Tensor, ups: torch.Tensor, grad: torch.Tensor, gating: Gating
) -> torch.Tensor:
    """Replaces `gates` and `ups` by their gradients, and the contiguous `grad` by the forward's result."""
    queue.run("exq_gated", describe_gate(gates, ups, grad, gating, True))
    return grad
