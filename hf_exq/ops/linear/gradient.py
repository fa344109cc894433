"""The gradient of a quantized matmul's input."""

import functools
from collections.abc import Sequence

import torch

from hf_exq.ops.launch import abi, pinned
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import DeviceLimits, hopper_shape
from hf_exq.ops.layout import SCALE_TYPES, STAGE, TILE, Layout, ceil_div
from hf_exq.ops.linear.matmul import (
    DENSE_BITS,
    Part,
    Parts,
    by_input,
    dense_columns,
    describe_weights,
    point_at,
    slice_outputs,
)
from hf_exq.ops.linear.update import Matrix, Update

CUBLAS_ROWS = 4096  # From here on, cuBLAS is faster than Hopper's transposed matmul by more than dequantizing costs.


@functools.lru_cache(maxsize=1024)
def transposed_layout(limits: DeviceLimits, layouts: tuple[Layout, ...]) -> Layout | None:
    """Returns the sizes in which Hopper's matmul sees the transpose of these weights, or None if it cannot."""
    first = layouts[0]
    is_usual = first.bits == 4 and not first.encoding and SCALE_TYPES[first.scale_type].itemsize == 2
    if not (limits.hopper and is_usual) or any(each.out_features % TILE for each in layouts[:-1]):
        return None
    outputs = sum(each.out_features for each in layouts)
    return first._replace(
        in_features=outputs, out_features=first.in_features, stages=ceil_div(outputs, STAGE), span=TILE
    )


@functools.lru_cache(maxsize=1024)
def _prepare(limits: DeviceLimits, layouts: tuple[Layout, ...], rows: int, dtype: torch.dtype) -> bytes | None:
    if rows >= CUBLAS_ROWS or (layout := transposed_layout(limits, layouts)) is None:
        return None
    shape = hopper_shape(limits, rows, layout.tiles, layout.stages, layout.stage_bytes)
    sizes = {"rows": rows, "inputs": layout.in_features, "dtype": abi.DTYPE_CODES[dtype]}
    matmul = abi.Matmul(weights=describe_weights((layout,)), **sizes, **shape._asdict())
    return bytes(abi.TransposedMatmul(matmul, describe_weights(layouts)))


def input_gradient(
    queue: Queue,
    grad: torch.Tensor,
    parts: Sequence[Part],
    total: torch.Tensor | None,
    update: Update | None = None,
    b: Matrix | None = None,
) -> torch.Tensor:
    """Returns `grad` times the parts' weights, plus the `update`. A contiguous `total` is added to in place.

    If the update's `low` is `grad` times the transpose of a matrix `b`, dequantized weights can have it merged in.
    """
    (rows, outputs), stride, weight = grad.shape, grad.stride()[0], parts[0].weight
    template = _prepare(queue.library.limits, Parts(parts).layouts, rows, grad.dtype)
    if template is None or weight.order is not None or stride % 8 or stride < outputs or grad.data_ptr() % 16:
        return _through_cublas(queue, grad, parts, total, update, b)
    if pinned.allocations:
        parts = [Part(pinned.fetched(queue, part.weight)) for part in parts]
    out = queue.empty((rows, weight.layout.in_features), grad.dtype) if total is None else total
    arguments = abi.TransposedMatmul.from_buffer_copy(template)
    point_at(arguments.stored, parts)
    matmul = arguments.matmul
    matmul.x, matmul.x_stride, matmul.residual = grad.data_ptr(), stride, abi.address(total)
    matmul.out, matmul.out_stride = out.data_ptr(), weight.layout.in_features
    if update is not None:
        matmul.update = update.described()
    if matmul.splits > 1:
        partials = queue.empty((matmul.splits, rows, TILE * matmul.weights.tiles), torch.float32)
        matmul.partials = partials.data_ptr()
    queue.run("exq_matmul_transposed", arguments)
    return out


def _through_cublas(
    queue: Queue,
    grad: torch.Tensor,
    parts: Sequence[Part],
    total: torch.Tensor | None,
    update: Update | None,
    b: Matrix | None,
) -> torch.Tensor:
    weight, outputs = parts[0].weight, grad.shape[1]
    is_plain = weight.layout.bits != DENSE_BITS and weight.order is None
    merged = (
        (update, b)
        if update and b and is_plain and not any(part.weight.layout.out_features % 4 for part in parts[:-1])
        else None
    )
    if update and not merged:
        total = torch.mm(update.low, update.factor) if total is None else total.addmm_(update.low, update.factor)
    step = outputs if weight.layout.bits == DENSE_BITS else slice_outputs(weight.layout.in_features)
    for first in range(0, outputs, step):
        own = grad if step >= outputs else grad[:, first : first + step]
        dense = by_input(dense_columns(queue, parts, first, own.shape[1], grad.dtype, merged), weight)
        total = torch.mm(own, dense) if total is None else total.addmm_(own, dense)
        del dense
    return total  # type: ignore[return-value]
