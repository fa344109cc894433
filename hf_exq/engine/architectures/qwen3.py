"""Qwen3: Qwen2 with a norm on each query and key head."""

from typing import Any

from hf_exq.engine.parts import Block
from hf_exq.engine.reader import Reader

NAME = "Qwen3"


def describe(layer: Any, read: Reader) -> Block:
    return Block(
        read.norm(layer.input_layernorm),
        read.attention(layer.self_attn, window=read.window_by_layer_type(layer.self_attn), head_norms=True),
        read.norm(layer.post_attention_layernorm),
        read.gated_mlp(layer.mlp),
    )
