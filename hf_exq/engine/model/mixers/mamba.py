"""Mamba-2."""

import math
from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.mixers.running import Place, run_mixer
from hf_exq.engine.model.parts import Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.context import Step
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import mamba
from hf_exq.ops.recurrence import StateShape
from hf_exq.ops.rowwise import Norm


class Mamba(NamedTuple):
    inputs: Projection  # It gives the output's gates, the convolution's channels, and then the times' logits.
    rule: mamba.MambaRule
    output: Projection

    @property
    def cached(self) -> StateShape:
        return self.rule.heads.state


def _heads(module: Any) -> mamba.MambaHeads:
    heads = mamba.MambaHeads(module.num_heads, module.head_dim, module.n_groups)
    if (module.ssm_state_size, module.conv_kernel_size) != (mamba.KEY_SIZE, mamba.TAPS):
        raise Unsupported(f"only Mamba with a state of {mamba.KEY_SIZE} and a convolution of {mamba.TAPS} is fused")
    is_whole = not (heads.heads % 4 or heads.heads % heads.groups or heads.size % mamba.HEAD_STEP)
    if not is_whole or heads.values // heads.groups % mamba.GROUP_STEP:
        raise Unsupported(f"a Mamba layer has {heads.heads} heads of {heads.size}, in {heads.groups} groups")
    return heads


def read_mamba(read: Reader, module: Any) -> Mamba:
    read.require_mixer(module, "Mamba")
    heads, convolution, norm = _heads(module), in_use(module.conv1d), in_use(module.norm)
    require_stock(convolution, "Conv1d")
    require_stock(norm, *read.family.named("RMSNormGated"), "Zamba2RMSNormGated")  # Nemotron's, in transformers 5.17
    norm_size = getattr(norm, "group_size", heads.values)  # There, Granite's has no groups.
    if norm_size % 4 or heads.values % norm_size or norm_size > mamba.MAX_NORM:
        raise Unsupported(f"a Mamba layer normalises {norm_size} of its {heads.values} values together")
    inputs = read.projection([module.in_proj], read.config.hidden_size, [heads.projected], step=4)
    if module.activation not in ("silu", "swish") or inputs.parts[0].bias is not None:
        raise Unsupported("a Mamba layer has a bias on its inputs, or another activation than SiLU")
    rule = mamba.MambaRule(
        heads,
        read.parameter(convolution.weight, (heads.channels, 1, mamba.TAPS), "convolution"),
        read.exact(module.A_log, heads.heads, "decay"),
        read.exact(module.dt_bias, heads.heads, "decay"),
        read.exact(module.D, heads.heads, "Mamba layer's D"),
        Norm(read.vector(norm.weight, heads.values, "norm"), norm.variance_epsilon),
        None if convolution.bias is None else read.vector(convolution.bias, heads.channels, "bias"),
        heads.values // norm_size,
        *map(float, module.time_step_limit or (0, math.inf)),
    )
    return Mamba(inputs, rule, read.projection([module.out_proj], heads.values, [read.config.hidden_size]))


@run_mixer.register
def _run(part: Mamba, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    projected = project(step, part.inputs, x, norm)
    return mamba.run(step.queue, projected, part.rule, *step.state_of(place.layer), step.decodes)
