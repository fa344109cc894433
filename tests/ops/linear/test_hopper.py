"""Every kind of launch shape of the sm_90a matmul, whether or not the planner picks it, against fp64."""

import dataclasses
import random

import pytest
import torch
from torch.nn.functional import silu

from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import MOST_BUFFERS, WARPGROUP_TILES, MatmulShape
from hf_exq.ops.layout import DTYPES, STAGE, ceil_div, to_kernel
from hf_exq.ops.linear import gradient, matmul
from hf_exq.ops.linear.lora import Adapters
from hf_exq.ops.linear.op import linear
from tests.kernels import LIMITS, error, on_hopper, randn
from tests.ops.linear.products import expected_output, hopper_shared_bytes, random_term, update_of, weight_of_any_format
from tests.weights import random_weight

BLOCK_ROWS, WARPGROUPS = (32, 64, 128), (2, 3, 4)
UNTOUCHED = 77


@pytest.fixture
def force_shape(kernels, monkeypatch):
    """`depth` is cut to what fits. `spare_blocks` narrows output tiles, so that some have idle warpgroups."""
    if not kernels.limits.hopper:
        pytest.skip("needs the kernels for sm_90a")

    def force(block_rows, warpgroups, depth, splits=1, grid=None, spare_blocks=0):
        def plan(limits, rows, tiles, stages, stage_bytes):
            columns = ceil_div(tiles, WARPGROUP_TILES)
            blocks = min(columns, ceil_div(columns, warpgroups) + spare_blocks)
            output_tiles = blocks * ceil_div(rows, block_rows) * splits
            shape = MatmulShape(
                block_rows, blocks, 4 * warpgroups, depth, splits, 0, min(grid or output_tiles, output_tiles)
            )
            while hopper_shared_bytes(shape, stage_bytes) > limits.shared_bytes:
                shape = shape._replace(depth=shape.depth - 1)
            return shape._replace(shared_bytes=hopper_shared_bytes(shape, stage_bytes))

        for module in (matmul, gradient):
            monkeypatch.setattr(module, "hopper_shape", plan)

    for module in (matmul, gradient):
        monkeypatch.setattr(module, "_prepare", module._prepare.__wrapped__)  # its cache must not keep these plans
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
    widths = [outputs // count // 8 * 8 + rng.choice([0, 0, 4, 1, 2, 7]) for _ in range(count)]
    weights = weights_of_one_format(seed, inputs, widths[:1] * 2 if gated else widths, kernels.device)

    x = torch.full((rows + 1, x_stride), torch.nan, **options)[:rows, :inputs]
    x.copy_(randn(rows, inputs, seed=seed))
    parts, products = [], []
    for weight in weights:
        width = len(weight.codes)
        bias = randn(width, seed=len(parts), **options) if rng.random() < 0.5 else None
        adapters = Adapters(
            (random_term(rng, inputs, width, kernels.device, ranks=(1, 4), biased=0),) if adapted else ()
        )
        parts.append(matmul.Part(to_kernel(weight), bias, adapters))
        products.append(expected_output(x.double(), weight, 0 if bias is None else bias, adapters))
    expected = silu(products[0]) * products[1] if gated else torch.cat(products, dim=1)

    columns, first = expected.shape[1], rng.choice([0, 0, 8, 4, 1])
    stride = ceil_div(first + columns, 8) * 8 + rng.choice([0, 0, 8, 4, 1])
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
            queue.replay()
        result = out.clone()
        out.fill_(UNTOUCHED)
        assert (frames[0] == UNTOUCHED).all()
        return result

    out, limit = run(), 2 * LIMITS[x.dtype]
    assert error(out, expected) <= limit
    assert (out - expected).abs().max() <= 2 * limit * expected.abs().max()  # one wrong value among many
    assert torch.equal(run(), out)


@on_hopper
@pytest.mark.parametrize(("splits", "stages"), [(1, 1), (1, 10), (2, 3), (3, 7), (8, 11)])
@pytest.mark.parametrize("warpgroups", WARPGROUPS)
@pytest.mark.parametrize("block_rows", BLOCK_ROWS)
def test_a_block_for_each_output_tile(kernels, force_shape, block_rows, warpgroups, splits, stages):
    seed = 1000 * block_rows + 100 * warpgroups + stages
    rng = random.Random(f"size {seed}")
    force_shape(block_rows, warpgroups, rng.randint(2, MOST_BUFFERS), splits)
    rows = rng.choice([17, block_rows - 1, block_rows, block_rows + 3])
    check_any_matmul(
        kernels, seed, rows, stages, rng.choice([24, 64 * warpgroups - 32, 64 * warpgroups, 64 * warpgroups + 24])
    )


@on_hopper
@pytest.mark.parametrize(("splits", "stages"), [(1, 1), (1, 2), (1, 5), (2, 3)])
@pytest.mark.parametrize("warpgroups", WARPGROUPS)
@pytest.mark.parametrize("block_rows", BLOCK_ROWS)
def test_blocks_that_take_several_output_tiles(kernels, force_shape, block_rows, warpgroups, splits, stages):
    """Output tiles differ in width, so a warpgroup is idle in one and has work in the next."""
    seed = 1_000_000 + 1000 * block_rows + 100 * warpgroups + stages
    rng = random.Random(f"size {seed}")
    force_shape(block_rows, warpgroups, rng.randint(2, MOST_BUFFERS), splits, rng.randint(1, 3), rng.choice([0, 0, 1]))
    tiles = 4 * warpgroups - rng.choice([1, 2, 3])
    check_any_matmul(kernels, seed, rng.randint(block_rows + 1, 2 * block_rows), stages, 32 * tiles - 8)


@on_hopper
@pytest.mark.parametrize("depth", range(2, MOST_BUFFERS + 1))
def test_a_ring_of_any_depth_wraps_within_output_tiles_and_between_them(kernels, force_shape, depth):
    force_shape(32, 2, depth, grid=1)
    check_any_matmul(kernels, depth, rows=40, stages=depth + 1, outputs=150)


@on_hopper
@pytest.mark.parametrize(
    ("block_rows", "rows", "splits", "grid"), [(32, 2049, 1, 7), (64, 2150, 2, None), (128, 4400, 1, 5)]
)
def test_several_bands_of_rows(kernels, force_shape, block_rows, rows, splits, grid):
    force_shape(block_rows, 2, 3, splits, grid)
    check_any_matmul(kernels, rows, rows, stages=splits, outputs=150)


def check_each_output(kernels, weight, dtype, rows):
    """So that outputs with small scales do not hide behind the others."""
    x = randn(rows, weight.codes.shape[1], dtype=dtype, device=kernels.device)
    out, expected = linear(x, to_kernel(weight)), x.double() @ weight.dequantize().double().T
    assert ((out - expected).norm(dim=0) / expected.norm(dim=0)).max() <= 1.5 * LIMITS[dtype]


@on_hopper
@pytest.mark.parametrize("scale_dtype", DTYPES, ids=["fp16 scales", "bf16 scales", "fp32 scales"])
@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero points"])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_format_at_every_span(kernels, force_shape, dtype, bits, symmetric, scale_dtype):
    options = {"bits": bits, "symmetric": symmetric, "scale_dtype": scale_dtype, "device": kernels.device}
    for block_rows, span in zip(
        BLOCK_ROWS, random.Random(f"{bits} {symmetric} {scale_dtype}").sample([32, 64, 128], 3), strict=True
    ):
        force_shape(block_rows, 2, 2)
        check_each_output(kernels, random_weight(256, 64, span, **options), dtype, block_rows)


@on_hopper
@pytest.mark.parametrize("scale_dtype", DTYPES, ids=["fp16 scales", "bf16 scales", "fp32 scales"])
@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero points"])
@pytest.mark.parametrize("splits", [1, 2])
def test_bf16_takes_scales_of_any_size(kernels, force_shape, splits, symmetric, scale_dtype):
    """Codes are read as subnormals and lifted by a power of two, which must leave room on both sides."""
    force_shape(32, 2, 2, splits)
    weight = random_weight(256, 64, 64, symmetric=symmetric, scale_dtype=torch.float32, device=kernels.device)
    scales = weight.scales / weight.scales.mean() * torch.logspace(-6, 3, 64, device=kernels.device)[:, None]
    check_each_output(kernels, dataclasses.replace(weight, scales=scales.to(scale_dtype)), torch.bfloat16, 32)


@on_hopper
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero points"])
def test_fp16_takes_the_scales_of_any_weights_that_it_holds(kernels, force_shape, bits, symmetric):
    """The smallest scales are subnormal in fp16, though their weights are not."""
    force_shape(32, 2, 2)
    options = {"bits": bits, "symmetric": symmetric, "scale_dtype": torch.float32, "device": kernels.device}
    weight = random_weight(256, 64, 64, **options)
    largest = torch.logspace(-3.5, 2, 64, device=kernels.device)[:, None]
    scales = weight.scales / weight.scales.mean() * largest / (1 << bits - 1)
    check_each_output(kernels, dataclasses.replace(weight, scales=scales), torch.float16, 32)


@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_a_product_and_its_inputs_gradient_with_updates(kernels, force_shape, launches, seed):
    rng = random.Random(f"update {seed}")
    options = {"dtype": kernels.dtypes[seed % 2], "device": kernels.device}
    splits, rows, inputs = rng.choice([1, 1, 2]), rng.choice([5, 17, 70, 140]), rng.choice([136, 256, 328, 640])
    force_shape(
        rng.choice(BLOCK_ROWS), rng.choice(WARPGROUPS), rng.randint(2, 4), splits, rng.choice([None, 2]), seed % 2
    )
    widths = [*rng.choices([32, 96], k=rng.randint(0, 2)), rng.choice([136, 256, 288])]
    group, ranks = rng.choice([-1, 32, 64, 128]), rng.choice([8, 16, 48, 72])
    settings = {"symmetric": seed % 4 < 2, "scale_dtype": rng.choice(DTYPES[:2]), "device": kernels.device}
    weights = [random_weight(inputs, width, group, seed=part, **settings) for part, width in enumerate(widths)]
    parts, dense = [matmul.Part(to_kernel(each)) for each in weights], torch.cat([w.dequantize() for w in weights])
    x, grad, low = (randn(rows, each, seed=each, **options) for each in (inputs, len(dense), ranks))
    a, b = (dense.std() * randn(*shape, seed=1, **options) for shape in ((ranks, inputs), (ranks, len(dense))))

    if matmul.takes_update(kernels.limits, tuple(part.weight.layout for part in parts), rows):
        out = torch.full_like(grad, torch.nan)
        matmul.matmul(Queue(kernels), x, parts, out, update=update_of(low, b))
        assert error(out, x.double() @ dense.double().T + low.double() @ b.double()) <= LIMITS[x.dtype]

    total, update = rng.choice([None, x.clone()]), rng.choice([None, update_of(low, a), update_of(low, a)])
    expected = grad.double() @ dense.double() + (total is not None) * x + bool(update) * low.double() @ a.double()
    assert error(gradient.input_gradient(Queue(kernels), grad, parts, total, update), expected) <= LIMITS[x.dtype]
    assert launches["exq_matmul_transposed"] == 1
