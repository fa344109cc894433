"""Launch shapes, from a problem's size and the device's limits."""

from typing import NamedTuple

from hf_exq.ops.layout import STAGE, TILE, ceil_div

NARROW_ROWS = 8
FEWEST_BLOCK_WARPS = 8  # smaller blocks land unevenly on the multiprocessors
MOST_TILE_WARPS = 28  # which leaves room for the small kernel before it
TILED_WARPS = 4
FEWEST_SPLIT_STAGES = 4
BLOCK_OVERHEAD_BYTES = 1024  # of shared memory, for the driver


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may have
    architecture: int

    @property
    def cublas_rows(self) -> int:
        """From here on, dequantizing and calling cuBLAS wins. Only it reaches the newer cards' widest instructions."""
        return 225 if self.architecture >= 90 else 769


class MatmulPlan(NamedTuple):
    block_rows: int
    blocks: int  # along the outputs
    warps: int
    depth: int  # stages in shared memory at once
    splits: int  # blocks along the inputs
    shared_bytes: int


def plan_narrow(
    limits: Limits, rows: int, tiles: int, gated: bool, steps: int, staged_bytes: int, slices: int
) -> MatmulPlan:
    """Shares a multiprocessor's 32 warps among its tiles, so that all start at once where they can."""
    per_unit = 2 if gated else 1
    blocks = tiles // per_unit
    most = 32 // (per_unit * ceil_div(blocks, limits.multiprocessors))
    fewest = max(FEWEST_BLOCK_WARPS // per_unit, min(8, slices // 2))  # a tile's warps share LoRA's slices too
    most = min(MOST_TILE_WARPS, max(most, fewest))
    warps = per_unit * ceil_div(steps, ceil_div(steps, most))  # every warp has a step, and none waits for long
    return MatmulPlan(NARROW_ROWS, blocks, warps, 1, 1, 4 * rows * warps * TILE + staged_bytes)


def plan_tiled(limits: Limits, rows: int, tiles: int, stages: int, stage_bytes: int) -> MatmulPlan:
    """Splits the inputs until every multiprocessor has all the blocks that its registers allow."""
    block_rows = 16 if rows <= 16 else 32 if rows <= 32 else 64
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


def plan_attention(limits: Limits, head_blocks: int) -> int:
    """The most blocks that share a context. The last to finish reads all their sums, so there must not be many."""
    return max(1, min(32, limits.multiprocessors // head_blocks))
