"""The gated delta net."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.mixers.running import Place, normed_once, run_mixer
from hf_exq.engine.model.parts import Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.context import Step
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops import delta, rowwise
from hf_exq.ops.recurrence import StateShape
from hf_exq.ops.rowwise import Norm


class DeltaNet(NamedTuple):
    inputs: Projection  # It gives the convolution's channels, then the output's gates.
    rates: Projection  # It gives beta's logits, then the decay's.
    rule: delta.DeltaRule
    output: Projection
    orders: tuple[torch.Tensor, ...] = ()  # column permutations for `inputs` and `rates`, if they are interleaved

    @property
    def cached(self) -> StateShape:
        return self.rule.heads.state


def read_delta_net(read: Reader, module: Any) -> DeltaNet:
    read.require_mixer(module, "GatedDeltaNet")
    convolution, norm, size = in_use(module.conv1d), in_use(module.norm), delta.HEAD_SIZE
    require_stock(convolution, "Conv1d")
    require_stock(norm, *read.family.named("RMSNormGated"))
    heads = delta.DeltaHeads(module.num_k_heads, module.num_v_heads)
    if (module.head_k_dim, module.head_v_dim, module.conv_kernel_size) != (size, size, delta.TAPS):
        raise Unsupported(f"only delta nets with heads of {size} and a convolution of {delta.TAPS} are fused")
    gate = getattr(norm, "activation", "silu")
    if {module.activation, "silu" if gate == "sigmoid" else gate} - {"silu", "swish"} or convolution.bias is not None:
        raise Unsupported("a delta net has a bias, or another activation than SiLU")
    hidden, count = read.config.hidden_size, heads.value_heads
    rule = delta.DeltaRule(
        heads,
        read.parameter(convolution.weight, (heads.channels, 1, delta.TAPS), "convolution"),
        read.exact(module.A_log, count, "decay"),
        read.exact(module.dt_bias, count, "decay"),
        Norm(read.vector(norm.weight, size, "norm"), norm.variance_epsilon),
        gate == "sigmoid",
    )
    if hasattr(module, "in_proj_qkvz"):
        return DeltaNet(
            read.projection([module.in_proj_qkvz], hidden, [heads.channels + count * size]),
            read.projection([module.in_proj_ba], hidden, [2 * count]),
            rule,
            read.projection([module.out_proj], count * size, [hidden]),
            heads.orders_from_groups(read.device),
        )
    return DeltaNet(
        read.projection([module.in_proj_qkv, module.in_proj_z], hidden, [heads.channels, count * size]),
        read.projection([module.in_proj_b, module.in_proj_a], hidden, [count, count]),
        rule,
        read.projection([module.out_proj], count * size, [hidden]),
    )


@run_mixer.register
def _run(net: DeltaNet, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    x, norm = normed_once(step, x, norm)
    rates = project(step, net.rates, x, norm)  # It goes first, so the large weights load while it runs.
    projected = [project(step, net.inputs, x, norm), rates]
    for index, order in enumerate(net.orders):
        projected[index] = rowwise.gather(step.queue, projected[index], len(order), order, None)
    return delta.run(step.queue, projected[0], projected[1], net.rule, *step.state_of(place.layer), step.decodes)
