"""LFM2's gated short convolution."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.mixers.running import Place, run_mixer
from hf_exq.engine.model.parts import Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.context import Step
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import convolution
from hf_exq.ops.recurrence import StateShape, Window
from hf_exq.ops.rowwise import Norm


class ShortConvolution(NamedTuple):
    inputs: Projection  # It gives the input gates, the output gates, and then the values.
    taps: torch.Tensor  # [channels, 1, count]
    output: Projection

    @property
    def cached(self) -> StateShape:
        return StateShape((Window(len(self.taps), self.taps.shape[2]),))


def read_convolution(read: Reader, module: Any) -> ShortConvolution:
    read.require_mixer(module, "ShortConv")
    require_stock(filters := in_use(module.conv), "Conv1d")
    hidden, count = read.config.hidden_size, module.conv_kernel_size
    inputs = read.projection([module.in_proj], hidden, [3 * hidden])
    if count > convolution.MAX_TAPS or filters.bias is not None or inputs.parts[0].bias is not None:
        raise Unsupported(f"a short convolution has a bias, or more than {convolution.MAX_TAPS} taps")
    taps = read.parameter(filters.weight, (hidden, 1, count), "convolution")
    return ShortConvolution(inputs, taps, read.projection([module.out_proj], hidden, [hidden]))


@run_mixer.register
def _run(part: ShortConvolution, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return convolution.run(step.queue, project(step, part.inputs, x, norm), part.taps, *step.state_of(place.layer))
