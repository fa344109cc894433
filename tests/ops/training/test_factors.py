"""LoRA's packed factors and thin products, for random terms on linears and experts, against autograd in fp64."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.training.factors import Factors, Span, TrainedTerm
from hf_exq.ops.training.routing import sort_choices
from hf_exq.training.parts.lora import LowRank
from hf_exq.training.step import Step
from tests.kernels import LIMITS, error, randn

SEED = 1234567


def split_mix(seed, index):
    bits = seed + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def dropout_mask(seed, stream, shape, rate):
    """Returns which values are kept, by the formula in csrc/training/slices.cuh."""
    rows, columns = np.arange(shape[0], dtype=np.uint64)[:, None], np.arange(0, shape[1], 4, dtype=np.uint64)
    bits = split_mix(split_mix(split_mix(np.uint64(seed), rows), np.full(1, stream, np.uint64)), columns)
    return torch.from_numpy(bits.view(np.uint16) >= round(rate * 65536))


def random_term(rng, kernels, dtype, experts, inputs, outputs):
    """Returns a term in PEFT's layout, where B has its experts innermost."""
    rank, options = (
        rng.choice([1, 4, 7, 16, 16, 40]),
        {"device": kernels.device, "dtype": rng.choice([dtype, torch.float32])},
    )
    a = (randn(experts * rank, inputs, seed=rng.getrandbits(30), **options) / inputs**0.5).requires_grad_()
    b = randn(outputs, rank * experts, seed=rng.getrandbits(30), **options).requires_grad_(rng.random() < 0.9)
    return ExpertTerm(a, b, (rank * inputs, inputs, 1), (1, rank * experts, experts), experts, outputs, rank, 0.75)


def check(kernels, dtype, terms, inputs, outputs, experts, groups):
    """`experts` has each row's expert."""
    options, factors = {"device": kernels.device, "dtype": dtype}, Factors({0: (inputs, outputs, terms)}, dtype)
    x, grad = randn(len(experts), inputs, **options), randn(len(experts), outputs, seed=1, **options)
    leaf, expected = x.double().requires_grad_(), torch.zeros_like(grad, dtype=torch.float64)
    for (a, b, _, _, count, _, rank, scale, *_), spans, rate, stream in terms:
        kept = leaf * dropout_mask(SEED, stream, x.shape, rate).to(x.device) / (1 - rate)
        low = torch.einsum("ni,eri->ner", kept, a.double().view(count, rank, -1))
        own = scale * (low * torch.eye(count, device=x.device)[experts, :, None]).mT.flatten(1) @ b.double().T
        for first, width, start, step in spans:
            expected[:, first : first + width] += own[:, start : start + step * width : step]
    x_grad, *factor_grads = torch.autograd.grad(expected, [leaf, *factors.trained], grad.double())

    def expanded(update):
        return torch.einsum(
            "nr,nro->no", update.low.double(), update.factor.double().view(-1, *update.factor.shape[-2:])[experts]
        )

    step = Step(Queue(kernels), SimpleNamespace(factors=factors, others=()), torch.tensor([SEED], device=x.device))
    for turns in (1, 2):  # The second turn adds to the first one's gradients.
        lora = LowRank(step, factors.pairs[0], groups)
        assert error(expanded(lora.forward(x)), expected) < 2 * LIMITS[dtype]
        total, update = lora.input_gradient(grad)
        assert error(expanded(update) if update else total, x_grad) < 2 * LIMITS[dtype]
        lora.weight_gradients(x, grad)
        for actual, wanted in zip(step.gradients(), factor_grads, strict=True):
            assert error(actual, turns * wanted) < 2 * LIMITS[dtype]


@pytest.mark.parametrize("seed", range(8))
def test_terms_on_the_parts_of_a_projection(kernels, dtype, seed):
    rng, more = random.Random(seed), 9 if kernels.device.type == "cuda" else 1
    inputs, rows = rng.choice([8, 136, 1160]), rng.choice([1, 37, 300 * more])
    widths, terms = rng.choices([3, 12, 64, 200 * more], k=rng.randint(1, 3)), []
    for first, width in zip(itertools.accumulate([0, *widths]), widths, strict=False):
        for _ in range(rng.randint(not terms, 2)):
            term, rate = random_term(rng, kernels, dtype, 1, inputs, width), seed % 2 * rng.choice([0, 0.25, 0.5])
            terms.append(TrainedTerm(term, (Span(first, width),), rate, len(terms)))
    check(kernels, dtype, terms, inputs, sum(widths), torch.zeros(rows, dtype=int, device=kernels.device), None)


@pytest.mark.parametrize(("experts", "rows"), [(5, 1), (5, 30), (18, 400), (2, 600)])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_terms_on_experts(kernels, dtype, experts, rows, is_interleaved):
    rng, inputs, width = random.Random(rows), 72, 264
    spans = tuple(Span(half * width, width, *((half, 2) if is_interleaved else (half * width, 1))) for half in range(2))
    terms = [
        TrainedTerm(random_term(rng, kernels, dtype, experts, inputs, 2 * width), spans)
        for _ in range(1 + is_interleaved)
    ]
    choices = torch.tensor(
        rng.choices(range(experts), range(experts, 0, -1), k=rows), dtype=torch.int32, device=kernels.device
    )
    groups = sort_choices(Queue(kernels), choices[:, None], experts).groups
    check(kernels, dtype, terms, inputs, 2 * width, groups.experts, groups)
