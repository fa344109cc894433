"""The kernels of Qwen4's residual streams. A row holds its streams side by side."""

from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import SCALE_TYPES, STAGE, TILE
from hf_exq.ops.linear.matmul import DENSE_BITS, Part, describe_weights, point_at
from hf_exq.ops.rowwise import Norm

MAX_STREAMS, MAX_WIDTH = abi.CONSTANTS["MAX_STREAMS"], 8192  # A block keeps a stream in shared memory.
NARROW_STREAMS, NARROW_RANK = abi.CONSTANTS["NARROW_STREAMS"], 1024
NARROW_ROWS = 128  # For more, separate matmuls are faster than `mix_narrow`.


class Sum(NamedTuple):
    """Streams, and any branch that has yet to be added to them. The next kernel that reads them adds it."""

    values: torch.Tensor
    branch: torch.Tensor | None = None
    logits: torch.Tensor | None = None  # [rows, streams]; they give the branch's weights


def _describe(streams: Sum, count: int, summed: torch.Tensor | None, norm: Norm | None, normed: Any) -> Any:
    values = streams.values
    return abi.Streams(
        *map(abi.address, (*streams, norm and norm.weight, summed, normed)),
        values.stride(0),
        0 if summed is None else summed.stride(0),
        len(values),
        count,
        values.shape[1] // count,
        abi.DTYPE_CODES[values.dtype],
        norm.eps if norm else 0,
    )


def add(queue: Queue, streams: Sum) -> torch.Tensor:
    """Returns the streams with their branch added."""
    if streams.logits is None:
        return streams.values
    summed = queue.empty(streams.values.shape, streams.values.dtype)
    queue.run("exq_add_to_streams", _describe(streams, streams.logits.shape[1], summed, None, None))
    return summed


def add_and_norm(queue: Queue, streams: Sum, count: int, norm: Norm, summed: torch.Tensor | None) -> torch.Tensor:
    """Returns the sum with each stream normalised. The sum itself is written to `summed`, if that is given."""
    normed = queue.empty(streams.values.shape, streams.values.dtype)
    queue.run("exq_add_to_streams", _describe(streams, count, summed, norm, normed))
    return normed


def activate(queue: Queue, x: torch.Tensor, count: int, out: torch.Tensor) -> torch.Tensor:
    """Writes out = silu(x / count). Both are contiguous, and may be one."""
    arguments = abi.StreamsActivation(x.data_ptr(), out.data_ptr(), x.numel(), count, abi.DTYPE_CODES[x.dtype])
    queue.run("exq_activate_streams", arguments)
    return out


def gated_mean(queue: Queue, gates: torch.Tensor, normed: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Writes out = the mean over the streams of sigmoid(gates) * normed."""
    (rows, width), addresses = out.shape, map(abi.address, (gates, normed, out))
    sizes = out.stride(0), rows, normed.shape[1] // width, width, abi.DTYPE_CODES[out.dtype]
    queue.run("exq_mean_of_streams", abi.StreamsMean(*addresses, *sizes))
    return out


def takes_narrow(rows: int, count: int, down: Part, up: Part, inject: Part | None) -> bool:
    """Whether `mix_narrow` takes these linears, if they have no adapters."""
    first, second = down.weight.layout, up.weight.layout
    is_plain = all(each.bias is None and each.weight.order is None for each in (down, up, inject or up))
    has_format = not (first.encoding or second.encoding) and first.bits == second.bits
    has_format &= first.bits == DENSE_BITS or first.span == second.span
    has_format &= torch.float32 not in (SCALE_TYPES[first.scale_type], SCALE_TYPES[second.scale_type])
    has_format &= inject is None or inject.weight.layout.bits == DENSE_BITS
    has_sizes = (
        count == NARROW_STREAMS and first.out_features <= NARROW_RANK and not first.in_features % (count * STAGE)
    )
    return is_plain and has_format and has_sizes and rows <= NARROW_ROWS


def mix_narrow(
    queue: Queue,
    streams: Sum,
    norm: Norm,
    parts: tuple[Part, Part, Part | None],
    summed: torch.Tensor | None,
    out: torch.Tensor,
) -> torch.Tensor | None:
    """Does `add_and_norm`, `activate` and `gated_mean` with the linears between. Returns the injection's logits."""
    (down, up, inject), (rows, width) = parts, out.shape
    count, tiles = streams.values.shape[1] // width, down.weight.layout.tiles
    partials = queue.empty((rows, count, TILE * (tiles + 1)), torch.float32)
    logits = None if inject is None else queue.empty((rows, count), out.dtype)
    arguments = abi.StreamsMix(
        _describe(streams, count, summed, norm, None),
        *(describe_weights((each.weight.layout,)) for each in (down, up)),
        *map(abi.address, (inject and inject.weight.records, partials, logits, out)),
        out.stride(0),
    )
    point_at(arguments.down, [down])
    point_at(arguments.up, [up])
    queue.run("exq_mix_streams_narrow", arguments)
    return logits
