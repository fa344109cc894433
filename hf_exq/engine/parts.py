"""The parts that a model family is described in. Each adds its output to the residual stream."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hf_exq.engine.projection import Projection
from hf_exq.engine.step import Step
from hf_exq.ops.attention import Heads
from hf_exq.ops.rowwise import Norm


class Attention(NamedTuple):
    qkv: Projection
    heads: Heads
    output: Projection

    def run(
        self, step: Step, layer: int, hidden: torch.Tensor, norm: Norm, upcoming: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        attended = step.attend(layer, self.qkv.run(step, hidden, norm), self.heads, upcoming)
        return self.output.run(step, attended, residual=hidden)


class GatedMlp(NamedTuple):
    """down(silu(gate) * up)"""

    gate_up: Projection
    down: Projection

    @property
    def first_weights(self) -> list[torch.Tensor]:
        return [part.weight.records for part in self.gate_up.parts]

    def run(self, step: Step, hidden: torch.Tensor, norm: Norm) -> torch.Tensor:
        return self.down.run(step, self.gate_up.run(step, hidden, norm, gated=True), residual=hidden)


class Block(NamedTuple):
    mixer_norm: Norm
    mixer: Attention
    feed_forward_norm: Norm
    feed_forward: GatedMlp

    def mix(self, step: Step, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        """`hidden` is [rows, size]."""
        return self.mixer.run(step, layer, hidden, self.mixer_norm, self.feed_forward.first_weights)

    def feed(self, step: Step, hidden: torch.Tensor) -> torch.Tensor:
        return self.feed_forward.run(step, hidden, self.feed_forward_norm)
