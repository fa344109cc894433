"""On every card and for every format, a launch's dynamic and static shared memory fit in a block."""

import itertools
import random

import pytest
import torch

from hf_exq.formats.packed import Encoding
from hf_exq.ops.attention.paged import MAX_HEAD_SIZE
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.shapes import expert_batch_rows, expert_shape, query_tile_buffers
from hf_exq.ops.layout import DTYPES, STAGE, TILE, Layout
from hf_exq.ops.linear import matmul
from tests.ops.launch.cards import CARDS, STATIC_BYTES

on_every_card = pytest.mark.parametrize("limits", CARDS.values(), ids=CARDS)
ROWS = (1, 2, 4, 7, 8, 9, 16, 17, 32, 33, 64, 200, 4096)


def layouts(inputs, outputs):
    """Every format that the kernels are built for."""
    stages = -(-inputs // STAGE)
    for bits, span, scale_type, has_zeros in itertools.product(
        (4, 8), Encoding.INTEGER.traits.spans, range(len(DTYPES)), (0, 1)
    ):
        yield Layout(inputs, outputs, bits, span, inputs // span, stages, span, scale_type, has_zeros)
    for encoding in set(Encoding) - {Encoding.INTEGER}:
        for span in encoding.traits.spans:
            yield Layout.consecutive(inputs, outputs, encoding.traits.bits, span, encoding=encoding)


def sizes():
    """Popular ones, then seeded ones."""
    rng = random.Random(0)
    yield from [(3584, 1024), (3584, 512), (4096, 1024), (8192, 1024), (4096, 14336), (14336, 4096), (2048, 768)]
    yield from ((STAGE * rng.randint(1, 128), TILE * rng.randint(1, rng.choice([16, 200, 4000]))) for _ in range(8))


PROBLEMS = [layout for size in sizes() for layout in layouts(*size)]


@on_every_card
def test_matmuls(limits):
    for layout, rows, gated, is_adapted in itertools.product(PROBLEMS, ROWS, (False, True), (False, True)):
        if rows > 16 and (is_adapted or (limits.hopper and layout.span == 64)):  # Neither changes those shapes.
            continue
        has_norm = rows == 1 and layout.in_features <= matmul.STAGED_NORM_INPUTS
        options = gated, has_norm, is_adapted
        _, data = matmul._prepare(limits, (layout,) * (1 + gated), rows, layout.in_features, torch.float16, *options)
        launch = abi.Matmul.from_buffer_copy(data)
        kernel = "matmul_narrow" if rows <= 16 else "matmul_hopper" if limits.hopper else "matmul_tiled"
        assert launch.shared_bytes + STATIC_BYTES[kernel] <= limits.shared_bytes, (layout, rows, options)
        most_warps = 16 if rows > 8 else 24 if limits.architecture >= 120 else 32  # the kernels' launch bounds
        assert 1 <= launch.warps <= most_warps, (layout, rows, options)


@on_every_card
def test_experts(limits):
    for layout, tokens, gated in itertools.product(PROBLEMS, (1, 16, 100, 4096), (False, True)):
        batch_rows = expert_batch_rows(limits, tokens, 8 * tokens, 32)
        launch = expert_shape(limits, batch_rows, 8 if tokens == 1 else 32, layout, gated)
        kernel = "narrow" if batch_rows <= 8 else "hopper" if limits.hopper else "tiled"
        assert launch.shared_bytes + STATIC_BYTES[kernel] <= limits.shared_bytes, (layout, tokens, gated)
        assert 1 <= launch.warps <= 16 and launch.depth >= (1 if kernel == "narrow" else 2)


@on_every_card
def test_the_other_kernels_at_their_largest(limits):
    staged_row, stages, keys = (
        2 * matmul.STAGED_NORM_INPUTS,
        abi.CONSTANTS["QUERY_TILE_BUFFERS"],
        abi.CONSTANTS["QUERY_TILE_KEYS"],
    )
    assert max(STATIC_BYTES["matmul_dense"], STATIC_BYTES["score"]) + staged_row <= limits.shared_bytes
    assert STATIC_BYTES["gather_staged"] + abi.CONSTANTS["MAX_STAGED_BYTES"] <= limits.shared_bytes
    rings = [stages * 4 * 32 * (128 + 8)]  # A stage has 16-bit keys and values, each padded by 8.
    rings += [query_tile_buffers(limits, width) * 4 * keys * (width + 8) for width in (256, MAX_HEAD_SIZE)]
    assert all(0 < ring <= limits.shared_bytes - STATIC_BYTES["attend_tiles"] for ring in rings)
