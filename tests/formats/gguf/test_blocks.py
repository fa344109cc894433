"""GGUF's blocks against the gguf package, on random bytes."""

import dataclasses

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from hf_exq.formats.encodings import Encoding
from hf_exq.formats.errors import CheckpointError, DoesNotFit
from hf_exq.formats.gguf import blocks
from hf_exq.formats.gguf.block_types import BLOCK_TYPES
from hf_exq.formats.packed import NF4, PackedWeight, consecutive_groups

every_type = pytest.mark.parametrize("type", BLOCK_TYPES, ids=lambda type: type.name)


def reference(data, type):
    return torch.from_numpy(gguf.dequantize(data.numpy(), type))


def random_blocks(type, outputs=6, inputs=512):
    """Random bytes, less the blocks whose scales are not finite."""
    block, size = gguf.GGML_QUANT_SIZES[type]
    count = outputs * inputs // block
    data = torch.randint(256, (2 * count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(type))
    if type == Type.MXFP4:
        data[:, 0] %= 250
    with np.errstate(invalid="ignore"):
        return data[reference(data, type).isfinite().all(1)][:count].view(outputs, -1)


def integers(bits, group_size, zeros=None, inputs=256):
    generator = torch.Generator().manual_seed(bits)
    group_map = consecutive_groups(inputs, group_size, "cpu")
    shape = (4, int(group_map[-1]) + 1)
    codes = torch.randint(1 << bits, (4, inputs), dtype=torch.uint8, generator=generator)
    scales = torch.randn(shape, generator=generator).half()
    points = torch.randint(*zeros or (1 << (bits - 1), (1 << (bits - 1)) + 1), shape, generator=generator)
    return PackedWeight(codes, scales, points.to(torch.uint8), group_map, bits, group_size)


@every_type
def test_decoding_is_exact_and_encoding_restores_the_bytes(type):
    data = random_blocks(type)
    weight = blocks.decode(data, type)
    assert torch.equal(weight.dequantize(), reference(data, type))
    assert blocks.kind_of(type) == (weight.encoding, weight.bits, weight.group_size)
    assert weight.table is None or torch.equal(weight.table.bfloat16().float(), weight.table)
    found, again = blocks.encode(weight)
    assert found == type and torch.equal(again, data)


@every_type
def test_meta_tensors_and_views_decode(type):
    data = random_blocks(type)
    weight, empty = blocks.decode(data, type), blocks.decode(data.to("meta"), type)
    for name, real in vars(weight).items():
        if isinstance(real, torch.Tensor):
            assert (real.shape, real.dtype) == (getattr(empty, name).shape, getattr(empty, name).dtype)
    for rows in (slice(1, 2), slice(1, None, 2)):
        assert torch.equal(blocks.decode(data[rows], type).dequantize(), weight.dequantize()[rows])


@pytest.mark.parametrize("type", [Type.TQ1_0, Type.NVFP4, Type.Q8_K, Type.I8])
def test_other_types_are_refused_by_name(type):
    with pytest.raises(CheckpointError, match=f"a.gguf: .* type {type.name}, as blk.0.ffn_up.weight is"):
        blocks.kind_of(type, "a.gguf", "blk.0.ffn_up.weight")


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (integers(4, 128), Type.Q4_0),
        (integers(4, -1), Type.Q4_0),
        (integers(4, 128, inputs=160), Type.Q4_0),
        (integers(4, 64, zeros=(0, 16)), Type.Q5_0),
        (integers(8, 32), Type.Q8_0),
        (integers(4, 64).with_inputs(torch.arange(256).roll(32)), Type.Q4_0),
    ],
)
def test_our_integers_convert_without_loss(weight, expected):
    type, data = blocks.encode(weight)
    assert type == expected and torch.equal(reference(data, type), weight.dequantize())


def changed(type, name, value):
    weight = blocks.decode(random_blocks(type), type)
    values = getattr(weight, name).clone()
    values[0, 0] = value
    return dataclasses.replace(weight, **{name: values})


def nf4():
    return PackedWeight.of_floats(Encoding.TABLE, integers(4, 64).codes, torch.ones(4, 4), 64, torch.tensor(NF4))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: integers(8, 32, zeros=(0, 256)), "8 bits with zero points"),
        (lambda: integers(4, 16), "groups that do not fill whole blocks"),
        (lambda: integers(4, 32).with_inputs(torch.arange(256).roll(1)), "act-order"),
        (lambda: integers(4, 32, inputs=48), "48 inputs are no multiple of 32"),
        (lambda: dataclasses.replace(integers(4, 32), scales=torch.full((4, 8), 0.1)), "scales would be rounded"),
        (lambda: changed(Type.Q4_K, "scales", 64), "scales would be rounded"),
        (lambda: changed(Type.Q6_K, "super_scales", 3), "do not fill whole blocks"),
        (lambda: changed(Type.IQ2_S, "codes", 7), "codes would be rounded"),
        (nf4, "bitsandbytes' codes"),
    ],
)
def test_a_weight_that_would_change_is_refused(make, reason):
    with pytest.raises(DoesNotFit, match=reason):
        blocks.encode(make())
