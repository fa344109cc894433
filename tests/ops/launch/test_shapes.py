"""Whatever the card, the size and the format, a launch is one that its kernel can be launched with."""

import itertools
import random

import pytest

from hf_exq.formats.encodings import Encoding
from hf_exq.ops.launch.shapes import NARROW_ROWS, DeviceLimits, hopper_shape, narrow_shape, tiled_shape
from hf_exq.ops.layout import DTYPES, STAGE, TILE, Layout, ceil_div
from hf_exq.ops.linear.matmul import STAGED_NORM_INPUTS
from tests.ops.launch.cards import CARDS
from tests.ops.linear.products import hopper_shared_bytes

MANY_ROWS = [NARROW_ROWS + 1, 32, 33, 64, 65, 128, 129, 300, 2049, 100_000]
on_any_card = pytest.mark.parametrize("limits", CARDS.values(), ids=CARDS)


def problems(row_counts):
    """Rows and a layout. Every format meets 40 sizes."""
    rng = random.Random(0)
    for bits, span, scale_type, has_zeros in 40 * list(
        itertools.product((4, 8), Encoding.INTEGER.traits.spans, range(len(DTYPES)), (0, 1))
    ):
        tiles = rng.choice([rng.randint(1, 20), rng.randint(1, 1000), 128, 192, 896, 4748])
        stages = rng.choice([rng.randint(1, 10), rng.randint(1, 224), 32, 112])
        inputs = STAGE * stages
        layout = Layout(inputs, TILE * tiles, bits, span, inputs // span, stages, span, scale_type, has_zeros)
        yield rng.choice(row_counts), layout


@on_any_card
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("is_adapted", [False, True])
def test_narrow_plans(limits, gated, is_adapted):
    for rows, layout in problems([1, 1, 2, 8, 9, NARROW_ROWS]):
        steps = layout.stages * layout.bits // 4
        staged_bytes = 2 * min(layout.columns, STAGED_NORM_INPUTS) * (rows == 1)
        launch, spare = narrow_shape(limits, rows, layout.tiles << gated, layout, gated, staged_bytes, is_adapted)
        busy = (launch.warps >> gated) - spare
        assert launch.block_rows in (8, 16) and rows <= launch.block_rows and launch.blocks == layout.tiles
        assert launch.splits == 1
        assert 1 <= busy <= steps and (busy + spare) << gated == launch.warps and (is_adapted or not spare)
        assert launch.warps <= 256 // launch.block_rows  # the launch bounds
        assert 4 * rows * launch.warps * TILE + staged_bytes <= launch.shared_bytes < limits.shared_bytes


@on_any_card
def test_tiled_plans(limits):
    for rows, layout in problems(MANY_ROWS):
        launch = tiled_shape(limits, rows, layout.tiles, layout.stages, layout.stage_bytes)
        assert launch.block_rows in (32, 64) and launch.warps in (2, 4)  # a gate's halves share a block
        assert launch.blocks == ceil_div(layout.tiles, launch.warps) <= 65535
        assert 2 <= launch.depth <= 4 and 1 <= launch.splits <= layout.stages
        ring = launch.depth * (2 * launch.block_rows * STAGE + launch.warps * layout.stage_bytes)
        assert (
            max(ring, 4 * launch.block_rows * (launch.warps * TILE + 4)) <= launch.shared_bytes <= limits.shared_bytes
        )


@pytest.mark.parametrize("multiprocessors", [6, 16, 78, 114, 132])
def test_hopper_plans(multiprocessors):
    limits = DeviceLimits(multiprocessors, 227 << 10, 90, True)
    for rows, layout in problems(MANY_ROWS):
        launch = hopper_shape(limits, rows, layout.tiles, layout.stages, layout.stage_bytes)
        assert launch.block_rows in (32, 64, 128) and launch.warps in (8, 12, 16)
        assert 2 <= launch.depth <= 8  # a slot is given back only once the next is full
        assert 1 <= launch.splits <= layout.stages
        assert launch.blocks <= ceil_div(layout.tiles, 2) <= launch.blocks * launch.warps // 4  # none empty or too wide
        assert (
            1 <= launch.grid <= min(launch.blocks * ceil_div(rows, launch.block_rows) * launch.splits, multiprocessors)
        )
        assert hopper_shared_bytes(launch, layout.stage_bytes) <= launch.shared_bytes <= limits.shared_bytes
        assert launch.shared_bytes % 8 == 0  # the barriers lie at the end
