"""Giving a packed weight 8 bits, with an update or without."""

import gguf
import pytest
import torch

from hf_exq.formats.gguf import blocks
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear.matmul import shared_format
from hf_exq.quantize import widening
from hf_exq.quantize.widening import widen
from tests.quantize.test_merge import KINDS, low_rank, share, step
from tests.weights import BLOCKS, FLOATS, random_blocks, random_floats, random_weight

SCALES = [torch.float16, torch.bfloat16, torch.float32]


def finest_steps(widened, target):
    """For each weight, the step of 256 symmetric codes that reach its group's largest value."""
    groups = widened.group_map.long().expand_as(target)
    largest = target.new_zeros(widened.scales.shape).scatter_reduce_(1, groups, target.abs(), "amax")
    return largest.gather(1, groups) / 127


@pytest.mark.parametrize("steps", [0.002, 0.02, 0.3, 30])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_an_update_of_any_size_is_kept_within_one_new_step(kind, steps, device):
    weight = random_weight(480, 256, **kind, device=device)
    update = low_rank(weight, steps * (16 if kind["bits"] == 8 else 1))
    target = weight.dequantize() + update
    merged = widen(weight, target)
    assert share(merged.dequantize() - weight.dequantize(), update) == pytest.approx(1, abs=0.08)
    errors = (merged.dequantize() - target) / finest_steps(merged, target)
    assert errors.abs().max() < 1.3 and errors.square().mean().sqrt() < 0.45
    assert merged.bits == 8 and torch.equal(merged.group_map, weight.group_map)
    assert merged.is_symmetric == (kind["symmetric"] or kind["bits"] == 4) and merged.zeros.all()


def test_only_the_update_is_rounded():
    """On a grid without the old values, the error would be 0.29 new steps however small the update."""
    weight = random_weight(512, 64, symmetric=True)
    target = weight.dequantize() + low_rank(weight, 0.0005)
    assert (widen(weight, target).dequantize() - target).square().mean().sqrt() < 0.1 * step(weight) / 16


@pytest.mark.parametrize("group_size", [16, 32, 256, -1])
@pytest.mark.parametrize("scale_dtype", SCALES, ids=str)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_sibling_stays_exact_and_shares_the_matmul(kind, scale_dtype, group_size):
    weight = random_weight(512, 32, group_size, scale_dtype=scale_dtype, **kind)
    weight.scales[:, 0] *= -1
    weight.scales[3] = 0
    sibling, merged = widen(weight), widen(weight, weight.dequantize() + low_rank(weight, 0.05))
    assert torch.equal(sibling.dequantize(), weight.dequantize())
    assert shared_format(to_kernel(sibling).layout) == shared_format(to_kernel(merged).layout)
    assert merged.group_size == (128 if group_size in (256, -1) and not _is_shuffled(weight) else group_size)


def _is_shuffled(weight):
    return bool((weight.group_map.diff() < 0).any())


@pytest.mark.parametrize("inputs", [256, 160, 200])
@pytest.mark.parametrize("kind", FLOATS)
def test_floats_become_symmetric_integers(kind, inputs):
    weight = random_floats(kind, inputs, 64)
    before = weight.dequantize()
    target = before + 0.01 * before.std() * torch.randn(before.shape, generator=torch.Generator().manual_seed(0))
    for widened, expected in ((widen(weight), before), (widen(weight, target), target)):
        assert not widened.encoding and widened.is_symmetric and to_kernel(widened).order is None
        assert ((widened.dequantize() - expected).abs() <= 1.01 * finest_steps(widened, expected) + 1e-7).all()


@pytest.mark.parametrize("symmetric", [False, True])
def test_dead_groups_tiny_scales_and_one_far_weight(symmetric):
    weight = random_weight(256, 16, 32, symmetric=symmetric)
    weight.scales[:, 0], weight.scales[5], weight.scales[6] = 0, 0, 3e-6
    update = low_rank(weight, 0.05)
    update[7, 100], update[6] = 50.0, update[6] * 1e-3
    target = weight.dequantize() + update
    merged = widen(weight, target)
    assert ((merged.dequantize() - target).abs() <= 1.3 * finest_steps(merged, target) + 1e-7).all()


def test_the_error_has_no_direction():
    """Trained updates are tiny and of low rank. An error that all outputs share costs as much as a second update."""
    weight = random_weight(512, 512, symmetric=True)
    update = low_rank(weight, 0.008)
    error = widen(weight, weight.dequantize() + update).dequantize() - weight.dequantize() - update
    assert torch.linalg.matrix_norm(error, 2) < 0.5 * torch.linalg.matrix_norm(update, 2)


def test_every_chunk_is_merged(monkeypatch):
    weight = random_weight(256, 100)
    target = weight.dequantize() + low_rank(weight, 0.5)
    monkeypatch.setattr(widening, "_CHUNK_ELEMENTS", 2000)
    merged = widen(weight, target)
    assert ((merged.dequantize() - target).abs() < 1.3 * finest_steps(merged, target)).all()


@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_become_q8_0_in_the_files_order_of_inputs(kind):
    order = torch.arange(256).roll(16)
    weight = random_blocks(kind, 256, 256).with_inputs(order)
    update = low_rank(weight, 1) * (2e-3 / step(weight))
    merged = widen(weight, weight.dequantize() + update)
    assert share(merged.dequantize() - weight.dequantize(), update) == pytest.approx(1, abs=0.03)
    type, data = blocks.encode(merged.with_inputs(order.argsort()))
    stored = torch.from_numpy(gguf.dequantize(data.numpy(), type))
    assert type.name == "Q8_0" and torch.equal(stored[:, order], merged.dequantize())
