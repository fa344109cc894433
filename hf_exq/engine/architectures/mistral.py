"""Mistral: all layers have the same window, or none."""

from typing import Any

from hf_exq.engine.parts import Block
from hf_exq.engine.reader import Reader

NAME = "Mistral"


def describe(layer: Any, read: Reader) -> Block:
    return Block(
        read.norm(layer.input_layernorm),
        read.attention(layer.self_attn, window=read.config.sliding_window),
        read.norm(layer.post_attention_layernorm),
        read.gated_mlp(layer.mlp),
    )
