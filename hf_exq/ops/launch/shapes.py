"""Launch shapes, from a problem's size and the device's limits."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hf_exq.formats.packed import Encoding
from hf_exq.ops.launch.abi import CONSTANTS
from hf_exq.ops.layout import STAGE, TILE, Layout, ceil_div

NARROW_ROWS = CONSTANTS["NARROW_ROWS"]
NARROW_BATCH = CONSTANTS["NARROW_BATCH"]
HOPPER_BATCH = CONSTANTS["HOPPER_BATCH"]
CPU_BATCH_ROWS = 96  # the most rows that share one reading of an expert on the CPU
MOST_EXPERT_STEPS = 8  # The most steps of a warp. With more, the last blocks would run alone for long.
FEWEST_BLOCK_WARPS = 8  # Smaller blocks land unevenly on the multiprocessors.
WAVE_BLOCK_WARPS = 16  # Where blocks would be smaller, blocks of this size run in waves.
MOST_TILE_WARPS = 28  # This leaves room for the small kernel before the matmul.
RESIDENT_WARPS = 32  # warps that fit a multiprocessor at 64 registers a thread
SPARE_WARPS = 4
TILED_WARPS = 4
FEWEST_SPLIT_STAGES = 4
BLOCK_OVERHEAD_BYTES = 1024  # the shared memory that the driver takes from each block
NARROW_STATIC_BYTES = 128  # the shared memory that the narrow matmul declares itself
WARPGROUP_TILES = CONSTANTS["WARPGROUP_TILES"]
MOST_BUFFERS = CONSTANTS["RING_BUFFERS"]
MOST_SPLITS = 32  # The last split of a context to finish reads the sums of all.
RESIDENT_TILE_BLOCKS = 3


class DeviceLimits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block may have
    architecture: int
    hopper: bool  # whether the library has the wgmma matmul
    is_cpu: bool = False  # The CPU's kernels cut their own work, and ignore launch shapes.

    @classmethod
    def of_cpu(cls) -> "DeviceLimits":
        """No job is split for one multiprocessor, so results cannot depend on the number of threads."""
        return cls(1, 1 << 30, 0, False, True)

    def cublas_rows(self, layout: Layout) -> int:
        """Returns the row count from which dequantizing and calling cuBLAS is faster than our own matmul."""
        if self.is_cpu:
            return 1 << 31
        if self.hopper:
            return 1280 if layout.traits.has_table else 1 << 31  # Each row block decodes a table again.
        return 225 if self.architecture >= 90 else 769


class MatmulShape(NamedTuple):
    block_rows: int
    blocks: int  # blocks along the outputs
    warps: int
    depth: int  # stages in shared memory at once
    splits: int  # blocks along the inputs
    shared_bytes: int
    grid: int = 0  # the Hopper matmul's persistent blocks


def narrow_shape(
    limits: DeviceLimits, rows: int, tiles: int, layout: Layout, gated: bool, staged_bytes: int, is_adapted: bool
) -> tuple[MatmulShape, int]:
    """Returns the narrow matmul's shape, and how many of each tile's warps are spare for LoRA.

    A tile gets its share of the warps that a multiprocessor's registers and shared memory allow.
    """
    per_unit, steps = 2 if gated else 1, layout.steps
    warp_bytes = 4 * rows * TILE + CONSTANTS["PAIR_TABLE_BYTES"] * (layout.encoding == Encoding.TABLE)
    resident = CONSTANTS["NARROW_WARPS_120" if limits.architecture >= 120 else "NARROW_WARPS"] if rows <= 8 else 16
    resident = min(resident, (limits.shared_bytes - NARROW_STATIC_BYTES - staged_bytes) // warp_bytes)
    room = most = resident // (per_unit * ceil_div(tiles // per_unit, limits.multiprocessors))
    if rows <= 8:
        most = WAVE_BLOCK_WARPS // per_unit if per_unit * most < FEWEST_BLOCK_WARPS else min(most, MOST_TILE_WARPS)
    busy = ceil_div(steps, ceil_div(steps, max(most, 2)))  # Each gets a step, and all get about as many.
    spare = max(0, min(SPARE_WARPS, room - busy)) if is_adapted else 0
    warps = per_unit * (busy + spare)
    return MatmulShape(8 if rows <= 8 else 16, tiles >> gated, warps, 1, 1, warps * warp_bytes + staged_bytes), spare


def tiled_shape(
    limits: DeviceLimits, rows: int, tiles: int, stages: int, stage_bytes: int, other_bytes: int = BLOCK_OVERHEAD_BYTES
) -> MatmulShape:
    """Returns the tiled matmul's shape. It splits the inputs until the multiprocessors are full of blocks."""
    block_rows = 32 if rows <= 32 else 64
    buffer_bytes = 2 * block_rows * STAGE + TILED_WARPS * stage_bytes
    resident = max(1, min(4 if block_rows < 64 else 2, limits.shared_bytes // (2 * buffer_bytes + other_bytes)))
    depth = max(2, min(4, (limits.shared_bytes // resident - other_bytes) // buffer_bytes))
    fits = 2 * buffer_bytes + other_bytes - BLOCK_OVERHEAD_BYTES <= limits.shared_bytes
    warps = TILED_WARPS if fits else TILED_WARPS // 2
    buffer_bytes -= (TILED_WARPS - warps) * stage_bytes
    blocks = ceil_div(tiles, warps)
    splits = resident * limits.multiprocessors // (blocks * ceil_div(rows, block_rows))
    splits = max(1, min(splits, stages // FEWEST_SPLIT_STAGES))
    sums_bytes = 4 * block_rows * (warps * TILE + 4)
    return MatmulShape(block_rows, blocks, warps, depth, splits, max(depth * buffer_bytes, sums_bytes))


def dense_shape(limits: DeviceLimits, rows: int, outputs: int, stages: int) -> tuple[int, int]:
    """Returns a block's outputs and warps, for an unquantized weight. Wide blocks read the activations less often."""
    if rows > NARROW_ROWS and 2 * ceil_div(rows, 32) * ceil_div(outputs, TILE) > limits.multiprocessors:
        return TILE, 8
    blocks = ceil_div(rows, NARROW_ROWS) * ceil_div(outputs, 8)
    most = max(4, min(16, RESIDENT_WARPS // ceil_div(blocks, limits.multiprocessors)))  # All blocks then run at once.
    return 8, ceil_div(stages, ceil_div(stages, most))


def expert_batch_rows(limits: DeviceLimits, tokens: int, choices: int, experts: int) -> int:
    """Returns the rows in a batch. It is 1 if few experts are chosen twice, as sorting costs more than rereading."""
    if limits.is_cpu and tokens > 1:
        return CPU_BATCH_ROWS
    if tokens == 1 or 4 * choices <= experts:
        return 1
    if choices <= NARROW_BATCH * experts:
        return NARROW_BATCH
    return HOPPER_BATCH if limits.hopper else 32 if choices <= 32 * experts else 64


def expert_kernel(batch_rows: int) -> str:
    """Returns which of the experts' matmuls takes batches of this many rows."""
    return "narrow" if batch_rows <= NARROW_BATCH else "hopper" if batch_rows == HOPPER_BATCH else "tiled"


def expert_shape(limits: DeviceLimits, batch_rows: int, batches: int, layout: Layout, gated: bool) -> MatmulShape:
    per_unit, kernel = 1 + gated, expert_kernel(batch_rows)
    if kernel == "hopper":
        pairs = ceil_div(per_unit * layout.tiles, WARPGROUP_TILES)
        blocks = ceil_div(pairs, CONSTANTS["BATCH_WARPGROUPS"])
        warpgroups = max(2, ceil_div(pairs, blocks))
        depth, shared_bytes = _ring(limits, batch_rows, warpgroups, layout.stage_bytes, stages_outputs=True)
        grid = min(blocks * batches, limits.multiprocessors)
        return MatmulShape(batch_rows, blocks, 4 * warpgroups, depth, 1, shared_bytes, grid)
    if kernel == "tiled":  # A block also keeps a pointer to each of its rows.
        shape = tiled_shape(limits, batch_rows, 1, 1, layout.stage_bytes, BLOCK_OVERHEAD_BYTES + 8 * batch_rows)
        return shape._replace(blocks=ceil_div(per_unit * layout.tiles, shape.warps))
    steps = layout.steps
    most = RESIDENT_WARPS // (per_unit * ceil_div(batches * layout.tiles, limits.multiprocessors))
    most = min(max(most, ceil_div(steps, MOST_EXPERT_STEPS)), WAVE_BLOCK_WARPS // per_unit)
    unit_warps = per_unit * ceil_div(steps, ceil_div(steps, most))
    blocks = ceil_div(layout.tiles, max(1, FEWEST_BLOCK_WARPS // unit_warps))
    warps = unit_warps * ceil_div(layout.tiles, blocks)
    return MatmulShape(batch_rows, blocks, warps, 1, 1, 4 * batch_rows * warps * TILE)


class Cut(NamedTuple):
    """A way to divide a product into output tiles, for the Hopper matmul. A warpgroup takes two tiles of one."""

    cycles: float  # the estimated time of the busiest block
    block_rows: int
    warpgroups: int
    splits: int
    blocks: int
    output_tiles: int


def _cuts(multiprocessors: int, rows: int, tiles: int, stages: int) -> Iterator[Cut]:
    pairs = ceil_div(tiles, WARPGROUP_TILES)
    heights = (32,) if rows <= 32 else (64, 32) if rows <= 64 else (128, 64)
    for block_rows, warpgroups, splits in itertools.product(heights, (2, 3, 4), range(1, min(stages, 8) + 1)):
        copies = ceil_div(rows, block_rows) * splits  # how often the outputs are covered by output tiles
        turns = ceil_div(ceil_div(pairs, warpgroups) * copies, multiprocessors)
        if splits > 1 and turns > 1:
            continue
        blocks = min(pairs, turns * multiprocessors // copies)
        # A lone warpgroup cannot hide its latency, and takes as long as two.
        load = max(ceil_div(pairs * copies, multiprocessors), ceil_div(pairs, blocks), 2 * turns)
        # Fitted to an H100: a warpgroup's stage, an output tile's start and end, and the way through partial sums.
        cycles = ceil_div(stages, splits) * (load + turns / 5) * (125 + 3.5 * block_rows) + 2600 * turns
        cycles += (splits > 1) * (2200 + 25 * pairs * rows * splits / multiprocessors)
        yield Cut(cycles, block_rows, warpgroups, splits, blocks, blocks * copies)


def _ring(limits: DeviceLimits, rows: int, warpgroups: int, stage_bytes: int, stages_outputs: bool) -> tuple[int, int]:
    """Returns the depth of the deepest ring that fits the shared memory, and the block's bytes in all."""
    buffer_bytes = 2 * rows * STAGE + warpgroups * WARPGROUP_TILES * stage_bytes
    other_bytes = 16 * MOST_BUFFERS + stages_outputs * warpgroups * rows * 2 * (WARPGROUP_TILES * TILE + 8)
    depth = min(MOST_BUFFERS, (limits.shared_bytes - other_bytes) // buffer_bytes)
    return depth, depth * buffer_bytes + other_bytes


def hopper_shape(limits: DeviceLimits, rows: int, tiles: int, stages: int, stage_bytes: int) -> MatmulShape:
    """Returns the Hopper matmul's shape, from the cut that should end first."""
    _, block_rows, warpgroups, splits, blocks, output_tiles = min(_cuts(limits.multiprocessors, rows, tiles, stages))
    depth, shared_bytes = _ring(limits, block_rows, warpgroups, stage_bytes, stages_outputs=splits == 1)
    grid = min(output_tiles, limits.multiprocessors)
    return MatmulShape(block_rows, blocks, 4 * warpgroups, depth, splits, shared_bytes, grid)


def decode_splits(limits: DeviceLimits, head_blocks: int) -> int:
    """The most blocks that share a context."""
    return max(1, min(MOST_SPLITS, limits.multiprocessors // head_blocks))


def tile_blocks(limits: DeviceLimits, kv_heads: int) -> int:
    """How many query tiles, or splits of them, run at once."""
    return max(1, RESIDENT_TILE_BLOCKS * limits.multiprocessors // kv_heads)


def split_places(blocks: int, place_bytes: int, scratch_bytes: float) -> int:
    """How many splits of query tiles may leave partial sums. A graph rounds its scratch up to a power of two."""
    if scratch_bytes >= 2 * blocks * place_bytes:
        return blocks
    return max(1, int(scratch_bytes) // (2 * place_bytes))


def query_tile_buffers(limits: DeviceLimits, width: int) -> int:
    """How many buffers of keys and values fit beside the scores that a wide head's warps exchange."""
    keys, warps = CONSTANTS["QUERY_TILE_KEYS"], CONSTANTS["QUERY_TILE_WARPS"]
    room = limits.shared_bytes - 4 * 16 * keys * warps - 256
    return min(CONSTANTS["QUERY_TILE_BUFFERS"], room // (4 * keys * (width + 8)))


def scan_segment_blocks(limits: DeviceLimits, value_heads: int) -> int:
    """How many segments the delta net's scan takes at once. A head is four blocks, and six fit a multiprocessor."""
    return ceil_div(6 * limits.multiprocessors, 4 * value_heads)
