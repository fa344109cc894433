import random

import pytest
import torch

from hf_exq.quantize import rounding
from hf_exq.quantize.rounding import default_group_size, round_to_nearest


@pytest.mark.parametrize("seed", range(12))
def test_every_weight_is_within_half_a_step_of_a_tight_grid(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    bits, group_size = rng.choice([4, 8]), rng.choice([-1, 32, 48, 128, 1000])
    weight = (torch.randn(rng.randint(1, 40), rng.randint(1, 300)) + rng.choice([-3, 0, 3])) * 10 ** rng.uniform(-6, 3)
    packed = round_to_nearest(weight, bits, group_size)
    steps = packed.scales.float()[:, packed.group_map.long()]
    assert ((packed.dequantize() - weight).abs() <= steps * 0.501).all()
    assert steps.max() <= 2.01 * weight.abs().max() / (2**bits - 1) + 2**-24
    assert max(packed.codes.max().item(), packed.zeros.max().item()) < 2**bits


def test_zero_groups_stay_zero_without_a_zero_point_of_zero():
    packed = round_to_nearest(torch.zeros(2, 64), 4, 32)
    assert not packed.dequantize().any() and packed.zeros.all()


def test_chunks_give_the_same_weight(monkeypatch):
    weight = torch.randn(37, 96)
    whole = round_to_nearest(weight, 4, 32).dequantize()
    monkeypatch.setattr(rounding, "CHUNK_ELEMENTS", 500)
    assert torch.equal(round_to_nearest(weight, 4, 32).dequantize(), whole)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e7])
def test_values_without_a_scale_are_refused(value):
    weight = torch.randn(4, 64)
    weight[2, 5] = value
    with pytest.raises(ValueError, match="NaN, infinity or values too large"):
        round_to_nearest(weight, 4, 32)


def test_default_group_size_divides_the_width_where_it_can():
    assert [default_group_size(width) for width in (4096, 576, 480, 4304)] == [128, 64, 32, 128]
