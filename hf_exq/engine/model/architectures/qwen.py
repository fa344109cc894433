"""The Qwen families, with their mixtures of experts and their vision models."""

from typing import Any

import torch

from hf_exq.engine.model.family import Arguments, Family
from hf_exq.engine.model.mixers.delta import read_delta_net
from hf_exq.engine.model.mixtures import sparse_block
from hf_exq.engine.model.parts import Block
from hf_exq.engine.model.reader import Reader
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention.paged import Variant


def qwen2(layer: Any, read: Reader) -> Block:
    """Qwen2, in which each layer may have a window. The VL models differ only in their rotary embedding."""
    return read.block(layer, read.attention(layer.self_attn, read.window_by_layer_type(layer.self_attn)))


def qwen2_moe(layer: Any, read: Reader) -> Block:
    """Qwen2-MoE: Qwen2 with a mixture of experts and a shared expert."""
    attention = read.attention(layer.self_attn, read.window_by_layer_type(layer.self_attn))
    return read.block(layer, attention, sparse_block(read, layer.mlp))


def qwen3(layer: Any, read: Reader) -> Block:
    """Qwen3: Qwen2 with a norm on each query and key head."""
    window = read.window_by_layer_type(layer.self_attn)
    return read.block(layer, read.attention(layer.self_attn, window, head_norms=True))


def qwen3_moe(layer: Any, read: Reader) -> Block:
    """Qwen3-MoE: Qwen3 with a mixture of experts, and one window for all layers."""
    attention = read.attention(layer.self_attn, read.config.sliding_window, head_norms=True)
    return read.block(layer, attention, sparse_block(read, layer.mlp))


def qwen3_vl(layer: Any, read: Reader) -> Block:
    """Qwen3-VL: Qwen3 without windows, and with vision features added to the outputs of its first layers."""
    return read.block(layer, read.attention(layer.self_attn, head_norms=True), sparse_block(read, layer.mlp))


def _first_input(body: Any, embedded: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    features = arguments.get("deepstack_visual_embeds")
    if features is None or not len(features):
        return embedded
    if arguments.get("output_hidden_states"):
        raise Unsupported("hidden states were asked for, with an image")
    size = embedded.shape[2]
    wide = torch.nn.functional.pad(embedded, (0, size * len(features)))
    wide[..., size:][arguments["visual_pos_masks"].to(wide.device)] = torch.cat(list(features), dim=1).to(wide)
    return wide


def qwen3_5(layer: Any, read: Reader) -> Block:
    """Qwen3-Next, 3.5 and 3.6: mostly gated delta nets, and attention with gated outputs and partial RoPE."""
    if hasattr(layer, "linear_attn"):
        return read.block(layer, read_delta_net(read, layer.linear_attn), sparse_block(read, layer.mlp))
    attention = read.attention(layer.self_attn, head_norms=True, partial_rope=True, variant=Variant(gated=True))
    return read.block(layer, attention, sparse_block(read, layer.mlp))


_VISION_ARGUMENTS = frozenset({"visual_pos_masks", "deepstack_visual_embeds"})
FAMILIES = {
    "qwen2": Family("Qwen2", qwen2),
    "qwen2_moe": Family("Qwen2Moe", qwen2_moe),
    "qwen2_vl": Family("Qwen2VL", qwen2, classes={"MLP": "Qwen2MLP"}),
    "qwen2_5_vl": Family("Qwen2_5_VL", qwen2, classes={"MLP": "Qwen2MLP"}),
    "qwen3": Family("Qwen3", qwen3),
    "qwen3_moe": Family("Qwen3Moe", qwen3_moe),
    "qwen3_vl": Family("Qwen3VL", qwen3_vl, first_input=_first_input, arguments=_VISION_ARGUMENTS),
    "qwen3_vl_moe": Family("Qwen3VLMoe", qwen3_vl, first_input=_first_input, arguments=_VISION_ARGUMENTS),
    "qwen3_5": Family("Qwen3_5", qwen3_5, norm_offset=1),
    "qwen3_5_moe": Family("Qwen3_5Moe", qwen3_5, norm_offset=1),
    "qwen3_next": Family("Qwen3Next", qwen3_5, norm_offset=1),
}
