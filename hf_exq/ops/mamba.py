"""Mamba-2's kernels, from its projection to its gated norm. csrc/mamba/exq_mamba.h has the formulas."""

import math
from typing import NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.recurrence import States, StateShape, Window
from hf_exq.ops.rowwise import Norm

KEY_SIZE, TAPS, HEAD_STEP, GROUP_STEP, MAX_NORM = (
    abi.CONSTANTS[f"MAMBA_{name}"] for name in ("KEY_SIZE", "TAPS", "HEAD_STEP", "GROUP_STEP", "MAX_NORM")
)
# The scan's blocks for each multiprocessor. With more, a lone prompt's blocks land unevenly, and take a third longer.
_RESIDENT_BLOCKS = 2


class MambaHeads(NamedTuple):
    heads: int
    size: int
    groups: int

    @property
    def values(self) -> int:
        return self.heads * self.size

    @property
    def channels(self) -> int:
        return self.values + 2 * self.groups * KEY_SIZE

    @property
    def projected(self) -> int:
        return self.values + self.channels + self.heads

    @property
    def state(self) -> StateShape:
        return StateShape((Window(self.channels, TAPS),), (self.heads, self.size, KEY_SIZE))


class MambaRule(NamedTuple):
    heads: MambaHeads
    taps: torch.Tensor
    decay_log: torch.Tensor  # may be fp32, as may the next two
    time_bias: torch.Tensor
    skip: torch.Tensor
    norm: Norm
    bias: torch.Tensor | None = None  # the convolution's
    norm_groups: int = 1
    least_time: float = 0.0
    most_time: float = math.inf


def run(
    queue: Queue, projected: torch.Tensor, rule: MambaRule, states: States, offset: int, decodes: bool
) -> torch.Tensor:
    """Runs a layer whose state is at byte `offset`. `decodes` says that each row is its sequence's one new token."""
    rows, heads = len(projected), rule.heads
    out = queue.empty((rows, heads.values), projected.dtype)
    mixed = queue.empty((rows, heads.channels + 4 * heads.heads), torch.float32)
    by_head = {"decay_log": rule.decay_log, "time_bias": rule.time_bias, "skip": rule.skip}
    others = {"projected": projected, "taps": rule.taps, "bias": rule.bias, "mixed": mixed, "out": out}
    resident = _RESIDENT_BLOCKS * queue.library.limits.multiprocessors
    arguments = abi.Mamba(
        **{name: abi.address(tensor) for name, tensor in (by_head | others).items()},
        **{f"{name}_dtype": abi.DTYPE_CODES[tensor.dtype] for name, tensor in by_head.items()},
        norm=rule.norm.weight.data_ptr(),
        tokens=states.tokens,
        segments=states.segments,
        offset=offset,
        rows=rows,
        heads=heads.heads,
        head_size=heads.size,
        groups=heads.groups,
        dtype=abi.DTYPE_CODES[projected.dtype],
        segment_blocks=min(rows, max(1, resident * GROUP_STEP // heads.values)),
        norm_size=heads.values // rule.norm_groups,
        norm_eps=rule.norm.eps,
        least_time=rule.least_time,
        most_time=rule.most_time,
    )
    queue.run("exq_mamba_decode" if decodes else "exq_mamba_scan", arguments)
    return out
