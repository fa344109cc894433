"""The kernels for wide heads and for variants, against transformers' rotation and a softmax in fp64."""

import random

import pytest
import torch

from hf_exq.ops.attention.paged import UNQUANTIZED, Variant
from hf_exq.ops.launch.cuda import TURING_SHARED_BYTES
from tests.engine.step.attending import AttentionChecker, make_heads
from tests.kernels import on_hopper, randn


def checker_for(kernels, dtype, bits, query_heads, kv_heads, size, window=None, has_sinks=False, **variant):
    like = {"dtype": dtype, "device": kernels.device}
    sinks = 3 + 2 * randn(query_heads, **like) if has_sinks else None
    heads = make_heads(query_heads, kv_heads, size, window, True, **like)
    heads = heads._replace(score_scale=heads.score_scale / (1 + variant.get("norm_offset", 0)) ** 2)
    return AttentionChecker(kernels, dtype, bits, [heads._replace(variant=Variant(sinks=sinks, **variant))])


@pytest.mark.parametrize("bits", [UNQUANTIZED, 8, 4])
@pytest.mark.parametrize("size", [144, 192, 256, 320, 512])
def test_wide_heads_with_a_context_that_is_split(kernels, bits, size):
    checker = checker_for(kernels, kernels.dtypes[size // 64 % len(kernels.dtypes)], bits, 3, 1, size)
    checker.step(checker.step([checker.filled(540, 5)], [1]), [13])


@pytest.mark.parametrize("size", [256, 512])
def test_the_tiles_fit_the_shared_memory_of_turing(kernels, monkeypatch, size):
    monkeypatch.setattr(kernels, "limits", kernels.limits._replace(shared_bytes=TURING_SHARED_BYTES))
    checker = checker_for(kernels, torch.float16, UNQUANTIZED, 4, 2, size)
    checker.step([checker.filled(70), checker.filled(3)], [21, 4])


@on_hopper
@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("seed", range(24))
def test_random_variants(kernels, seed):
    check_random_variant(kernels, seed)


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("seed", range(48))
def test_random_variants_on_the_cpu(kernels, seed):
    check_random_variant(kernels, seed)


def check_random_variant(kernels, seed):
    draw = random.Random(seed)
    size, kv_heads = draw.choice([64, 96, 128, 256, 512]), draw.choice([1, 2])
    flags = ("adjacent", "norm_offset", "normalises_values", "gated", "sees_images", "has_sinks")
    variant = {name: draw.random() < 0.5 for name in flags}
    variant |= {"pairs": draw.choice([0, 8, size // 4]), "soft_cap": draw.choice([0.0, 0.0, 1.5])}
    shape = (kv_heads * draw.choice([1, 2, 6, 9]), kv_heads, size, draw.choice([None, None, 19, 100]))
    checker = checker_for(kernels, draw.choice(kernels.dtypes), draw.choice([16, 16, 8, 4]), *shape, **variant)

    past, count = draw.choice([0, 30, 70, 530]), draw.choice([11, 32])
    twins = [checker.filled(past, first) for first in (0, past // 3)[: draw.choice([1, 2])]]
    images = [range(past + 1, past + 4), range(past + 5, past + 11)]
    twins = checker.step(twins, [count] * len(twins), images=images)
    checker.step(twins, [1] * len(twins))


@pytest.mark.parametrize(("size", "gated"), [(256, True), (256, False), (512, False)])
def test_real_sizes(gpu, size, gated):
    checker = checker_for(gpu, gpu.dtypes[-1], UNQUANTIZED, 8, 2, size, gated=gated)
    checker.step(checker.step([checker.filled(9000)], [2048], blocks=49), [1])
