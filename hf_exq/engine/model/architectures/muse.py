"""Muse Glimmer."""

import functools
from typing import Any

import torch

from hf_exq.engine.model.family import Family
from hf_exq.engine.model.parts import Block
from hf_exq.engine.model.reader import Reader
from hf_exq.ops.training.loss import LogitRule


@functools.cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Stands in for the weight of a norm that has none. Graphs hold its address, so it lives for good."""
    with torch.inference_mode(False):
        return torch.ones(size, dtype=dtype, device="cpu").to(device)


def glimmer(layer: Any, read: Reader) -> Block:
    """Gemma's four norms, head norms without weights, a gate on the attention's output, and no RoPE in some layers."""
    module = layer.self_attn
    window = read.window_by_layer_type(module)
    attention = read.attention(module, window, rotates=bool(read.config.layer_rope_theta[module.layer_idx]))
    heads = attention.heads
    ones, scale = _ones(heads.size, read.dtype, read.device), heads.score_scale * module.qk_scale_factor
    attention = attention._replace(
        heads=heads._replace(
            query_norm=ones, key_norm=ones, norm_eps=read.eps(module.qk_norm, has_weight=False), score_scale=scale
        ),
        gates=read.projection([module.gate_proj], read.config.hidden_size, [heads.query_width]),
    )
    centred = functools.partial(read.norm, role="CenteredRMSNorm", offset=1)
    return Block(
        centred(layer.input_layernorm),
        attention,
        centred(layer.pre_feedforward_layernorm),
        read.gated_mlp(layer.mlp),
        centred(layer.post_attention_layernorm),
        centred(layer.post_feedforward_layernorm),
    )


def _logit_rule(config: Any) -> LogitRule:
    text = config.get_text_config()
    return LogitRule(1 / text.output_multiplier, text.final_logit_softcapping)


FAMILIES = {
    "muse_glimmer": Family(
        "MuseGlimmer",
        glimmer,
        logit_rule=_logit_rule,
        placeholders=("image_token_id", "video_token_id"),
        padding_token=lambda config: 0,
        has_backward=False,
    )
}
