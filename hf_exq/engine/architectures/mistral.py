"""Mistral: all layers have the same window, or none."""

from typing import Any

from hf_exq.engine.family import Family
from hf_exq.engine.parts import Block
from hf_exq.engine.reader import Reader


def describe(layer: Any, read: Reader) -> Block:
    return read.block(layer, read.attention(layer.self_attn, read.config.sliding_window))


FAMILY = Family("Mistral", describe)
