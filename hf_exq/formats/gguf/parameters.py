"""Shows a GGUF file's tensors as the model's parameters, so that it loads as any other checkpoint does."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hf_exq.formats.gguf import blocks
from hf_exq.formats.gguf.families import tensor_table
from hf_exq.formats.gguf.families.entry import Entry, InHeader, Kind
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.file import FLOAT_DTYPES, GgufFile, GgufTensor, damaged
from hf_exq.formats.module import TensorInfo
from hf_exq.formats.packed import PackedWeight
from hf_exq.log import warn_once

Fetch = Callable[[GgufTensor], torch.Tensor]  # returns a tensor's bytes, in its `byte_shape`


@dataclass(frozen=True)
class GgufParameter:
    """One of the model's parameters, and the file's tensors that it is made of."""

    file: GgufFile
    entry: Entry

    @property
    def parts(self) -> list[GgufTensor]:
        """The file's tensors, with any outer axes of size 1 that the file leaves out."""
        return [self.file.tensors[name]._replace(shape=shape) for name, shape in self.entry.parts.items()]

    @property
    def can_stay_packed(self) -> bool:
        types = {part.type for part in self.parts}
        is_matrix = self.entry.kind in (Kind.LINEAR, Kind.EMBEDDING, Kind.TABLE, Kind.EXPERTS) and self.entry.is_by_rows
        return is_matrix and types.isdisjoint(FLOAT_DTYPES) and (len(types) == 1 or self.entry.kind is Kind.EXPERTS)

    @property
    def kind(self) -> blocks.Kind:
        return blocks.kind_of(self.parts[0].type)

    @property
    def reorders_inputs(self) -> bool:
        return self.entry.inputs is not None

    @property
    def dense_dtype(self) -> torch.dtype:
        """The narrowest dtype that holds its values without rounding."""
        if isinstance(self.entry, InHeader):
            return torch.int64
        dtypes = {FLOAT_DTYPES.get(part.type, torch.float32) for part in self.parts}
        return dtypes.pop() if len(dtypes) == 1 and not self.entry.change else torch.float32

    def outputs(self, outputs: slice) -> "GgufParameter":
        """Return some of a matrix's outputs, such as the gate's, which need only the tensors that hold them."""
        ends = list(itertools.accumulate(part.shape[-2] for part in self.parts))
        order = self.entry.row_order
        rows = (torch.arange(ends[-1], device="cpu") if order is None else order)[outputs]
        for (name, shape), end in zip(self.entry.parts.items(), ends, strict=True):
            if end - shape[-2] <= rows.min() and rows.max() < end:
                own = rows - (end - shape[-2])
                is_whole = own.equal(torch.arange(shape[-2], device="cpu"))
                entry = dataclasses.replace(self.entry, parts={name: shape}, rows=None if is_whole else own.clone)
                return GgufParameter(self.file, entry)
        raise damaged(self.file.path, f"one projection is spread over {' and '.join(self.entry.names)}")

    def read_dense(self, fetch: Fetch, experts: Any = ...) -> torch.Tensor:
        """Return the values. Of a stack, `experts` may be one expert or a slice of them."""
        if isinstance(self.entry, InHeader):
            return torch.tensor(self.file.metadata[self.entry.key], dtype=self.dense_dtype, device="cpu")[experts]
        if experts is not ... and not self.entry.is_by_rows:
            return self.read_dense(fetch)[experts]
        if isinstance(experts, int):
            return self.read_dense(fetch, slice(experts, experts + 1))[0]
        values = []
        for stored in self.parts:
            data = fetch(part := stored if experts is ... else stored.select(experts))
            if part.type in FLOAT_DTYPES:
                values.append(data.view(FLOAT_DTYPES[part.type]))
            else:
                values.append(self._decode(data.view(-1, data.shape[-1]), part).dequantize().view(part.shape))
        return self.entry.read([each.to(self.dense_dtype) for each in values])

    def read_packed(self, fetch: Fetch, experts: Any = ...) -> PackedWeight:
        """Return the weight, from parts of one type. Of a stack, it has the outputs of one expert after another."""
        parts = [fetch(part if experts is ... else part.select(experts)) for part in self.parts]
        data = parts.pop() if len(parts) == 1 else torch.cat(parts, -2)
        if (rows := self.entry.row_order) is not None:
            data = data.index_select(-2, rows.to(data.device))
        weight = self._decode(data.flatten(0, -2), self.parts[0])
        return weight if (inputs := self.entry.input_order) is None else weight.with_inputs(inputs)

    def _decode(self, data: torch.Tensor, part: GgufTensor) -> PackedWeight:
        weight = blocks.decode(data, part.type)
        floats = weight.scales, weight.offsets
        if weight.super_scales is not None:
            floats = weight.super_scales, weight.super_offsets
        if not all(each.isfinite().all() for each in floats if each is not None):
            raise damaged(part.path, f"tensor {' or '.join(self.entry.names)} has scales that are not finite")
        return weight


def index_parameters(file: GgufFile, config: Any) -> dict[str, TensorInfo]:
    """Index the file's weights by the model's names for them. One that stays packed has the dtype uint8."""
    family, table = family_of(config), tensor_table(config, file)
    parameters = {family.name_of(entry): GgufParameter(file, entry) for entry in table}
    for name in (name for each in parameters.values() for name in each.entry.names):
        if file.tensors[name].type not in FLOAT_DTYPES:
            blocks.kind_of(file.tensors[name].type, file.name, name)
    # A mixture's projections are all packed or all dense.
    dense = {_owner(each.entry) for each in parameters.values() if not each.can_stay_packed}
    index = {}
    for name, parameter in parameters.items():
        is_packed, types = _owner(parameter.entry) not in dense, {part.type for part in parameter.parts}
        is_layer = parameter.entry.kind in (Kind.LINEAR, Kind.EXPERTS) and parameter.entry.is_by_rows
        if is_layer and not is_packed and types - FLOAT_DTYPES.keys():
            layer = _owner(parameter.entry).removesuffix(".weight").rpartition(".")[2]
            warn_once(f"{file.name} mixes types within one {layer} module, so such modules are loaded dense.")
        dtype = torch.uint8 if is_packed else parameter.dense_dtype
        index[name] = TensorInfo(
            next((part.path for part in parameter.parts), file.path), parameter.entry.shape, dtype, parameter
        )
    return index


def _owner(entry: Entry) -> str:
    return entry.parameter.rpartition(".")[0] if entry.kind is Kind.EXPERTS else entry.parameter
