"""The row-wise steps of training: RMSNorm's backward, and the gate."""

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
    """Writes addend + the gradient of scale * norm(x). `out` may be `grad`, and `addend` is strided like it."""
    arguments = abi.NormBackward(
        x=x.data_ptr(),
        grad=grad.data_ptr(),
        addend=abi.address(addend),
        out=out.data_ptr(),
        x_stride=x.stride(0),
        grad_stride=grad.stride(0),
        out_stride=out.stride(0),
        rows=x.shape[0],
        width=x.shape[1],
        dtype=abi.DTYPE_CODES[x.dtype],
        scale=scale,
    )
    norm.add_to(arguments)
    queue.run("exq_norm_backward", arguments)
    return out


def norm_weight_gradient(x: torch.Tensor, grad: torch.Tensor, eps: float) -> torch.Tensor:
    """Returns the fp32 gradient of the weight of a norm along the last dimension."""
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps).mul_(grad).flatten(0, -2).sum(0)


def _gated(
    queue: Queue, gates: torch.Tensor, ups: torch.Tensor, inner: torch.Tensor, gating: Gating, is_backward: bool
) -> torch.Tensor:
    addresses = gates.data_ptr(), ups.data_ptr(), inner.data_ptr()
    dtype = abi.DTYPE_CODES[inner.dtype]
    queue.run("exq_gated", abi.Gated(*addresses, gates.stride(0), *inner.shape, dtype, is_backward, gating))
    return inner


def gate(queue: Queue, gates: torch.Tensor, ups: torch.Tensor, gating: Gating) -> torch.Tensor:
    """Returns the gated `ups`, which are strided like `gates`."""
    return _gated(queue, gates, ups, queue.empty(gates.shape, gates.dtype), gating, False)


def gate_backward(
    queue: Queue, gates: torch.Tensor, ups: torch.Tensor, grad: torch.Tensor, gating: Gating
) -> torch.Tensor:
    """Replaces `gates` and `ups` by their gradients, and the contiguous `grad` by the forward's result."""
    return _gated(queue, gates, ups, grad, gating, True)
