"""LoRA's kernels in a graph, against the same sums in fp64."""

import random

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.lora import Adapters, Term
from hf_exq.ops.matmul import Part, matmul
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import Norm
from tests.kernels import error, randn
from tests.weights import random_weight


def random_term(rng, rows, inputs, outputs, device):
    rank, options = rng.choice([1, 4, 7, 16, 70]), {"dtype": rng.choice(DTYPES), "device": device}
    a, b = randn(rank, inputs, seed=rank, **options) / inputs**0.5, randn(outputs, rank, **options) / rank**0.5
    bias = randn(outputs, **options) if rng.random() < 0.3 else None
    sequences = (True, *(rng.random() < 0.5 for _ in range(rows - 1))) if rows <= 64 and rng.random() < 0.4 else None
    return Term(a, b, bias, rng.uniform(0.5, 2), sequences)


def expected_output(x, weight, bias, adapters):
    y = x @ weight.dequantize().double().T
    for a, b, term_bias, scale, sequences in adapters.terms:
        used = torch.tensor(sequences or [True], device=x.device)[:, None]
        y += used * scale * (x @ a.double().T @ b.double().T + (0 if term_bias is None else term_bias.double()))
    return y * (1 if adapters.output_scale is None else adapters.output_scale) + bias


@pytest.mark.parametrize("seed", range(28))
def test_any_terms_on_any_parts(kernels, seed):
    rng, options = random.Random(seed), {"dtype": torch.float16, "device": kernels.device}
    rows, inputs, gated = [1, 2, 3, 8, 9, 33, 70][seed % 7], rng.choice([128, 584, 1152]), rng.random() < 0.4
    widths, act_order = [104, 104] if gated else rng.choice([[200], [72, 40, 33]]), rng.random() < 0.3
    weights = [random_weight(inputs, width, 64, act_order=act_order, device=kernels.device) for width in widths]
    if act_order:
        weights = [weights[0]] * len(widths)  # parts share their order
    counts = rng.sample([rng.choice([1, 2]), 0, 1][: len(weights)], len(weights))
    parts = []
    for weight, count in zip(weights, counts, strict=True):
        width = len(weight.codes)
        terms = tuple(random_term(rng, rows, inputs, width, kernels.device) for _ in range(count))
        scale = 1 + randn(width, device=kernels.device) / 4 if count and rng.random() < 0.3 else None
        parts.append(Part(to_kernel(weight), randn(width, **options), Adapters(terms, scale)))
    x, norm = randn(rows, inputs, **options), Norm(1 + randn(inputs, seed=1, **options) / 4, 0.1)

    total = sum(len(weight.codes) for weight in weights)
    graph, out = Graph(kernels), torch.empty((rows, total // 2 if gated else total), **options)
    matmul(graph, x, parts, out, norm, gated)
    for _ in range(2):  # the second replay must not find the first one's values
        x.copy_(x.roll(1, 1))
        graph.replay(kernels.current_stream(), after=kernels.current_stream())
        normed = rms_norm(x.double(), [inputs], norm.weight.double(), norm.eps)
        each = [expected_output(normed, weight, *part[1:]) for weight, part in zip(weights, parts, strict=True)]
        assert error(out, silu(each[0]) * each[1] if gated else torch.cat(each, dim=1)) <= 2e-3
