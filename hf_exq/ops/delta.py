"""The gated delta net's kernels, from its projections to its gated norm."""

from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import scan_segment_blocks
from hf_exq.ops.recurrence import States, StateShape, Window
from hf_exq.ops.rowwise import Norm

HEAD_SIZE = abi.CONSTANTS["DELTA_HEAD_SIZE"]
TAPS = abi.CONSTANTS["DELTA_TAPS"]


class DeltaHeads(NamedTuple):
    key_heads: int
    value_heads: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * HEAD_SIZE

    @property
    def state(self) -> StateShape:
        return StateShape((Window(self.channels, TAPS),), (self.value_heads, HEAD_SIZE, HEAD_SIZE), transposed=True)

    def orders_from_groups(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Returns the column orders of the input and rate projections, if they group their outputs by key head."""
        group = self.value_heads // self.key_heads

        def order(*widths: int) -> torch.Tensor:
            columns = torch.arange(self.key_heads * sum(widths), dtype=torch.int32, device=device)
            return torch.cat([each.flatten() for each in columns.view(self.key_heads, -1).split(widths, dim=1)])

        return order(HEAD_SIZE, HEAD_SIZE, group * HEAD_SIZE, group * HEAD_SIZE), order(group, group)


class DeltaRule(NamedTuple):
    heads: DeltaHeads
    taps: torch.Tensor
    decay_log: torch.Tensor  # may be fp32, as may `decay_bias`
    decay_bias: torch.Tensor
    norm: Norm
    sigmoid_gate: bool = False  # whether the output's gate is a sigmoid, and not SiLU


def scan_scratch(queue: Queue, rows: int, heads: DeltaHeads) -> torch.Tensor:
    return queue.empty((rows, heads.channels + 4 * heads.value_heads), torch.float32)


def describe(
    queue: Queue,
    projected: torch.Tensor,
    rates: torch.Tensor,
    rule: DeltaRule,
    states: States,
    mixed: torch.Tensor | None,
    out: torch.Tensor | None,
) -> Any:
    rows, heads = len(projected), rule.heads
    return abi.Delta(
        projected=projected.data_ptr(),
        rates=rates.data_ptr(),
        taps=rule.taps.data_ptr(),
        decay_log=rule.decay_log.data_ptr(),
        decay_bias=rule.decay_bias.data_ptr(),
        norm=rule.norm.weight.data_ptr(),
        tokens=states.tokens,
        segments=states.segments,
        mixed=abi.address(mixed),
        out=abi.address(out),
        rows=rows,
        key_heads=heads.key_heads,
        value_heads=heads.value_heads,
        dtype=abi.DTYPE_CODES[projected.dtype],
        decay_log_dtype=abi.DTYPE_CODES[rule.decay_log.dtype],
        decay_bias_dtype=abi.DTYPE_CODES[rule.decay_bias.dtype],
        segment_blocks=min(rows, scan_segment_blocks(queue.library.limits, heads.value_heads)),
        norm_eps=rule.norm.eps,
        sigmoid_gate=rule.sigmoid_gate,
    )


def run(
    queue: Queue,
    projected: torch.Tensor,
    rates: torch.Tensor,
    rule: DeltaRule,
    states: States,
    offset: int,
    decodes: bool,
) -> torch.Tensor:
    """Runs a layer whose state is at byte `offset`. `decodes` says that each row is its sequence's one new token."""
    out = queue.empty((len(projected), rule.heads.value_heads * HEAD_SIZE), projected.dtype)
    mixed = None if decodes else scan_scratch(queue, len(projected), rule.heads)
    arguments = describe(queue, projected, rates, rule, states, mixed, out)
    arguments.offset = offset
    queue.run("exq_delta_decode" if decodes else "exq_delta_scan", arguments)
    return out
