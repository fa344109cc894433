"""Every kind of launch shape of the sm_90a matmul, whether or not the planner picks it, against fp64."""

import dataclasses
import itertools
import random

import pytest
import torch
from torch.nn.functional import silu

from hf_exq.ops import matmul
from hf_exq.ops.layout import STAGE, TILE, ceil_div, to_kernel
from hf_exq.ops.lora import Adapters
from hf_exq.ops.plan import Limits, MatmulPlan
from hf_exq.ops.queue import Graph, Queue
from tests.kernels import LIMITS, error, on_hopper, randn
from tests.ops.products import expected_output, random_term, weight_of_any_format

BLOCK_ROWS, WARPS, SPLITS = (16, 32, 64, 128), (4, 8), range(1, 9)
DEPTHS, X_DEPTHS = range(2, 7), range(2, 9)
UNTOUCHED = 77


def shared_bytes(plan, code_bytes, scale_bytes):
    """What the kernel needs: its rings, or a cluster's sums in their place, and then its barriers."""
    rings = plan.x_depth * 2 * plan.block_rows * STAGE + plan.warps * plan.depth * (code_bytes + 2 * scale_bytes)
    sums = 4 * plan.block_rows * TILE * ceil_div(plan.warps, plan.splits) * plan.splits if plan.splits > 1 else 0
    return max(rings, sums) + 256


@pytest.fixture
def force_plan(kernels, monkeypatch):
    """Fixes a part of the launch shape. The depths are drawn from those that fit."""
    if not kernels.limits.hopper:
        pytest.skip("needs the kernels for sm_90a")

    def force(seed, block_rows, warps, splits=1, clusters=None):
        def plan(limits, rows, tiles, stages, code_bytes, scale_bytes):
            blocks = ceil_div(tiles, warps)
            shape = MatmulPlan(
                block_rows, blocks, warps, 0, splits, 0, 0, clusters or blocks * ceil_div(rows, block_rows)
            )
            plans = [shape._replace(depth=depth, x_depth=x_depth) for depth in DEPTHS for x_depth in X_DEPTHS]
            plans = [each._replace(shared_bytes=shared_bytes(each, code_bytes, scale_bytes)) for each in plans]
            return random.Random(seed).choice([each for each in plans if each.shared_bytes <= limits.shared_bytes])

        monkeypatch.setattr(matmul, "plan_hopper", plan)

    monkeypatch.setattr(matmul, "_prepare", matmul._prepare.__wrapped__)  # its cache must not keep these plans
    return force


def weights_of_one_format(seed, inputs, widths, device):
    weights = [
        weight_of_any_format(random.Random(seed), inputs, width, seed=seed + part, device=device)
        for part, width in enumerate(widths)
    ]
    return [dataclasses.replace(weight, group_map=weights[0].group_map) for weight in weights]


def check_any_matmul(kernels, seed, rows, stages, outputs):
    """Draws the format, the parts, what is fused, and where the matrices lie. `outputs` is roughly the parts' sum."""
    rng = random.Random(f"matmul {seed}")
    options = {"dtype": rng.choice(kernels.dtypes), "device": kernels.device}
    inputs, gated = STAGE * stages - rng.choice([0, 0, 8, 72, 99]), rng.random() < 0.3
    x_stride = inputs + rng.choice([0, 8, 3])
    adapted = (inputs | x_stride) % 8 == 0 and rows <= 200 and rng.random() < 0.4  # adapters need aligned rows
    count = 2 if gated else rng.randint(1, 3)
    widths = [outputs // count // 4 * 4 + rng.choice([0, 0, 4, 1, 2, 7]) for _ in range(count)]
    weights = weights_of_one_format(seed, inputs, widths[:1] * 2 if gated else widths, kernels.device)

    x = torch.full((rows + 1, x_stride), torch.nan, **options)[:rows, :inputs]
    x.copy_(randn(rows, inputs, seed=seed))
    parts, products = [], []
    for weight in weights:
        width = len(weight.codes)
        bias = randn(width, seed=len(parts), **options) if rng.random() < 0.5 else None
        adapters = Adapters((random_term(rng, rows, inputs, width, kernels.device),) if adapted else ())
        parts.append(matmul.Part(to_kernel(weight), bias, adapters))
        products.append(expected_output(x.double(), weight, 0 if bias is None else bias, adapters))
    expected = silu(products[0]) * products[1] if gated else torch.cat(products, dim=1)

    columns, first = expected.shape[1], rng.choice([0, 0, 4, 1])
    stride = ceil_div(first + columns, 4) * 4 + rng.choice([0, 0, 4, 1])
    residual_place = None if gated else rng.choice([None, "in place", "apart"])
    old = randn(rows, columns, seed=seed + 1, **options)
    expected += old if residual_place else 0
    in_graph = adapted or rng.random() < 0.3

    def run():
        frames = torch.full((2, rows + 1, stride), UNTOUCHED, **options)
        out, apart = frames[:, :rows, first : first + columns]
        residual = {None: None, "in place": out, "apart": apart}[residual_place]
        if residual is not None:
            residual.copy_(old)
        queue = Graph(kernels) if in_graph else Queue(kernels)
        matmul.matmul(queue, x, parts, out, None, gated, residual)
        if in_graph:
            queue.replay(kernels.current_stream(), after=kernels.current_stream())
        result = out.clone()
        out.fill_(UNTOUCHED)
        assert (frames[0] == UNTOUCHED).all()
        return result

    out, limit = run(), 2 * LIMITS[x.dtype]
    assert error(out, expected) <= limit
    assert (out - expected).abs().max() <= 2 * limit * expected.abs().max()  # one wrong value among many
    assert torch.equal(run(), out)


@on_hopper
@pytest.mark.parametrize("splits", SPLITS)
@pytest.mark.parametrize("warps", WARPS)
@pytest.mark.parametrize("block_rows", BLOCK_ROWS)
def test_a_cluster_for_each_patch(kernels, force_plan, block_rows, warps, splits):
    seed = 100 * block_rows + 10 * warps + splits
    rng = random.Random(f"size {seed}")
    force_plan(seed, block_rows, warps, splits)
    rows = rng.choice([9, block_rows - 1, block_rows, block_rows + 3])
    check_any_matmul(kernels, seed, rows, splits + rng.choice([0, 1, 3, 10]), rng.choice([24, 100, 40 * warps]))


@on_hopper
@pytest.mark.parametrize("stages", [1, 2, 3, 5, 9])
@pytest.mark.parametrize("warps", WARPS)
@pytest.mark.parametrize("block_rows", BLOCK_ROWS)
def test_blocks_that_take_several_patches(kernels, force_plan, block_rows, warps, stages):
    seed = 100_000 + 100 * block_rows + 10 * warps + stages
    rng = random.Random(f"size {seed}")
    force_plan(seed, block_rows, warps, clusters=rng.randint(1, 3))
    check_any_matmul(kernels, seed, rng.randint(block_rows + 1, 3 * block_rows), stages, rng.choice([40, 64]) * warps)


@on_hopper
@pytest.mark.parametrize(
    ("block_rows", "rows", "splits", "clusters"),
    [(16, 2049, 1, 7), (32, 2200, 1, None), (64, 2150, 2, None), (128, 4400, 1, 5)],
)
def test_several_bands_of_rows(kernels, force_plan, block_rows, rows, splits, clusters):
    force_plan(rows, block_rows, 4, splits, clusters)
    check_any_matmul(kernels, rows, rows, stages=splits, outputs=150)


@pytest.mark.parametrize("multiprocessors", [6, 16, 78, 114, 132])
@pytest.mark.parametrize(("code_bytes", "scale_bytes"), [(2048, 64), (2048, 640), (4096, 96), (4096, 640)])
def test_the_planner_picks_only_shapes_that_the_kernel_takes(multiprocessors, code_bytes, scale_bytes):
    limits = Limits(multiprocessors, 227 << 10, 90, True)
    for rows, tiles, stages in itertools.product(
        [9, 16, 17, 33, 64, 65, 129, 300, 2049, 100_000], [1, 2, 9, 32, 128, 192, 896, 4748], [1, 2, 3, 7, 32, 112]
    ):
        plan = matmul.plan_hopper(limits, rows, tiles, stages, code_bytes, scale_bytes)
        patches = plan.blocks * ceil_div(rows, plan.block_rows)
        assert plan.block_rows in BLOCK_ROWS and plan.warps in WARPS and plan.blocks == ceil_div(tiles, plan.warps)
        assert plan.depth in DEPTHS and plan.x_depth in X_DEPTHS and plan.splits in SPLITS and plan.splits <= stages
        assert 1 <= plan.clusters <= min(patches, 65535)
        assert plan.splits == 1 or plan.clusters == patches  # a cluster adds up its sums only once
        assert shared_bytes(plan, code_bytes, scale_bytes) <= plan.shared_bytes <= limits.shared_bytes
        assert plan.shared_bytes % 8 == 0  # the barriers lie at the end
