"""LoRA's kernels in a graph, against the same sums in fp64."""

import random

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from hf_exq.ops.layout import DTYPES, to_kernel
from hf_exq.ops.lora import IN_MATMUL_ROWS, Adapters, Term
from hf_exq.ops.matmul import Part, matmul
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import Norm
from tests.kernels import LIMITS, error, on_both_matmuls, randn
from tests.ops.products import expected_output, random_term
from tests.weights import random_weight

NARROW = [1, 2, 3, 8, 9, 16]


def check_any_terms(kernels, seed, rows):
    rng, options = random.Random(seed), {"dtype": torch.float16, "device": kernels.device}
    inputs, gated = rng.choice([128, 584, 1152]), rng.random() < 0.4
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


@pytest.mark.parametrize("seed", range(5 * len(NARROW)))
def test_any_terms_in_the_narrow_matmul(kernels, seed):
    check_any_terms(kernels, seed, NARROW[seed % len(NARROW)])


@on_both_matmuls
@pytest.mark.parametrize("seed", range(6))
def test_any_terms_after_a_tiled_matmul(kernels, seed):
    check_any_terms(kernels, seed, [17, 33, 70][seed % 3])


def term_of_rank(rank, inputs, outputs, sequences=None, **options):
    a, b = randn(rank, inputs, seed=rank, **options), randn(outputs, rank, seed=rank + 1, **options)
    return Term(a / inputs**0.5, b / rank**0.5, None, 2.0, sequences)


def run_terms(kernels, x, outputs, terms):
    """One weight, as a part for each tuple of terms. Returns it and the output, which must repeat bit for bit."""
    weight = random_weight(x.shape[1], outputs, device=kernels.device)
    graph, out = Graph(kernels), x.new_empty(len(x), outputs * len(terms))
    packed = to_kernel(weight)  # the graph does not keep it
    matmul(graph, x, [Part(packed, None, Adapters(of_part)) for of_part in terms], out)
    graph.replay(kernels.current_stream(), after=kernels.current_stream())
    first = out.clone()
    graph.replay(kernels.current_stream(), after=kernels.current_stream())
    assert torch.equal(out.view(torch.int16), first.view(torch.int16))
    return weight, out


@pytest.mark.parametrize("rows", [*NARROW, IN_MATMUL_ROWS, IN_MATMUL_ROWS + 1, 17])
@pytest.mark.parametrize(
    ("inputs", "ranks"),
    [
        (128, [(4,), (8,), (12,)]),  # fewer slices than a warp takes at once
        (256, [(20,), (), (36,)]),  # more, and more than the warps take
        (640, [(1,), (6,), (3, 18)]),  # B's rows lie anywhere
        (4104, [(5,)]),  # a ninth piece, of 8 columns
        (8704, [(2, 1)]),
    ],
    ids=str,
)
def test_slices_and_pieces_that_come_in_no_round_number(kernels, rows, inputs, ranks):
    rng = random.Random(f"{rows} {inputs}")
    x = randn(rows, inputs, dtype=rng.choice(kernels.dtypes), device=kernels.device)
    terms = [
        tuple(term_of_rank(rank, inputs, 41, dtype=rng.choice(DTYPES), device=kernels.device) for rank in of_part)
        for of_part in ranks
    ]
    weight, out = run_terms(kernels, x, 41, terms)
    expected = torch.cat([expected_output(x.double(), weight, 0, Adapters(of_part)) for of_part in terms], dim=1)
    assert max(map(error, out, expected)) <= LIMITS[x.dtype]


@pytest.mark.parametrize("rows", [*NARROW[1:], 17])
@pytest.mark.parametrize("spoilt", ["a", "b", "bias"])
def test_an_adapters_nan_reaches_only_its_own_rows(kernels, rows, spoilt):
    """Its slices share a warp with those of the adapters before and after it."""
    options = {"dtype": torch.float16, "device": kernels.device}
    x, owners = randn(rows, 640, **options), [(row + 1) % 4 for row in range(rows)]  # 3 is no adapter
    before, bad, after = (
        term_of_rank(rank, 640, 40, tuple(owner == index for owner in owners), **options)
        for index, rank in enumerate([3, 2, 9])
    )
    bad = bad._replace(bias=randn(40, **options))
    getattr(bad, spoilt).fill_(torch.nan)
    weight, out = run_terms(kernels, x, 40, [(before, bad, after)])
    reached = torch.tensor(bad.sequences, device=kernels.device)
    assert out[reached].isnan().all()
    expected = expected_output(x.double(), weight, 0, Adapters((before, after)))
    assert max(map(error, out[~reached], expected[~reached])) <= LIMITS[x.dtype]
