"""The quantized matmul on the kernels, with what can be fused around it."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops import rowwise
from hf_exq.ops.launch import abi, pinned
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import (
    NARROW_ROWS,
    DeviceLimits,
    MatmulShape,
    dense_shape,
    hopper_shape,
    narrow_shape,
    tiled_shape,
)
from hf_exq.ops.layout import SCALE_TYPES, STAGE, TILE, KernelWeight, Layout, ceil_div, input_columns
from hf_exq.ops.linear.lora import IN_MATMUL_ROWS, Adapters, LowRank, Mix
from hf_exq.ops.linear.update import Matrix, Update
from hf_exq.ops.rowwise import SILU, Activation, Norm

DENSE_SLICE_BYTES = 256 << 20
STAGED_NORM_INPUTS = 8192
DENSE_BITS = 16
_ADDRESSES, _WEIGHT_BYTES = struct.Struct("QQ"), ctypes.sizeof(abi.Weight)  # An ExqWeight starts with two addresses.


class Part(NamedTuple):
    """One linear. Up to three can run together if they agree in `shared_format` and in their order."""

    weight: KernelWeight
    bias: torch.Tensor | None = None  # contiguous, in the dtype of x
    adapters: Adapters = Adapters()


class Parts(tuple[Part, ...]):
    """Parts, with what every launch reads of them. A caller whose tensors stay in place can keep this."""

    layouts: tuple[Layout, ...]
    widths: list[int]
    addresses: list[tuple[int, int]]  # of each part's records and bias

    def __new__(cls, given: Iterable[Part]) -> "Parts":
        if isinstance(given, Parts):
            return given
        parts = super().__new__(cls, given)
        parts.layouts = tuple([weight.layout for weight, _, _ in parts])
        parts.widths = [layout.out_features for layout in parts.layouts]
        parts.addresses = [
            (weight.records.data_ptr(), 0 if bias is None else bias.data_ptr()) for weight, bias, _ in parts
        ]
        return parts


def dense_weight(weight: torch.Tensor) -> KernelWeight:
    """Wraps an unquantized weight. It must be contiguous, aligned, in the dtype of x, and a multiple of 8 wide."""
    outputs, inputs = weight.shape
    return KernelWeight(
        weight, None, Layout(inputs, outputs, DENSE_BITS, inputs, 1, ceil_div(inputs, STAGE), STAGE, 0, 0)
    )


def shared_format(layout: Layout) -> Layout:
    return layout._replace(out_features=0)


def alike_runs(parts: Sequence[Part], together: bool) -> list[Parts]:
    """Cuts parts into the runs that one matmul can take, such as q and k in Q4_K and then v in Q6_K.

    Parts that are known to go `together` are one run, even if their equal orders are different tensors.
    """
    if together:
        return [Parts(parts)]
    runs = itertools.groupby(parts, lambda part: (shared_format(part.weight.layout), id(part.weight.order)))
    return [Parts(run) for _, run in runs]


def can_stage_norm(x: torch.Tensor) -> bool:
    """Whether each block of a matmul can normalise x for itself."""
    return len(x) == 1 and x.shape[1] <= STAGED_NORM_INPUTS


def takes_update(limits: DeviceLimits, layouts: tuple[Layout, ...], rows: int) -> bool:
    is_hoppers = limits.hopper and layouts[0].bits != DENSE_BITS and NARROW_ROWS < rows < limits.cublas_rows(layouts[0])
    return is_hoppers and not any(each.out_features % 2 for each in layouts[:-1])


def keeps_ungated(limits: DeviceLimits, layouts: tuple[Layout, ...], rows: int) -> bool:
    first = layouts[0]
    is_suited = layouts == (first, first) and not first.out_features % 8 and takes_update(limits, layouts, rows)
    return is_suited and not _is_split(limits, first, rows)


@functools.lru_cache(maxsize=1024)
def _is_split(limits: DeviceLimits, half: Layout, rows: int) -> bool:
    return hopper_shape(limits, rows, 2 * half.tiles, half.stages, half.stage_bytes).splits > 1


def matmul(
    queue: Queue,
    x: torch.Tensor,
    parts: Sequence[Part],
    out: torch.Tensor,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    mix: Mix | None = None,
    activation: Activation = SILU,
    update: Update | None = None,
    ungated: torch.Tensor | None = None,
) -> None:
    """out = residual + the parts' outputs for norm(x), side by side, or if gated activation(first) * second.

    All are matrices with adjacent columns. `residual` is strided like `out`, and may be it.
    Adapters count only in a graph, as describing them costs more than a launch, and need aligned rows of x.
    Without a `mix`, a part has at most one term, with no bias.
    An `update` needs `takes_update`. `ungated` gets both parts' own outputs, and needs `keeps_ungated`.
    """
    rows, inputs = x.shape
    _, order, layout = parts[0].weight
    limits, low_rank = queue.library.limits, None
    is_whole = limits.is_cpu  # One kernel then does everything, for any weight and any number of rows.
    is_dense = layout.bits == DENSE_BITS and not is_whole
    is_narrow = rows <= NARROW_ROWS and not (is_dense or is_whole)
    through_cublas = (is_dense or rows >= limits.cublas_rows(layout)) and not isinstance(queue, Graph)
    in_matmul = is_narrow and rows <= IN_MATMUL_ROWS and order is None  # A needs the inputs in their own order
    if pinned.allocations and not (is_narrow or is_dense or through_cublas):
        parts = [part._replace(weight=pinned.fetched(queue, part.weight)) for part in parts]
    if isinstance(queue, Graph) and any(part.adapters.terms for part in parts):
        low_rank = LowRank(queue, x, [part.adapters for part in parts], mix, in_matmul)
        if order is not None:
            low_rank.shrink(x, norm)
    stride = x.stride()[0]
    if (
        order is not None
        or (inputs | stride) % 8
        or x.data_ptr() % 16
        or (rows > NARROW_ROWS and stride < inputs)  # TMA cannot copy rows that overlap.
        or (norm is not None and (through_cublas or not (is_whole or can_stage_norm(x))))
    ):
        columns = layout.columns if order is not None else ceil_div(inputs, 8) * 8
        x, norm = rowwise.gather(queue, x, columns, order, norm), None
    if low_rank is not None and order is None and not in_matmul:
        low_rank.shrink(x, norm)  # It follows the gather, which hides the reading of A.
    if through_cublas:
        _matmul_through_cublas(queue, x, parts, out, activation if gated else None, residual)
        return

    parts = Parts(parts)
    options = gated, norm is not None, low_rank is not None
    kernel, template = _prepare(limits, parts.layouts, *x.shape, x.dtype, *options)
    arguments = abi.Matmul.from_buffer_copy(template)
    point_at(arguments.weights, parts)
    arguments.x, arguments.x_stride = x.data_ptr(), x.stride()[0]
    arguments.out, arguments.out_stride = out.data_ptr(), out.stride()[0]
    if residual is not None:
        arguments.residual = residual.data_ptr()
    if norm is not None:
        norm.add_to(arguments)
    if gated:
        arguments.activation = activation
    if update is not None:
        arguments.update = update.described()
    if ungated is not None:
        arguments.ungated = ungated.data_ptr()
    if is_narrow and queue.is_settling:
        arguments.settles, queue.is_settling = True, False
    if low_rank is not None:
        low_rank.add_to(arguments)
    expands = low_rank is not None and not (is_narrow or is_whole)
    if arguments.splits > 1 or expands or (is_dense and gated):
        shape = (arguments.splits, rows, TILE * arguments.weights.tiles)
        partials = queue.empty(shape, torch.float32)
        arguments.partials = partials.data_ptr()
    queue.run(kernel, arguments)
    if expands:
        queue.run("exq_lora_expand", arguments)


@functools.lru_cache(maxsize=1024)
def _prepare(
    limits: DeviceLimits,
    layouts: tuple[Layout, ...],
    rows: int,
    inputs: int,
    dtype: torch.dtype,
    gated: bool,
    norm: bool,
    is_adapted: bool,
) -> tuple[str, bytes]:
    """Chooses the kernel, and returns it with its arguments as bytes, without the pointers."""
    tiles, first, spare = sum(layout.tiles for layout in layouts), layouts[0], 0
    if limits.is_cpu:
        kernel, launch_shape = "exq_matmul_general", MatmulShape(0, 0, 1, 1, 1, 0)
    elif first.bits == DENSE_BITS:
        outputs, warps = dense_shape(limits, rows, TILE * tiles, first.stages)
        kernel, launch_shape = "exq_matmul_dense", MatmulShape(0, TILE * tiles // outputs, warps, 1, 1, 0)
    elif rows <= NARROW_ROWS:
        # The choice decides which library is built, so it is made here. `run_narrow` only refuses a wrong one.
        has_rare_scales = SCALE_TYPES[first.scale_type] == torch.float32 and (not first.encoding or first.span == 32)
        is_general = is_adapted or has_rare_scales or inputs < first.columns
        kernel = "exq_matmul_general" if is_general else "exq_matmul_narrow"
        launch_shape, spare = narrow_shape(limits, rows, tiles, first, gated, 2 * inputs * norm, is_adapted)
    elif limits.hopper:
        kernel, launch_shape = "exq_matmul_hopper", hopper_shape(limits, rows, tiles, first.stages, first.stage_bytes)
    else:
        kernel, launch_shape = "exq_matmul_tiled", tiled_shape(limits, rows, tiles, first.stages, first.stage_bytes)
    arguments = abi.Matmul(
        weights=describe_weights(layouts),
        rows=rows,
        inputs=inputs,
        dtype=abi.DTYPE_CODES[dtype],
        gated=gated,
        low_rank=abi.LowRank(spare_warps=spare),
        **launch_shape._asdict(),
    )
    return first.kernel(kernel), bytes(arguments)


@functools.lru_cache(maxsize=1024)
def describe_weights(layouts: tuple[Layout, ...]) -> Any:
    first = layouts[0]
    weights = abi.Weights(
        stages=first.stages,
        bits=first.bits,
        span=first.span,
        scale_dtype=first.scale_type,
        has_zeros=first.has_zeros,
        scale_row_bytes=first.scale_row_bytes,
        code_bytes=first.code_bytes,
        tile_bytes=first.tile_bytes,
        stage_bytes=first.stage_bytes,
    )
    outputs = 0
    for part, layout in itertools.zip_longest(weights.parts, layouts):
        part.first_tile, part.first_output = weights.tiles, outputs
        if layout is not None:
            part.outputs = layout.out_features
            weights.tiles, outputs = weights.tiles + layout.tiles, outputs + layout.out_features
    return weights


def point_at(weights: Any, parts: Sequence[Part]) -> None:
    offset = abi.Weights.parts.offset
    for addresses in Parts(parts).addresses:
        _ADDRESSES.pack_into(weights, offset, *addresses)
        offset += _WEIGHT_BYTES


def dense_columns(
    queue: Queue,
    parts: Sequence[Part],
    first: int,
    count: int,
    dtype: torch.dtype,
    merged: tuple[Update, Matrix] | None = None,
    ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns some outputs' dense weights. A packed weight can have an adapter `merged` in: its A and its B.

    With `ids`, which are `count` contiguous int64, it returns those outputs of one packed part.
    """
    layouts = tuple([part.weight.layout for part in parts])
    if layouts[0].bits == DENSE_BITS:
        weights = [part.weight.records.detach() for part in parts]
        return (weights[0] if len(parts) == 1 else torch.cat(weights))[first : first + count]
    dense = queue.empty((count, layouts[0].columns), dtype)
    arguments = abi.Dequantize(describe_weights(layouts), dense.data_ptr(), first, count, abi.DTYPE_CODES[dtype])
    point_at(arguments.weights, parts)  # This changes a copy of the cached description.
    if merged:
        arguments.a, arguments.b = merged[0].described(), merged[0]._replace(matrix=merged[1]).described()
    if ids is not None:
        arguments.ids = ids.data_ptr()
    queue.run(layouts[0].kernel("exq_dequantize"), arguments)
    return dense


def _leading(matrix: torch.Tensor, columns: int) -> torch.Tensor:
    """Returns the first columns. It avoids a needless slice, which shows in training, where the host is the limit."""
    return matrix if matrix.shape[1] == columns else matrix[:, :columns]


def by_input(dense: torch.Tensor, weight: KernelWeight) -> torch.Tensor:
    """Takes dequantized columns back to the inputs and their order."""
    return _leading(dense, weight.layout.in_features) if weight.order is None else dense[:, input_columns(weight)]


def dequantize(queue: Queue, weight: KernelWeight, dtype: torch.dtype, ids: torch.Tensor | None = None) -> torch.Tensor:
    written = dtype if dtype in queue.library.dtypes else torch.float32
    count = weight.layout.out_features if ids is None else len(ids)
    return by_input(dense_columns(queue, [Part(weight)], 0, count, written, ids=ids), weight).to(dtype)


def embed(queue: Queue, weight: KernelWeight, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the weight's rows `ids`, which are a contiguous int64 vector. An id that is out of range gives NaN."""
    return dequantize(queue, weight, dtype, ids).contiguous()


def slice_outputs(inputs: int) -> int:
    """Returns how many outputs are dequantized at once."""
    return max(1, DENSE_SLICE_BYTES // (2 * inputs * 256)) * 256


def _matmul_through_cublas(
    queue: Queue,
    x: torch.Tensor,
    parts: Sequence[Part],
    out: torch.Tensor,
    gate: Activation | None,
    residual: torch.Tensor | None,
) -> None:
    rows, inputs = x.shape
    widths = [part.weight.layout.out_features for part in parts]
    accumulates = gate is None and residual is out
    product = out if gate is None else queue.empty((rows, sum(widths)), x.dtype)
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat(
            [x.new_zeros(n) if p.bias is None else p.bias.detach() for p, n in zip(parts, widths, strict=True)]
        )

    step = slice_outputs(inputs)
    for first in range(0, sum(widths), step):
        target = product if step >= sum(widths) else product[:, first : first + step]
        dense = _leading(dense_columns(queue, parts, first, target.shape[1], x.dtype), inputs).t()
        if ceil_div(rows, 128) * ceil_div(target.shape[1], 128) < 2 * queue.library.limits.multiprocessors:
            # cuBLAS may split so small a product, and would then keep partial sums in the output's dtype.
            exact = torch.mm(x, dense, out_dtype=torch.float32)
            exact = exact if bias is None else exact.add_(bias[first : first + step])
            (target.add_ if accumulates else target.copy_)(exact)
        elif accumulates:
            (target if bias is None else target.add_(bias[first : first + step])).addmm_(x, dense)
        elif bias is None:
            torch.mm(x, dense, out=target)
        else:
            torch.addmm(bias[first : first + step], x, dense, out=target)
        del dense

    if gate is not None:
        rowwise.gate(queue, product[:, : widths[0]], product[:, widths[0] :], out, gate)
    elif residual is not None and not accumulates:
        torch.add(product, residual, out=out)
