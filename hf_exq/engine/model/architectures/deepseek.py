"""The DeepSeek families, which have latent attention and shared experts without a gate."""

from typing import Any

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.mixers.latent import read_latent_attention
from hf_exq.engine.model.mixtures import grouped_sigmoid_rule, read_mixture, router_of
from hf_exq.engine.model.parts import Block, Mixture
from hf_exq.engine.model.reader import Reader
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.experts.routing import Rule


def _softmax_rule(read: Reader, module: Any) -> Rule:
    router = router_of(read, module, "TopkRouter")
    rule = Rule(router.top_k, False, weight_scale=router.routed_scaling_factor)
    if router.topk_method == "group_limited_greedy":
        return rule._replace(groups=router.num_group, kept_groups=router.topk_group)
    if router.topk_method != "greedy":
        raise Unsupported(f"the router's topk_method is {router.topk_method!r}")
    return rule


def shared_mixture(read: Reader, mlp: Any, read_rule: Any = grouped_sigmoid_rule) -> Mixture | None:
    """Reads routed and shared experts. Returns None for a plain MLP."""
    if not hasattr(mlp, "experts"):
        return None
    require_stock(mlp, *read.family.named("MoE"))
    mixture = read_mixture(read, mlp.gate, mlp.experts, read_rule(read, mlp.gate))
    return mixture._replace(shared=read.gated_mlp(mlp.shared_experts))


def deepseek_v2(layer: Any, read: Reader) -> Block:
    """V2 and V2-Lite: a softmax router, and RoPE on adjacent pairs."""
    attention = read_latent_attention(read, layer.self_attn, reads_adjacent=True, writes_adjacent=True)
    return read.block(layer, attention, shared_mixture(read, layer.mlp, _softmax_rule))


def deepseek_v3(layer: Any, read: Reader) -> Block:
    """V3: a grouped sigmoid router, and RoPE that leaves a pair in the two halves, wherever it read it."""
    attention = read_latent_attention(read, layer.self_attn, bool(read.config.rope_interleave), writes_adjacent=False)
    return read.block(layer, attention, shared_mixture(read, layer.mlp))


FAMILIES = {
    "deepseek_v2": Family("DeepseekV2", deepseek_v2, classes={"MoE": "DeepseekV2Moe"}, has_backward=False),
    "deepseek_v3": Family("DeepseekV3", deepseek_v3, has_backward=False),
}
