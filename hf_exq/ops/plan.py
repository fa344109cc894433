"""Launch shapes, from a problem's size and the device's limits."""

import itertools
from typing import NamedTuple

from hf_exq.ops.layout import STAGE, TILE, ceil_div

NARROW_ROWS = 16
WAVE_BLOCK_WARPS = 16  # of a narrow matmul whose blocks cannot all start at once
MOST_TILE_WARPS = 28  # which leaves room for the small kernel before it
TILED_WARPS = 4
FEWEST_SPLIT_STAGES = 4
BLOCK_OVERHEAD_BYTES = 1024  # of shared memory, for the driver
TEAM_TILES = 2
MOST_SLOTS = 8


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may have
    architecture: int
    hopper: bool  # whether the library has the wgmma matmul

    @property
    def cublas_rows(self) -> int:
        """From here on, dequantizing and calling cuBLAS wins. Our widest instructions are those of sm_90a alone."""
        if self.hopper:
            return 1 << 31
        return 225 if self.architecture >= 90 else 769


class MatmulPlan(NamedTuple):
    block_rows: int
    blocks: int  # along the outputs
    warps: int
    depth: int  # stages in shared memory at once
    splits: int  # blocks along the inputs
    shared_bytes: int
    grid: int = 0  # of the Hopper matmul, whose blocks take patch after patch


def plan_narrow(limits: Limits, rows: int, tiles: int, gated: bool, steps: int, staged_bytes: int) -> MatmulPlan:
    """Shares a multiprocessor's warps among its tiles. Up to 8 rows its registers allow 32 warps, and then 16."""
    per_unit = 2 if gated else 1
    block_rows, blocks = 8 if rows <= 8 else 16, tiles // per_unit
    most = 256 // block_rows // (per_unit * ceil_div(blocks, limits.multiprocessors))
    if block_rows == 8:
        most = min(MOST_TILE_WARPS, max(most, WAVE_BLOCK_WARPS // per_unit))
    warps = per_unit * ceil_div(steps, ceil_div(steps, max(most, 2)))  # every warp has a step, and none waits for long
    return MatmulPlan(block_rows, blocks, warps, 1, 1, 4 * rows * warps * TILE + staged_bytes)


def plan_tiled(limits: Limits, rows: int, tiles: int, stages: int, stage_bytes: int) -> MatmulPlan:
    """Splits the inputs until every multiprocessor has all the blocks that its registers allow."""
    block_rows = 32 if rows <= 32 else 64
    slot_bytes = 2 * block_rows * STAGE + TILED_WARPS * stage_bytes
    resident = max(1, min(4 if block_rows < 64 else 2, limits.shared_bytes // (2 * slot_bytes + BLOCK_OVERHEAD_BYTES)))
    depth = max(2, min(4, (limits.shared_bytes // resident - BLOCK_OVERHEAD_BYTES) // slot_bytes))
    warps = TILED_WARPS if 2 * slot_bytes <= limits.shared_bytes else TILED_WARPS // 2
    slot_bytes -= (TILED_WARPS - warps) * stage_bytes
    blocks = ceil_div(tiles, warps)
    splits = resident * limits.multiprocessors // (blocks * ceil_div(rows, block_rows))
    splits = max(1, min(splits, stages // FEWEST_SPLIT_STAGES))
    sums_bytes = 4 * block_rows * (warps * TILE + 4)
    return MatmulPlan(block_rows, blocks, warps, depth, splits, max(depth * slot_bytes, sums_bytes))


def plan_hopper(limits: Limits, rows: int, tiles: int, stages: int, stage_bytes: int) -> MatmulPlan:
    """Of the ways to cut the product into patches, takes the one whose busiest block should end first."""
    columns, best = ceil_div(tiles, TEAM_TILES), None
    for block_rows, teams, splits in itertools.product((128, 64, 32), (4, 3, 2), range(1, min(stages, 8) + 1)):
        copies = ceil_div(rows, block_rows) * splits  # of the row of patches that covers the outputs
        turns = ceil_div(ceil_div(columns, teams) * copies, limits.multiprocessors)
        if splits > 1 and turns > 1:
            continue
        blocks = min(columns, turns * limits.multiprocessors // copies)
        if ceil_div(columns, blocks) < teams and teams > 2:
            continue  # fewer teams give the same patches
        # Cycles, as measured on an H100. A lone team cannot hide its own latency.
        load = max(ceil_div(columns * copies, limits.multiprocessors), ceil_div(columns, blocks), 1.5 * turns)
        cycles = ceil_div(stages, splits) * (load + 0.2 * turns) * (200 + 2.7 * block_rows) + 2500 * turns
        if splits > 1:
            cycles += 3000 + 20 * columns * rows * splits / limits.multiprocessors
        if best is None or cycles < best[0]:
            best = cycles, block_rows, teams, splits, blocks, min(blocks * copies, limits.multiprocessors)
    _, block_rows, teams, splits, blocks, grid = best
    slot_bytes = 2 * block_rows * STAGE + teams * TEAM_TILES * stage_bytes
    other_bytes = 128 + (splits == 1) * teams * block_rows * 2 * (TEAM_TILES * TILE + 8)  # barriers, and outputs
    depth = min(MOST_SLOTS, (limits.shared_bytes - other_bytes) // slot_bytes)
    return MatmulPlan(block_rows, blocks, 4 * teams, depth, splits, depth * slot_bytes + other_bytes, grid)


def plan_attention(limits: Limits, head_blocks: int) -> int:
    """The most blocks that share a context. The last to finish reads all their sums, so there must not be many."""
    return max(1, min(32, limits.multiprocessors // head_blocks))
