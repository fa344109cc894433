"""LoRA's kernels in a graph, against the same sums in fp64."""

import random

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from hf_exq.ops.layout import to_kernel
from hf_exq.ops.lora import Adapters
from hf_exq.ops.matmul import Part, matmul
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import Norm
from tests.kernels import error, on_both_matmuls, randn
from tests.ops.products import expected_output, random_term
from tests.weights import random_weight


@on_both_matmuls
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
