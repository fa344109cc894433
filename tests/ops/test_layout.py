import dataclasses
import random

import pytest
import torch

from hf_exq.ops.layout import DTYPES, Layout, from_kernel, to_kernel
from hf_exq.ops.linear import reference
from tests.weights import BLOCKS, random_blocks, random_weight


@pytest.mark.parametrize("seed", range(60))
def test_repacking_loses_nothing(seed):
    rng = random.Random(seed)
    weight = random_weight(
        rng.choice([1, 8, 100, 128, 480, 576, 1031]),
        rng.choice([1, 8, 32, 48, 97, 520]),
        rng.choice([-1, 16, 32, 48, 64, 96, 128, 256, 2048]),
        bits=rng.choice([4, 8]),
        symmetric=rng.random() < 0.5,
        act_order=rng.random() < 0.5,
        scale_dtype=rng.choice(DTYPES),
        seed=seed,
    )
    packed = to_kernel(weight)
    restored = from_kernel(packed)
    assert packed.records.shape == packed.layout.shape
    for field in ("codes", "scales", "zeros", "group_map"):
        assert torch.equal(getattr(restored, field), getattr(weight, field)), field
    assert torch.equal(reference.dequantize(packed, torch.float32), weight.dequantize())


def test_uneven_and_empty_groups_keep_their_weights():
    groups = torch.tensor([0, 0, 0, 2, 2, 3], dtype=torch.int32)
    group_map = groups[torch.randint(6, (320,), generator=torch.Generator().manual_seed(0))]
    weight = dataclasses.replace(random_weight(320, 40, 64), group_map=group_map)
    assert torch.equal(from_kernel(to_kernel(weight)).dequantize(), weight.dequantize())


@pytest.mark.parametrize("group_size", [-1, 32, 64, 96, 128, 1024])
def test_the_planned_layout_is_the_one_that_loads(group_size):
    packed = to_kernel(random_weight(576, 48, group_size))
    assert packed.order is None
    assert packed.layout == Layout.consecutive(576, 48, 4, group_size)


def test_the_worked_example_of_record_cuh():
    weight = random_weight(128, 32, 128, bits=4)
    weight.codes.zero_()[7, 13] = 5
    packed = to_kernel(weight)
    codes = packed.records.view(torch.uint8)[0, : packed.layout.code_bytes]
    assert codes.nonzero().tolist() == [[94]] and codes[94] == 5 << 4


FILE_BITS = {"q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625}
FILE_BITS |= {"iq4_nl": 4.5, "iq4_xs": 4.25, "iq_low": 4.5}


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("unit", [1, 32, 128])
def test_blocks_keep_their_values_and_their_size_in_any_order_of_inputs(kind, unit):
    weight = random_blocks(kind, 512, 70)
    order = torch.arange(512).view(-1, unit).roll(1, 0).flatten()
    kernel = to_kernel(weight.with_inputs(order))
    assert (kernel.order is None) == (unit >= (128 if weight.encoding.traits.has_super_scales else 16))
    assert kernel.records.shape == kernel.layout.shape
    assert 8 * kernel.records.nbytes / (512 * 96) <= 1.1 * FILE_BITS[kind]
    assert torch.equal(from_kernel(kernel).dequantize(), weight.dequantize()[:, order])
    back = from_kernel(kernel).with_inputs(order.argsort())
    for name, value in vars(weight).items():
        assert torch.equal(value, vars(back)[name]) if torch.is_tensor(value) else value == vars(back)[name]
