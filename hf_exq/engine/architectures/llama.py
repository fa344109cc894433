"""Llama."""

from typing import Any

from hf_exq.engine.parts import Block
from hf_exq.engine.reader import Reader

NAME = "Llama"


def describe(layer: Any, read: Reader) -> Block:
    return Block(
        read.norm(layer.input_layernorm),
        read.attention(layer.self_attn),
        read.norm(layer.post_attention_layernorm),
        read.gated_mlp(layer.mlp),
    )
