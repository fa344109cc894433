"""The GLM-4 families."""

from typing import Any

from hf_exq.engine.model.architectures.deepseek import deepseek_v3, shared_mixture
from hf_exq.engine.model.family import Family
from hf_exq.engine.model.parts import Block
from hf_exq.engine.model.reader import Reader
from hf_exq.ops.attention.paged import Variant


def glm(layer: Any, read: Reader) -> Block:
    """GLM-4, as first released: a fused MLP, and RoPE on adjacent pairs in a part of each head."""
    return read.block(layer, read.attention(layer.self_attn, partial_rope=True, variant=Variant(adjacent=True)))


def glm4(layer: Any, read: Reader) -> Block:
    """GLM-4-0414: the first GLM-4, with a norm after each branch too."""
    return glm(layer, read)._replace(
        mixer_post_norm=read.norm(layer.post_self_attn_layernorm),
        feed_forward_post_norm=read.norm(layer.post_mlp_layernorm),
    )


def glm4_moe(layer: Any, read: Reader) -> Block:
    """GLM-4.5 and later: a grouped sigmoid router, and shared experts without a gate."""
    attention = read.attention(layer.self_attn, head_norms=layer.self_attn.use_qk_norm, partial_rope=True)
    return read.block(layer, attention, shared_mixture(read, layer.mlp))


FAMILIES = {
    "glm": Family("Glm", glm),
    "glm4": Family("Glm4", glm4),
    "glm4_moe": Family("Glm4Moe", glm4_moe),
    "glm4_moe_lite": Family("Glm4MoeLite", deepseek_v3, has_backward=False),
}
