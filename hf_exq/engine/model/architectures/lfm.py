"""Liquid's LFM2 and LFM3: mostly gated short convolutions, and some attention."""

from typing import Any

import torch

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.mixers.convolution import read_convolution
from hf_exq.engine.model.mixtures import read_mixture, router_of
from hf_exq.engine.model.parts import Attention, Block, FeedForward, GatedMlp
from hf_exq.engine.model.reader import Reader
from hf_exq.nn.lora import in_use
from hf_exq.nn.stock import require_stock
from hf_exq.ops.experts.routing import Rule
from hf_exq.ops.rowwise import SILU


def _feed_forward(module: Any, read: Reader) -> FeedForward:
    if not hasattr(module, "experts"):
        require_stock(module, *read.family.named("MLP"))
        hidden, inner = read.config.hidden_size, in_use(module.w1).out_features
        gate_up = read.projection([module.w1, module.w3], hidden, [inner, inner])
        return GatedMlp(gate_up, read.projection([module.w2], inner, [hidden]), SILU)
    require_stock(module, *read.family.named("SparseMoeBlock"))
    router = router_of(read, module.gate)
    rule = Rule(router.top_k, bool(router.norm_topk_prob), sigmoid=True, weight_scale=router.routed_scaling_factor)
    if router.use_expert_bias:
        rule = rule._replace(preferences=read.exact(module.expert_bias, len(router.weight), "router's bias"))
    return read_mixture(read, module.gate, module.experts, rule)


def _block(layer: Any, read: Reader, attention: Attention | None) -> Block:
    mixer = attention or read_convolution(read, layer.conv)
    norms = read.norm(layer.operator_norm), read.norm(layer.ffn_norm)
    return Block(norms[0], mixer, norms[1], _feed_forward(layer.feed_forward, read))


def lfm2(layer: Any, read: Reader) -> Block:
    """LFM2, dense or with a sigmoid router."""
    return _block(layer, read, read.attention(layer.self_attn, head_norms=True) if layer.is_attention_layer else None)


def lfm3(layer: Any, read: Reader) -> Block:
    """LFM3: LFM2 with windows, a gate on each head, and norms after the branches."""
    attention = None
    if layer.is_attention_layer:
        attention = read.attention(module := layer.self_attn, read.window_by_layer_type(module), head_norms=True)
        if module.g_proj is not None:
            heads = attention.heads
            gates = read.projection([module.g_proj], read.config.hidden_size, [heads.query_heads], step=1)
            order = torch.arange(heads.query_width, dtype=torch.int32, device=read.device) // heads.size
            attention = attention._replace(gates=gates, gate_order=order)
    norms = layer.post_operator_norm, layer.post_ffn_norm
    first, second = (None if type(each) is torch.nn.Identity else read.norm(each) for each in norms)
    return _block(layer, read, attention)._replace(mixer_post_norm=first, feed_forward_post_norm=second)


_LFM3 = Family("Lfm3", lfm3, members={"norm": "embedding_norm"}, has_backward=False)
_NAMES = {"norm": "embedding_norm", "o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_NAMES |= {"rotary_emb": "pos_emb"}  # in the mixture of transformers 5.17
_LFM2 = _LFM3._replace(name="Lfm2", describe=lfm2, members=_NAMES)
FAMILIES = {"lfm2": _LFM2, "lfm2_moe": _LFM2._replace(name="Lfm2Moe"), "lfm3": _LFM3}
