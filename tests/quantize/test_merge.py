"""Moving a packed weight to a target."""

import dataclasses
import itertools

import pytest
import torch

from hf_exq.quantize import merge as merging
from hf_exq.quantize.compensation import Moments, factorize
from hf_exq.quantize.merge import merge
from hf_exq.quantize.refinement import refine
from hf_exq.quantize.scale_fit import fit_scales
from hf_exq.quantize.widening import widen
from tests.weights import BLOCKS, random_blocks, random_weight

KINDS = [
    {"bits": bits, "symmetric": symmetric, "act_order": act_order}
    for bits, symmetric, act_order in itertools.product([4, 8], [False, True], [False, True])
]


def step(weight):
    return float(weight.scales.float().abs().mean())


def low_rank(weight, steps):
    rng, (outputs, inputs) = torch.Generator().manual_seed(1), weight.codes.shape
    update = torch.randn(outputs, 4, generator=rng) @ torch.randn(4, inputs, generator=rng)
    return (update * steps * step(weight) / 2).to(weight.codes.device)


def share(change, update):
    return float((change * update).sum() / update.square().sum())


def kept(weight, update):
    return share(merge(weight, weight.dequantize() + update).dequantize() - weight.dequantize(), update)


@pytest.mark.parametrize("steps", [0.02, 0.2, 1, 30])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_an_update_of_any_size_survives(kind, steps, device):
    weight = random_weight(480, 256, **kind, device=device)
    update = low_rank(weight, steps)
    merged = merge(weight, weight.dequantize() + update)
    assert kept(weight, update) == pytest.approx(1, abs=0.07)
    error = (merged.dequantize() - weight.dequantize() - update).square().mean().sqrt()
    assert error < min(0.45, 1.1 * steps**0.5) * step(merged)
    assert torch.equal(merged.group_map, weight.group_map) and merged.scales.dtype == weight.scales.dtype
    assert int(merged.codes.max()) < 1 << weight.bits and int(merged.zeros.max()) < 1 << weight.bits
    assert not kind["symmetric"] or torch.equal(merged.zeros, weight.zeros)


def test_codes_at_the_ends_of_the_grid_are_made_up_for():
    weight = random_weight(512, 512)
    weight.codes[:, ::6], weight.codes[:, 1::6] = 0, 15  # clipping alone would lose a fifth
    assert kept(weight, low_rank(weight, 0.03)) == pytest.approx(1, abs=0.04)


def test_no_update_changes_nothing():
    weight = random_weight(200, 40, 64, act_order=True)
    merged = merge(weight, weight.dequantize())
    assert all(torch.equal(getattr(merged, name), getattr(weight, name)) for name in ("codes", "scales", "zeros"))


def test_scaling_the_outputs_moves_the_scales():
    weight = random_weight(256, 64)
    target = weight.dequantize() * torch.linspace(-2, 2, 64)[:, None]
    merged = merge(weight, target)
    assert (merged.codes != weight.codes).float().mean() < 0.002
    assert (merged.dequantize() - target).norm() < 0.01 * target.norm()


@pytest.mark.parametrize("symmetric", [False, True])
def test_negative_and_dead_scales_and_one_far_weight(symmetric):
    weight = random_weight(256, 256, 32, symmetric=symmetric)
    weight.scales[:, 1::2] *= -1
    weight.scales[:, 0], weight.scales[5] = 0, 0
    update = low_rank(weight, 0.05)
    assert kept(weight, update) == pytest.approx(1, abs=0.05)
    update[7, 100] = 1.0
    target = weight.dequantize() + update
    assert float(merge(weight, target).dequantize()[7, 100]) == pytest.approx(float(target[7, 100]), rel=0.07)


def test_chunks_do_not_show(monkeypatch):
    weight = random_weight(256, 100)
    target = weight.dequantize() + low_rank(weight, 0.1)
    whole = merge(weight, target).dequantize()
    monkeypatch.setattr(merging, "_CHUNK_ELEMENTS", 2000)
    assert torch.equal(merge(weight, target).dequantize(), whole)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("rounding", [merge, widen])
def test_a_target_that_cannot_be_stored_is_refused(rounding, value):
    weight = random_weight(128, 8)
    target = weight.dequantize()
    target[3, 3] = value
    with pytest.raises(ValueError, match="NaN, infinity or values too large"):
        rounding(weight, target)


def test_fitting_finds_the_scales_that_made_the_target(device):
    weight = random_weight(200, 24, 32, act_order=True, device=device)
    weight.scales[3, 2] = 0
    torch.manual_seed(0)
    wanted = dataclasses.replace(weight, scales=weight.scales * (1 + 0.1 * torch.randn_like(weight.scales)))
    x = (torch.randn(500, 200) @ torch.randn(200, 200)).to(device)
    fitted = fit_scales(wanted.dequantize(), weight, x.T @ x)
    assert torch.equal(fitted.codes, weight.codes)
    torch.testing.assert_close(fitted.scales, wanted.scales, rtol=2e-3, atol=0)


def refined_on(x, weight, update):
    target, moments = weight.dequantize() + update, Moments(x.shape[1], x.device)
    if len(x):
        moments.add(x)
    merged = merge(weight, target)
    return merged, refine(target, update, merged, factorize(moments))


@pytest.mark.parametrize("kind", KINDS)
def test_refining_keeps_the_update_with_less_noise_than_scales_alone(kind, device):
    torch.manual_seed(0)
    weight = random_weight(256, 48, 64, device=device, **kind)
    seen, unseen = (torch.randn(2, 2048, 24) @ torch.randn(24, 256) + torch.randn(2, 2048, 256)).to(device)
    update = low_rank(weight, 0.05)
    merged, refined = refined_on(seen, weight, update)
    scaled = fit_scales(weight.dequantize() + update, merged, seen.T @ seen)
    wanted = update @ unseen.T
    by_scales, by_both = ((after.dequantize() - weight.dequantize()) @ unseen.T for after in (scaled, refined))
    assert (by_both - wanted).square().sum() < 0.5 * (by_scales - wanted).square().sum()
    assert share(by_both, wanted) == pytest.approx(1, abs=0.1)
    assert int(refined.codes.max()) < 1 << weight.bits and torch.equal(refined.zeros, merged.zeros)


@pytest.mark.parametrize("tokens", [0, 16, 4096])
def test_refining_on_uninformative_inputs_does_not_round_the_update_away(tokens):
    torch.manual_seed(0)
    weight = random_weight(256, 256, 64)
    update = low_rank(weight, 0.02)
    _, refined = refined_on(torch.randn(tokens, 256), weight, update)
    assert share(refined.dequantize() - weight.dequantize(), update) > 0.8


def test_refining_no_update_changes_nothing():
    weight = random_weight(128, 8)
    _, refined = refined_on(torch.randn(64, 128), weight, torch.zeros(8, 128))
    assert torch.equal(refined.dequantize(), weight.dequantize())


@pytest.mark.parametrize("kind", [kind for kind, each in BLOCKS.items() if each.traits.bits >= 4])
def test_blocks_move_their_codes_alone_and_say_when_that_clips(kind, caplog):
    weight = random_blocks(kind, 512, 256)
    dense = weight.dequantize()
    update = low_rank(weight, 1) * (0.02 * dense.std() / step(weight))
    merged = merge(weight, dense + update)
    assert share(merged.dequantize() - dense, update) == pytest.approx(1, abs=0.15)
    assert merged.encoding == weight.encoding and torch.equal(merged.whole_scales(), weight.whole_scales())
    assert torch.equal(merge(weight, dense).dequantize(), dense) and "clips them" not in caplog.text
    merge(weight, dense + 200 * update)
    assert "clips them" in caplog.text
