"""Qwen2: each layer may have a window."""

from typing import Any

from hf_exq.engine.parts import Block
from hf_exq.engine.reader import Reader

NAME = "Qwen2"


def describe(layer: Any, read: Reader) -> Block:
    return Block(
        read.norm(layer.input_layernorm),
        read.attention(layer.self_attn, window=read.window_by_layer_type(layer.self_attn)),
        read.norm(layer.post_attention_layernorm),
        read.gated_mlp(layer.mlp),
    )
