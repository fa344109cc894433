"""Converts a model's parameters to a GGUF file's tensors, one parameter at a time and without rounding.

Rows are whole blocks, so they are reordered and split as bytes, after they are encoded.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type

from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.gguf import blocks
from hf_exq.formats.gguf.families import Entry, Kind, inverse
from hf_exq.formats.gguf.file import FLOAT_DTYPES, GgufFile
from hf_exq.formats.packed import PackedWeight
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.experts.separate import Experts
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.mapped import MappedEmbedding
from hf_exq.nn.state import LAYOUT_KEY, remove_packed
from hf_exq.ops.experts.layout import RUN_WEIGHTS, runs
from hf_exq.ops.layout import TILE, KernelWeight, from_kernel
from hf_exq.saving.checkpoint import Tensors, resident, weight_to_save


class Stored(NamedTuple):
    type: Type
    data: torch.Tensor  # uint8 [..., row_bytes], or the values of a float type


class Runs(NamedTuple):
    """A tensor that is too large for memory, as runs of its rows."""

    type: Type
    data: Iterator[torch.Tensor]


class _Projection(NamedTuple):
    """Packed layers that hold some rows of a parameter: one matrix, one stack, or one layer of each expert."""

    layers: list[str]
    rows: slice


def _projections(model: Any, entry: Entry) -> list[_Projection]:
    """Returns the layers that stand in for the entry's parameter, or none if it is a parameter of its own."""
    name, _, attribute = entry.parameter.rpartition(".")
    module = model.get_submodule(name)
    if isinstance(module, QuantExperts) and attribute in module.form.weights:
        roles = module.form.roles_in(attribute)
        return [_Projection([f"{name}.{role}_stack"], module.form.outputs_of(role)) for role in roles]
    if isinstance(module, Experts):
        first: Any = module[0]
        own = first.names[2:] if attribute == "down_proj" else first.names[:2]
        size = getattr(first, own[0]).out_features
        return [
            _Projection(
                [f"{name}.{expert}.{layer}" for expert in range(len(module))], slice(at * size, (at + 1) * size)
            )
            for at, layer in enumerate(own)
        ]
    return [_Projection([name], slice(None))] if isinstance(module, PackedLayer) and attribute == "weight" else []


def _mapped(model: Any, entry: Entry) -> MappedEmbedding | None:
    module = model.get_submodule(entry.parameter.rpartition(".")[0])
    return module if isinstance(module, MappedEmbedding) else None


def unwritten(model: Any, table: Sequence[Entry], state: Tensors) -> Tensors:
    """Returns what `state` has beyond the table. Raises if it lacks something."""
    rest = dict(state)
    for entry in table:
        if table_module := _mapped(model, entry):
            table_module.check_state(rest, prefix := entry.parameter.removesuffix("weight"))
            rest.pop(prefix + LAYOUT_KEY, None)
            continue
        layers = [name for projection in _projections(model, entry) for name in projection.layers]
        for name in layers:
            if rest.pop(f"{name}.qweight", None) is None and rest.pop(f"{name}.weight", None) is None:
                raise ValueError(f"state_dict lacks the weight of {name}, and a GGUF file holds a whole model.")
            remove_packed(rest, f"{name}.")
        if not layers and rest.pop(entry.parameter, None) is None:
            raise ValueError(f"state_dict lacks {entry.parameter}, and a GGUF file holds a whole model.")
    return rest


def _pieces(weight: KernelWeight) -> Iterator[KernelWeight]:
    """Yields a matrix or a stack as runs of rows, which take little memory to unpack."""
    if weight.records.ndim == 3:
        yield from (matrix for _, matrix in runs(weight))
        return
    tiles = max(1, RUN_WEIGHTS // (TILE * weight.layout.in_features))
    for first in range(0, len(weight.records), tiles):
        outputs = min(tiles * TILE, weight.layout.out_features - first * TILE)
        layout = weight.layout._replace(out_features=outputs)
        yield KernelWeight(weight.records[first : first + tiles], weight.order, layout)


def _unpacked(model: Any, state: Tensors, layers: list[str], inputs: torch.Tensor | None) -> Iterator[PackedWeight]:
    for name in layers:
        for weight in map(from_kernel, _pieces(weight_to_save(name, model.get_submodule(name), state))):
            yield weight if inputs is None else weight.with_inputs(inputs)


def _in_one_type(weights: Callable[[], Iterator[PackedWeight]]) -> Stored:
    """Encodes runs of rows. If they need different types, all take the widest."""
    encoded = [Stored(type, data.cpu()) for type, data in map(blocks.encode, weights())]
    widest = max(encoded, key=lambda each: each.data.shape[1]).type
    if all(each.type == widest for each in encoded):
        return Stored(widest, torch.cat([each.data for each in encoded]))
    return Stored(widest, torch.cat([blocks.encode_as(weight, widest).cpu() for weight in weights()]))


def _packed(model: Any, state: Tensors, entry: Entry, projections: list[_Projection]) -> dict[str, Stored]:
    own_rows = torch.arange(sum(shape[-2] for shape in entry.parts.values()), device="cpu")
    file_rows = own_rows if entry.row_order is None else entry.row_order
    tensors, first = {}, 0
    for name, (*experts, outputs, _) in entry.parts.items():
        places = [file_rows[each.rows] - first for each in projections]
        within = [(each >= 0) & (each < outputs) for each in places]
        used = [at for at, each in enumerate(within) if each.any()]
        layers = [layer for at in used for layer in projections[at].layers]
        type, data = _in_one_type(functools.partial(_unpacked, model, state, layers, inverse(entry.input_order)))
        # The rows are now [projection, expert, row]. The file has [expert, row], in its own order.
        data = data.view(len(used), *experts, -1, data.shape[-1]).movedim(0, -3).flatten(-3, -2)
        taken = torch.cat([places[at].where(within[at], len(own_rows)) for at in used]).argsort()[:outputs]
        is_in_order = outputs == data.shape[-2] and bool((taken.diff() > 0).all())
        tensors[name], first = Stored(type, data if is_in_order else data.index_select(-2, taken)), first + outputs
    return tensors


def _transposed_in_part(model: Any, state: Tensors, entry: Entry, layers: list[str]) -> dict[str, Stored]:
    """Converts kv_b_proj. The values' rows stay packed, and the keys' become their exact floats to be transposed."""
    weights, (keys, values) = functools.partial(_unpacked, model, state, layers, None), entry.names
    type, data = _in_one_type(weights)
    dense = torch.cat([weight.dequantize().cpu() for weight in weights()])
    return {keys: _floats(entry.write(dense)[keys], entry.kind), values: Stored(type, entry.write(data)[values])}


def _streamed(entry: Entry, module: MappedEmbedding) -> dict[str, Runs]:
    """Returns a mapped table's own bytes. FP8 has no type, and becomes the values that the model computes with."""
    table, types = module.table, {dtype: type for type, dtype in FLOAT_DTYPES.items()}
    _check_size(entry, table.rows * table.width)
    type = table.format if isinstance(table.format, Type) else types.get(table.format)
    if type is not None and table.scale == 1:
        return {entry.names[0]: Runs(type, table.pieces())}
    dtype = module.compute_dtype
    return {entry.names[0]: Runs(types[dtype], (table.decode(piece, dtype) for piece in table.pieces()))}


def _decoded(source: GgufFile, name: str) -> torch.Tensor:
    if (type := source.tensors[name].type) in FLOAT_DTYPES:
        return source.read_floats(name)
    return blocks.decode(torch.atleast_2d(source.read(name)).flatten(0, -2), type).dequantize()


def _is_unchanged(entry: Entry, values: torch.Tensor, source: GgufFile) -> bool:
    """Whether loading the source gives these values. Its own bytes are then better, as the load may have rounded."""
    for name, shape in entry.parts.items():
        if (stored := source.tensors.get(name)) is None or math.prod(stored.shape) != math.prod(shape):
            return False
    parts = [_decoded(source, name).view(shape) for name, shape in entry.parts.items()]
    return torch.equal(entry.read(parts).to(values.dtype), values)


def _floats(values: torch.Tensor, kind: Kind) -> Stored:
    """Returns weights in 16 bits where that is exact. llama.cpp wants the other tensors in fp32."""
    for type in () if kind in (Kind.MATRIX, Kind.VECTOR) else (Type.F16, Type.BF16):
        dtype = FLOAT_DTYPES[type]
        if values.dtype == dtype or (values.dtype == torch.float32 and torch.equal(values.to(dtype).float(), values)):
            return Stored(type, values.to(dtype))
    return Stored(Type.F32, values.float())


def dense_tensors(entry: Entry, values: torch.Tensor, source: GgufFile | None) -> dict[str, Stored]:
    _check_size(entry, values.numel())
    values = values.detach().cpu()
    if source and _is_unchanged(entry, values, source):
        return {name: copied(source, name) for name in entry.parts}
    return {name: _floats(part, entry.kind) for name, part in entry.write(values).items()}


def copied(source: GgufFile, name: str) -> Stored:
    return Stored(source.tensors[name].type, source.read(name))


def _check_size(entry: Entry, weights: int) -> None:
    if weights != sum(map(math.prod, entry.parts.values())):
        raise ValueError(
            f"{entry.parameter} does not have the size that the model's config implies. Correct the config."
        )


def convert(model: Any, state: Tensors, entry: Entry, source: GgufFile | None) -> Mapping[str, Stored | Runs]:
    """Returns the file's tensors for one entry of the table."""
    if module := _mapped(model, entry):
        return _streamed(entry, module)
    projections = _projections(model, entry)
    layers = [name for each in projections for name in each.layers]
    if not layers:
        return dense_tensors(entry, resident(model, entry.parameter, state), source)
    if all(f"{name}.weight" in state for name in layers):  # These are separate experts that were left dense.
        stacks = [[resident(model, f"{name}.weight", state).cpu() for name in each.layers] for each in projections]
        return dense_tensors(entry, torch.cat([torch.stack(each) for each in stacks], 1), source)
    try:
        if not all(isinstance(model.get_submodule(name), PackedLayer) for name in layers):
            raise DoesNotFit("only some of its experts are quantized")
        _check_size(entry, sum(model.get_submodule(name).weight_count for name in layers))
        if not entry.is_by_rows:
            return _transposed_in_part(model, state, entry, layers)
        return _packed(model, state, entry, projections)
    except DoesNotFit as reason:
        raise DoesNotFit(
            f"GGUF cannot hold {entry.parameter.removesuffix('.weight')} without loss: {reason}. Choose another "
            "format, or quantize the dense model with ExqConfig's defaults."
        ) from None
