"""The kernels' weight layout, to and from `PackedWeight`. csrc/matmul/record.cuh reads it, and has an example.

A weight is one record for each tile of 32 outputs: its codes in mma fragment order, then a scale row for each
span of columns. A scale row is 32 scales, then 32 zero points unless all are the middle code. Columns are the
inputs sorted by group, and padded so that no span holds two groups and all fill whole stages of 128.

Float encodings have no zero points. Their records end in a trailer, if they have a table or a scale for each output.
GGUF's blocks have planes of bits, offsets and super scales, as csrc/blocks/formats.cuh describes.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from hf_exq.formats.encodings import TRAITS, Traits
from hf_exq.formats.module import PackedModule
from hf_exq.formats.packed import Encoding, PackedWeight, consecutive_groups, from_e8m0, to_e8m0
from hf_exq.log import warn_once

TILE = 32
STAGE = 128
TRAILER_BYTES = 128
DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # in the order of ExqDtype
SCALE_TYPES = (*DTYPES, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8)  # ExqDtype, then ExqByteScale


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


class Layout(NamedTuple):
    """All that is needed to read a weight's records. The fields are plain integers, so that an op can take them."""

    in_features: int
    out_features: int
    bits: int
    group_size: int
    groups: int
    stages: int
    span: int
    scale_type: int  # an index into SCALE_TYPES
    has_zeros: int  # the bytes that follow a scale row's scales, for each output
    encoding: int = 0  # an Encoding

    @classmethod
    def consecutive(
        cls, in_features: int, out_features: int, bits: int, group_size: int, symmetric: bool = False,
        encoding: int = Encoding.INTEGER,
    ) -> "Layout":  # fmt: skip
        """Returns the layout with the usual scales and no act-order, to plan with before the data is read."""
        sizes = torch.bincount(consecutive_groups(in_features, group_size, "cpu"))
        span, stages = _choose_span(sizes, encoding)
        scale_type, has_zeros = (
            SCALE_TYPES.index(TRAITS[encoding].scale_dtype or DTYPES[0]),
            int(not (symmetric or encoding)),
        )
        return cls(
            in_features, out_features, bits, group_size, len(sizes), stages, span, scale_type, has_zeros, int(encoding)
        )

    @classmethod
    def planned(cls, module: PackedModule) -> "Layout":
        """Returns the layout that a checkpoint's headers suggest."""
        sizes = module.in_features, module.out_features, module.bits, module.group_size
        return cls.consecutive(*sizes, module.settings.symmetric, module.encoding)

    def kernel(self, name: str) -> str:
        """Returns the name of the kernel that does for this encoding what kernel `name` does for integers."""
        return name + self.traits.kernels

    @property
    def traits(self) -> Traits:
        return TRAITS[self.encoding]

    @property
    def steps(self) -> int:
        """How many loads a warp of the narrow matmul would make of a tile."""
        return self.stages * (2 if self.bits == 8 else 1)

    @property
    def tiles(self) -> int:
        return ceil_div(self.out_features, TILE)

    @property
    def columns(self) -> int:
        return self.stages * STAGE

    @property
    def pads_groups(self) -> bool:
        """Whether even consecutive groups need an order."""
        return self.groups > 1 and self.group_size % self.span != 0

    @property
    def code_bytes(self) -> int:
        """The size of one tile's codes."""
        return TILE * self.columns * self.bits // 8

    @property
    def scale_row_bytes(self) -> int:
        per_group = 2 if self.traits.offset_sign and not self.traits.shares_byte else 1
        return TILE * (per_group * SCALE_TYPES[self.scale_type].itemsize + self.has_zeros)

    @property
    def super_bytes(self) -> int:
        """The size of the super scales and super offsets that follow a stage's scale rows."""
        return 2 * TILE * self.traits.has_super_scales * (1 + abs(self.traits.offset_sign))

    @property
    def stage_bytes(self) -> int:
        """The size of one stage of one tile, with its scale rows."""
        return TILE * STAGE * self.bits // 8 + STAGE // self.span * self.scale_row_bytes + self.super_bytes

    @property
    def trailer_bytes(self) -> int:
        return TRAILER_BYTES * (self.traits.has_table or self.traits.has_row_scales)

    @property
    def tile_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.trailer_bytes

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the int32 tensor of records."""
        return _records_shape(self)


@functools.cache  # The shape is checked before every launch.
def _records_shape(layout: Layout) -> tuple[int, int]:
    return layout.tiles, layout.tile_bytes // 4


class KernelWeight(NamedTuple):
    records: torch.Tensor  # int32, so that casting a model cannot round the scales
    order: torch.Tensor | None  # int32 [2, columns]: each column's input (-1 pads) and group; None for the identity
    layout: Layout

    @classmethod
    def placeholder(cls, layout: Layout, reordered: bool = False) -> "KernelWeight":
        """Returns a weight whose tensors have the right sizes and no storage."""
        records = torch.empty(layout.shape, dtype=torch.int32, device="meta")
        return cls(records, records.new_empty(2, layout.columns) if reordered or layout.pads_groups else None, layout)

    def to(self, device: torch.device | str) -> "KernelWeight":
        order = None if self.order is None else self.order.detach().to(device)
        return KernelWeight(self.records.detach().to(device), order, self.layout)


def _choose_span(group_sizes: torch.Tensor, encoding: int) -> tuple[int, int]:
    """Returns the widest span that takes no more stages than the narrowest, and that number of stages."""
    stages = {span: ceil_div(int((-(-group_sizes // span)).sum()) * span, STAGE) for span in TRAITS[encoding].spans}
    span = min(stages, key=stages.__getitem__)
    return span, stages[span]


def _column_order(group_map: torch.Tensor, sizes: torch.Tensor, span: int, columns: int) -> torch.Tensor:
    padded = -(-sizes // span) * span
    groups, inputs = group_map.long().sort(stable=True)
    padding_before = (padded - sizes).cumsum(0) - (padded - sizes)
    places = torch.arange(len(inputs), device="cpu") + padding_before[groups]
    order = torch.tensor([[-1], [len(sizes) - 1]], dtype=torch.int32, device="cpu").repeat(1, columns)
    order[0, places] = inputs.int()
    order[1, : int(padded.sum())] = torch.repeat_interleave(padded).int()
    return order


def _span_groups(weight_order: torch.Tensor | None, layout: Layout, device: torch.device) -> torch.Tensor:
    if weight_order is not None:
        return weight_order[1, :: layout.span].long()
    groups = consecutive_groups(layout.columns, layout.group_size, device)[:: layout.span]
    return groups.clamp(max=layout.groups - 1).long()


# As a matrix, codes are [tile, quad, half tile, output, stage, chunk, lane, mma step, register, element].
# In a record a lane's 16 bytes are adjacent, and a register's two elements 16 bits apart.
_FRAGMENT_AXES = {4: (0, 4, 5, 1, 6, 2, 7, 9, 8, 3), 8: (0, 4, 5, 2, 1, 6, 7, 8, 9, 3)}
_WORTH_AN_INDEX = 16  # Building an index takes as much memory as the codes of this many tiles.


def _matrix_shape(layout: Layout) -> tuple[int, ...]:
    """Returns the shape of the codes in bytes. At 4 bits, two outputs share a byte."""
    return layout.tiles, 8, 2, layout.bits // 4, layout.stages, 4, 4, 2, 2, 2


def _planes(bits: int) -> list[tuple[int, int]]:
    """Returns the first bit and the width of each plane into which codes of up to 7 bits are cut."""
    widths = [width for width in (4, 2, 1) if bits & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


def _to_planes(codes: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A plane's runs are laid out as chunks at 4 bits are. A narrower plane has several chunks in each nibble."""
    runs, nibbles = [], layout._replace(bits=4)
    for first, width in _planes(layout.bits):
        words = _to_fragments((codes >> first).bitwise_and_((1 << width) - 1), nibbles).view(torch.int32)
        chunks = words.view(layout.tiles, layout.stages, width, 4 // width, -1).unbind(3)
        runs.append(functools.reduce(torch.bitwise_or, (each << width * at for at, each in enumerate(chunks))))
    return torch.cat(runs, dim=2).flatten(1).view(torch.uint8)


def _from_planes(fragments: torch.Tensor, layout: Layout) -> torch.Tensor:
    runs, planes = fragments.unflatten(1, (layout.stages, layout.bits, -1)), []
    for first, width in _planes(layout.bits):
        mask = 0x11 * ((1 << width) - 1)
        chunks = torch.stack([runs[:, :, first : first + width] >> shift & mask for shift in range(0, 4, width)], dim=3)
        planes.append(_from_fragments(chunks.flatten(1), layout._replace(bits=4)) << first)
    return functools.reduce(torch.bitwise_or, planes)


def _to_fragments(codes: torch.Tensor, layout: Layout) -> torch.Tensor:
    if layout.bits not in _FRAGMENT_AXES:
        return _to_planes(codes, layout)
    matrix = codes[0::2] | (codes[1::2] << 4) if layout.bits == 4 else codes
    tiles, shape = matrix.reshape(layout.tiles, -1), _matrix_shape(layout)[1:]

    def permuted(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(1, shape).permute(_FRAGMENT_AXES[layout.bits]).flatten(1)

    if not tiles.is_cpu or layout.tiles < _WORTH_AN_INDEX:
        return permuted(tiles)
    # A CPU copies along axes this short far slower than it gathers.
    return tiles.gather(1, permuted(torch.arange(tiles.shape[1], device="cpu")[None]).expand_as(tiles))


def _from_fragments(fragments: torch.Tensor, layout: Layout) -> torch.Tensor:
    if layout.bits not in _FRAGMENT_AXES:
        return _from_planes(fragments, layout)
    axes, shape = _FRAGMENT_AXES[layout.bits], _matrix_shape(layout)
    fragments = fragments.unflatten(1, [shape[axis] for axis in axes[1:]])
    matrix = fragments.permute([axes.index(axis) for axis in range(len(axes))]).reshape(-1, layout.columns)
    return torch.stack([matrix & 15, matrix >> 4], dim=1).flatten(0, 1) if layout.bits == 4 else matrix


def _narrowest_exact(scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype == torch.float32:
        for dtype in (torch.float16, torch.bfloat16):
            if torch.equal(scales.to(dtype).float(), scales):
                return scales.to(dtype)
    return scales


def arrange(weight: PackedWeight) -> tuple[Layout, torch.Tensor | None]:
    """Returns the weight's layout, and its column order on the CPU. The codes' values are not read."""
    out_features, in_features = weight.codes.shape
    groups = weight.scales.shape[1]
    group_map = weight.group_map.cpu()
    sizes = torch.bincount(group_map, minlength=groups)
    span, stages = _choose_span(sizes, weight.encoding)
    scale_type = SCALE_TYPES.index(weight.encoding.traits.scale_dtype or _narrowest_exact(weight.scales).dtype)
    layout = Layout(
        in_features, out_features, weight.bits, weight.group_size, groups, stages, span,
        scale_type, int(not weight.is_symmetric), int(weight.encoding),
    )  # fmt: skip
    if stages > ceil_div(in_features, STAGE) + 1:
        warn_once(
            f"groups of {weight.group_size} inputs are padded to a multiple of 32, which costs memory and speed. "
            "Groups of 32, 64 or 128 need no padding."
        )

    if not layout.pads_groups and torch.equal(group_map, consecutive_groups(in_features, weight.group_size, "cpu")):
        return layout, None
    return layout, _column_order(group_map, sizes, span, layout.columns)


def _stored_scales(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts scales for storage. One-byte scales become uint8, for which torch has every operator."""
    if dtype == torch.float8_e8m0fnu:
        return to_e8m0(scales)
    return scales.to(dtype).view(torch.uint8) if dtype.itemsize == 1 else scales.to(dtype)


def _read_scales(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float8_e8m0fnu:
        return from_e8m0(stored)
    return stored.view(dtype).float() if dtype.itemsize == 1 else stored.view(dtype)


def _trailers(weight: PackedWeight, tiles: int) -> list[torch.Tensor]:
    """Returns the records' trailers, if any. A table is stored in fp32, then as fp16 and bf16 low and high bytes."""
    if weight.row_scales is not None:
        padded = pad(weight.row_scales, (0, tiles * TILE - len(weight.row_scales)))
        return [padded.contiguous().view(tiles, TILE).view(torch.uint8)]
    if weight.table is None:
        return []
    planes = [weight.table.to(dtype).view(torch.uint8).view(-1, 2).T.flatten() for dtype in DTYPES[:2]]
    return [torch.cat([weight.table.view(torch.uint8), *planes]).expand(tiles, -1)]


def to_kernel(weight: PackedWeight, like: Layout | None = None) -> KernelWeight:
    """Repacks without loss, on the codes' device. `like` sets the scale rows' format, which must fit the values."""
    layout, order = arrange(weight)
    if like is not None:
        layout = layout._replace(scale_type=like.scale_type, has_zeros=like.has_zeros)
    device, scale_dtype = weight.codes.device, SCALE_TYPES[layout.scale_type]
    if order is None:
        codes = pad(weight.codes, (0, layout.columns - layout.in_features))
    else:
        order = order.to(device)
        codes = weight.codes.index_select(1, order[0].clamp(min=0))
    missing_outputs = (0, 0, 0, layout.tiles * TILE - layout.out_features)
    codes = pad(codes, missing_outputs)
    span_groups = _span_groups(order, layout, device)

    def by_tile(values: torch.Tensor) -> torch.Tensor:
        rows = pad(values, missing_outputs).reshape(layout.tiles, TILE, -1).transpose(1, 2)
        return rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    per_group = [_stored_scales(each, scale_dtype) for each in (weight.scales, weight.offsets) if each is not None]
    if layout.traits.shares_byte:
        per_group = [per_group[0] | per_group[1] << 4]
    per_group += [weight.zeros] * layout.has_zeros
    scale_rows = torch.cat([by_tile(values[:, span_groups]) for values in per_group], dim=2)
    if supers := [by_tile(each.half()) for each in (weight.super_scales, weight.super_offsets) if each is not None]:
        scale_rows = torch.cat([scale_rows.view(layout.tiles, layout.stages, -1), *supers], dim=2)
    records = torch.cat([_to_fragments(codes, layout), scale_rows.flatten(1), *_trailers(weight, layout.tiles)], dim=1)
    return KernelWeight(records.view(torch.int32), order, layout)


def read_columns(records: torch.Tensor, layout: Layout) -> PackedWeight:
    """Unpacks records as they lie: the result's inputs are the columns, and its groups are the spans."""
    ends = [layout.code_bytes, layout.stages * layout.stage_bytes]
    fragments, scale_rows, trailers = records.view(torch.uint8).tensor_split(ends, dim=1)
    codes = _from_fragments(fragments, layout)[: layout.out_features]
    scale_dtype, encoding = SCALE_TYPES[layout.scale_type], Encoding(layout.encoding)
    traits, stages = layout.traits, scale_rows.unflatten(1, (layout.stages, -1))
    scale_rows, super_bytes = stages.tensor_split([stages.shape[2] - layout.super_bytes], dim=2)
    scale_rows = scale_rows.reshape(len(records), -1, layout.scale_row_bytes)
    scale_bytes, zero_bytes = scale_rows.tensor_split([TILE * scale_dtype.itemsize], dim=2)
    if traits.shares_byte:
        scale_bytes, zero_bytes = scale_bytes & 15, scale_bytes >> 4

    def per_output(values: torch.Tensor) -> torch.Tensor:
        return values.transpose(1, 2).flatten(0, 1)[: layout.out_features]

    scales = per_output(_read_scales(scale_bytes, scale_dtype))
    table = trailers.view(torch.float32)[0, :16].clone() if traits.has_table else None
    if traits.is_block:
        offsets = per_output(_read_scales(zero_bytes, scale_dtype)) if traits.offset_sign else None
        supers = map(per_output, super_bytes.view(torch.float16).split(TILE, dim=2)) if layout.super_bytes else ()
        return PackedWeight.of_blocks(encoding, codes, scales, offsets, *supers, table=table)  # type: ignore[misc]
    if encoding:
        row_scales = trailers.view(torch.float32).flatten()[: len(codes)].clone() if traits.has_row_scales else None
        return PackedWeight.of_floats(encoding, codes, scales, layout.span, table, row_scales)
    zeros = per_output(zero_bytes) if layout.has_zeros else codes.new_full(scales.shape, 1 << (layout.bits - 1))
    spans = consecutive_groups(layout.columns, layout.span, records.device)
    return PackedWeight(codes, scales, zeros, spans, layout.bits, layout.span)


def input_columns(weight: KernelWeight) -> torch.Tensor | slice:
    """The index that takes columns back to the order of the inputs."""
    if weight.order is None:
        return slice(weight.layout.in_features)
    return weight.order[0].argsort()[-weight.layout.in_features :]


def from_kernel(weight: KernelWeight) -> PackedWeight:
    """The inverse of `to_kernel`."""
    layout, device = weight.layout, weight.records.device
    stored = read_columns(weight.records, layout)
    columns = input_columns(weight)
    if weight.order is None:
        group_map = consecutive_groups(layout.in_features, layout.group_size, device)
    else:
        group_map = weight.order[1, columns]
    span_groups = _span_groups(weight.order, layout, device)
    first_spans = torch.searchsorted(span_groups, torch.arange(layout.groups, device=device))
    first_spans = first_spans.clamp(max=len(span_groups) - 1)  # a group without inputs borrows a neighbour's values
    return dataclasses.replace(
        stored, codes=stored.codes[:, columns].contiguous(), scales=stored.scales[:, first_spans],
        zeros=stored.zeros[:, first_spans], group_map=group_map, group_size=layout.group_size,
        offsets=None if stored.offsets is None else stored.offsets[:, first_spans],
    )  # fmt: skip
