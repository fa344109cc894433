"""Launch shapes, from a problem's size and the device's limits."""

from typing import NamedTuple

from hf_exq.ops.layout import STAGE, TILE, ceil_div

NARROW_ROWS = 8
FEW_WARPS = 32
MANY_WARPS = 16
GATED_WARPS = 16
TILED_WARPS = 8
TILED_DEPTH = 4
TILED_FILL = 1.0
FEWEST_SPLIT_STAGES = 4
RESERVED_SHARED_BYTES = 2560  # a block's static shared memory and the driver's share


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one block may have
    architecture: int

    @property
    def whole_block_bytes(self) -> int:
        return self.shared_bytes - RESERVED_SHARED_BYTES

    @property
    def overlapping_block_bytes(self) -> int:
        """Where kernels overlap, a block leaves half of its multiprocessor to the next kernel."""
        return self.shared_bytes // 2 - RESERVED_SHARED_BYTES if self.architecture >= 90 else self.whole_block_bytes

    @property
    def cublas_rows(self) -> int:
        """From here on, dequantizing and calling cuBLAS wins. Only it reaches the newer cards' widest instructions."""
        return 321 if self.architecture >= 90 else 769


class MatmulPlan(NamedTuple):
    block_rows: int
    blocks: int  # along the outputs
    warps: int
    depth: int  # stages in shared memory at once
    splits: int  # blocks along the inputs
    shared_bytes: int


def plan_narrow(limits: Limits, rows: int, tiles: int, gated: bool, steps: int, staged_bytes: int) -> MatmulPlan:
    """Few blocks fill a multiprocessor each. Many take half of one, so that one's start covers another's end."""
    per_unit = 2 if gated else 1
    blocks = tiles // per_unit
    most = (FEW_WARPS if blocks <= limits.multiprocessors else GATED_WARPS if gated else MANY_WARPS) // per_unit
    tile_warps = ceil_div(steps, ceil_div(steps, most))
    warps = per_unit * max(tile_warps, ceil_div(rows, per_unit))  # each row's outputs take a warp
    return MatmulPlan(NARROW_ROWS, blocks, warps, 1, 1, 4 * warps * rows * TILE + staged_bytes)


def plan_tiled(limits: Limits, rows: int, tiles: int, stages: int, stage_bytes: int) -> MatmulPlan:
    block_rows = 16 if rows <= 16 else 32 if rows <= 32 else 64

    def slot_bytes(warps: int) -> int:
        return 2 * block_rows * STAGE + warps * stage_bytes

    warps = TILED_WARPS
    while warps > 2 and (warps >= 2 * tiles or 2 * slot_bytes(warps) > limits.whole_block_bytes):
        warps //= 2
    budget = limits.overlapping_block_bytes if block_rows < 64 or warps < 8 else limits.whole_block_bytes
    depth = max(2, min(TILED_DEPTH, budget // slot_bytes(warps)))
    blocks = ceil_div(tiles, warps)
    splits = int(TILED_FILL * limits.multiprocessors * 8 / warps) // (blocks * ceil_div(rows, block_rows))
    splits = max(1, min(splits, stages // FEWEST_SPLIT_STAGES))
    sums_bytes = 4 * block_rows * (warps * TILE + 4)
    return MatmulPlan(block_rows, blocks, warps, depth, splits, max(depth * slot_bytes(warps), sums_bytes))


SPLIT_TOKENS = 256
ATTENTION_FILL = 1.0


def plan_attention(limits: Limits, head_blocks: int) -> tuple[int, int]:
    """The most blocks that share a context, and the fewest tokens worth a block."""
    return max(1, min(32, int(ATTENTION_FILL * limits.multiprocessors) // head_blocks)), SPLIT_TOKENS
