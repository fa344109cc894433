"""IBM's Granite 4: Granite's factors around Mamba-2 or attention, and an MLP that may have routed experts beside it."""

from typing import Any

from hf_exq.engine.model.architectures import llama
from hf_exq.engine.model.mixers.mamba import read_mamba
from hf_exq.engine.model.mixtures import read_mixture, router_of
from hf_exq.engine.model.parts import Block, GatedMlp, Mixer, Mixture
from hf_exq.engine.model.reader import Reader
from hf_exq.nn.activation import activation_of
from hf_exq.nn.stock import require_stock
from hf_exq.ops.experts.routing import Rule


def _feed_forward(layer: Any, read: Reader) -> GatedMlp | Mixture:
    require_stock(module := layer.shared_mlp, *read.family.named("MLP"))
    mlp = read.fused_mlp(
        module.input_linear, module.output_linear, module.hidden_size, activation_of(module.activation)
    )
    if not layer.has_experts:
        return mlp
    require_stock(routed := layer.block_sparse_moe, *read.family.named("MoE"))
    rule = Rule(router_of(read, routed.router).top_k)
    return read_mixture(read, routed.router, routed.experts, rule)._replace(shared=mlp)


def granite4(layer: Any, read: Reader) -> Block:
    mixer: Mixer
    if layer.mamba is None:
        mixer = read.attention(layer.self_attn, rotates=read.rotary.exists)
    else:
        mixer = read_mamba(read, layer.mamba)
    return read.block(layer, mixer, _feed_forward(layer, read))._replace(branch_scale=float(layer.residual_multiplier))


FAMILIES = {
    "granitemoehybrid": llama.FAMILIES["granite"]._replace(
        name="GraniteMoeHybrid",
        describe=granite4,
        classes={"Mamba": "GraniteMoeHybridMambaLayer"},
        has_backward=False,
    )
}
