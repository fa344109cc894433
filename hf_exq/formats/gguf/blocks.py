"""Converts GGUF's blocks to `PackedWeight` and back. Neither direction rounds anything."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from hf_exq.formats.encodings import SUPER_GROUP, Encoding
from hf_exq.formats.errors import DoesNotFit, unsupported
from hf_exq.formats.gguf.block_types import BLOCK_TYPES, IQ4_LEVELS
from hf_exq.formats.gguf.codebooks import CodebookCodes
from hf_exq.formats.packed import PackedWeight, consecutive_groups, from_e8m0, to_e8m0

_SUPERS = ("super_scales", "super_offsets")
_SIGN_BIT = 0x80  # Q8_0's codes are signed, and ours have a zero point of 128.
_OTHER_CODES = {Encoding.TABLE: "bitsandbytes' codes", Encoding.NVFP4: "NVFP4 codes", Encoding.FP8: "FP8 codes"}


class Kind(NamedTuple):
    encoding: Encoding
    bits: int
    group_size: int


def kind_of(type: Type, file: str = "GGUF", tensor: str | None = None) -> Kind:
    """Return what `decode` makes of a type, or refuse the type. `file` and `tensor` are for the message."""
    if (fields := BLOCK_TYPES.get(type)) is None:
        what = f"weights of type {type.name}" + (f", as {tensor} is" if tensor else "")
        raise unsupported(file, what, "Use another file of this model, such as its Q4_K_M")
    return Kind(fields.encoding, fields.codes.width, GGML_QUANT_SIZES[type][0] // fields.scales.count)


def _table(type: Type, device: torch.device) -> torch.Tensor | None:
    fields = BLOCK_TYPES[type]
    if isinstance(fields.codes, CodebookCodes):
        return fields.codes.levels(device).clone()
    return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=device) if fields.encoding.traits.has_table else None


def decode(data: torch.Tensor, type: Type) -> PackedWeight:
    """Return the weight that uint8 [out, row_bytes] holds, on the same device."""
    encoding, bits, group_size = kind_of(type)
    block, block_bytes = GGML_QUANT_SIZES[type]
    blocks = data.contiguous().view(-1, block_bytes)
    fields = {name: field for name, field in BLOCK_TYPES[type]._asdict().items() if name != "encoding" and field}
    values = {name: field.read(blocks) for name, field in fields.items()}
    values |= {name: values[name].expand(-1, block // SUPER_GROUP) for name in _SUPERS if name in values}
    values = {name: each.reshape(len(data), -1) for name, each in values.items()}
    if encoding.traits.is_block:
        return PackedWeight.of_blocks(encoding, **values, table=_table(type, data.device))
    codes, scales = values["codes"], values["scales"]
    if encoding == Encoding.MXFP4:
        return PackedWeight.of_floats(encoding, codes, from_e8m0(scales), group_size)
    zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)
    group_map = consecutive_groups(codes.shape[1], group_size, data.device)
    return PackedWeight(codes ^ _SIGN_BIT if bits == 8 else codes, scales, zeros, group_map, bits, group_size)


def _types_for(weight: PackedWeight) -> list[Type]:
    """Return the types that may hold the weight, from the smallest."""
    if weight.encoding == Encoding.INTEGER:
        return [Type.Q4_0, Type.Q5_0, Type.Q8_0][2 if weight.bits == 8 else 0 if weight.is_symmetric else 1 :]
    types = [type for type, fields in BLOCK_TYPES.items() if fields.encoding == weight.encoding]
    if not types:
        raise DoesNotFit(f"it has {_OTHER_CODES[weight.encoding]}")
    if (table := weight.table) is None:
        return types
    if types := [type for type in types if (own := _table(type, table.device)) is not None and own.equal(table)]:
        return types
    raise DoesNotFit("its table of levels is none of GGUF's")


def encode(weight: PackedWeight) -> tuple[Type, torch.Tensor]:
    """Return the smallest type that holds the weight, and uint8 [out, row_bytes]. Else raise DoesNotFit with why."""
    *smaller, largest = _types_for(weight)
    for type in smaller:
        try:
            return type, encode_as(weight, type)
        except DoesNotFit:
            continue
    return largest, encode_as(weight, largest)


def encode_as(weight: PackedWeight, type: Type) -> torch.Tensor:
    """Return the weight's blocks in this type, or raise DoesNotFit."""
    if type not in _types_for(weight):
        raise DoesNotFit(f"only part of it is {type.name}")
    block, block_bytes = GGML_QUANT_SIZES[type]
    outputs, inputs = weight.codes.shape
    if inputs % block:
        raise DoesNotFit(f"its {inputs} inputs are no multiple of {block}")
    blocks = weight.codes.new_zeros(outputs * inputs // block, block_bytes)
    for name, values in _field_values(weight, type).items():
        field = getattr(BLOCK_TYPES[type], name)
        field.write(blocks, values := values.reshape(len(blocks), field.count))
        always_fits = name == "codes" and weight.encoding != Encoding.IQ_LOW
        if not (always_fits or torch.equal(field.read(blocks).float(), values.float())):
            raise DoesNotFit(f"its {name.replace('_', ' ')} would be rounded")
    return blocks.view(outputs, -1)


def _one_per_run(values: torch.Tensor, run: int) -> torch.Tensor:
    """Return the value that each run along the last dimension shares."""
    runs = values.unflatten(-1, (-1, run))
    if not (runs == runs[..., :1]).all():
        raise DoesNotFit("it has act-order, or groups that do not fill whole blocks")
    return runs[..., 0]


def _field_values(weight: PackedWeight, type: Type) -> Mapping[str, torch.Tensor]:
    """Return the values of the type's fields. A group that spans several blocks gives each its scale."""
    _, bits, group_size = kind_of(type)
    groups = _one_per_run(weight.group_map, group_size).long()
    values = {"codes": weight.codes, "scales": weight.scales[:, groups]}
    if weight.offsets is not None:
        values["offsets"] = weight.offsets[:, groups]
    for name in _SUPERS:
        if (supers := getattr(weight, name)) is not None:
            of_groups = supers[:, groups // (SUPER_GROUP // group_size)]
            values[name] = _one_per_run(of_groups, BLOCK_TYPES[type].scales.count)
    if weight.encoding == Encoding.MXFP4:
        values["scales"] = to_e8m0(values["scales"])
    elif weight.encoding == Encoding.INTEGER:
        middle = 1 << (bits - 1)
        codes = weight.codes.unflatten(1, (-1, group_size)).short() + (middle - weight.zeros[:, groups, None].short())
        if codes.min() < 0 or codes.max() >= 2 * middle:
            raise DoesNotFit(f"it has {weight.bits} bits with zero points")
        values["codes"] = codes.to(torch.uint8) ^ _SIGN_BIT if bits == 8 else codes.to(torch.uint8)
    return values
