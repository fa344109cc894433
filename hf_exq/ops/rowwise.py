"""Kernels that work on each row of the activations: gathering, RMSNorm, the residual and the gate."""

import math
from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue


class Norm(NamedTuple):
    weight: torch.Tensor  # contiguous and 16-byte aligned, a multiple of 8 long
    eps: float
    offset: int = 0  # 1 if it multiplies by 1 + weight

    def add_to(self, arguments: Any) -> None:
        arguments.norm, arguments.norm_eps, arguments.norm_offset = self.weight.data_ptr(), self.eps, self.offset


class Activation(NamedTuple):
    """Stands for x * sigmoid(linear * x + cubic * x^3), which covers SiLU and GELU."""

    linear: float
    cubic: float = 0.0


SILU = Activation(1.0)
TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def gather(queue: Queue, x: torch.Tensor, columns: int, order: torch.Tensor | None, norm: Norm | None) -> torch.Tensor:
    """Returns x normalised, put in `order`, and padded with zeros to aligned rows of `columns` values."""
    rows, inputs = x.shape
    out = queue.empty((rows, columns), x.dtype)
    arguments = abi.Gather(
        x=x.data_ptr(),
        out=out.data_ptr(),
        order=abi.address(order),
        x_stride=x.stride(0),
        rows=rows,
        inputs=inputs,
        columns=columns,
        dtype=abi.DTYPE_CODES[x.dtype],
    )
    if norm is not None:
        norm.add_to(arguments)
    queue.run("exq_gather", arguments)
    return out


def aligned(queue: Queue, x: torch.Tensor) -> torch.Tensor:
    """Returns x, or if need be a copy whose rows are aligned and filled with zeros to a multiple of 8."""
    if (x.shape[1] | x.stride(0)) % 8 or x.data_ptr() % 16:
        return gather(queue, x, x.shape[1] + -x.shape[1] % 8, None, None)
    return x


def rms_norm(queue: Queue, x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return gather(queue, x, x.shape[1], None, norm)


def blend(
    queue: Queue,
    x: torch.Tensor,
    out: torch.Tensor,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    stream_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Writes out = (residual + scale * norm(x)) * stream_scale. `out` may be x, and `residual` is strided like it."""
    arguments = abi.Blend(
        x=x.data_ptr(),
        residual=abi.address(residual),
        out=out.data_ptr(),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        rows=x.shape[0],
        width=x.shape[1],
        dtype=abi.DTYPE_CODES[x.dtype],
        scale=scale,
    )
    if norm is not None:
        norm.add_to(arguments)
    if stream_scale is not None:
        arguments.stream_scale = stream_scale.data_ptr()
        arguments.stream_scale_dtype = abi.DTYPE_CODES[stream_scale.dtype]
    queue.run("exq_blend", arguments)
    return out


def gate(
    queue: Queue, gates: torch.Tensor, ups: torch.Tensor, out: torch.Tensor, activation: Activation | None = SILU
) -> torch.Tensor:
    """Writes out = activation(gates) * ups, or with no activation sigmoid(gates) * ups. `out` is contiguous."""
    addresses = [each.data_ptr() for each in (gates, ups, out)]
    sizes = gates.stride(0), ups.stride(0), *out.shape, abi.DTYPE_CODES[out.dtype]
    queue.run("exq_gate" if activation else "exq_sigmoid_gate", abi.Gate(*addresses, *sizes, activation or SILU))
    return out
