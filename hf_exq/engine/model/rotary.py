"""Reads the tables of RoPE frequencies that a model's layers use from its rotary embedding module."""

import weakref
from typing import Any

import torch

from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention.paged import MAX_HEAD_SIZE, SPATIAL_PAIRS

MAX_TABLES = 3
NO_ROTATION = "none"  # the layer type of layers without RoPE


class Rotary:
    def __init__(self, module: Any) -> None:
        self._module = module and weakref.proxy(module)  # None if the model has no RoPE
        self._layer_types: list[str] = []  # one for each table; "" if all layers share one
        self.exists, self.has_axes = module is not None, hasattr(module, "mrope_section")

    def _get(self, layer_type: str, name: str) -> Any:
        return getattr(self._module, f"{layer_type}_{name}" if layer_type else name)

    def table(self, layer_type: str) -> tuple[int, int]:
        """Returns the index of that layer type's table, and how many pairs it rotates (0 for NO_ROTATION)."""
        if layer_type != NO_ROTATION and not isinstance(self._module.rope_type, dict):
            layer_type = ""
        if layer_type not in self._layer_types:
            self._layer_types.append(layer_type)
        if len(self._layer_types) > MAX_TABLES:
            raise Unsupported(f"the layers use more than {MAX_TABLES} rotary embeddings")
        pairs = 0 if layer_type == NO_ROTATION else self._get(layer_type, "inv_freq").numel()
        return self._layer_types.index(layer_type), pairs

    def axes(self, pairs: int) -> tuple[int, int]:
        """Returns two bit masks: the pairs that a token's height rotates, and those that its width rotates."""
        if not self.has_axes:
            return 0, 0
        if pairs > SPATIAL_PAIRS:
            raise Unsupported(f"multimodal RoPE rotates more than {SPATIAL_PAIRS} pairs")
        numbers = torch.arange(3, device="cpu").view(3, 1, 1, 1).repeat(1, 1, 1, pairs)
        by_pair = self._module.recomposition_frequencies(numbers).flatten()[:pairs].tolist()
        height, width = (sum(1 << pair for pair, own in enumerate(by_pair) if own == axis) for axis in (1, 2))
        return height, width

    def _steady_length(self, layer_type: str) -> float:
        if layer_type == NO_ROTATION:
            return torch.inf
        kind, settings = self._module.rope_type, self._module.config.rope_parameters
        kind, settings = (kind[layer_type], settings[layer_type]) if layer_type else (kind, settings)
        if "dynamic" in kind:
            return self._module.original_max_seq_len
        return settings["original_max_position_embeddings"] if kind == "longrope" else torch.inf

    def steady_length(self) -> float:
        """Returns the position at which dynamic RoPE or LongRoPE changes its frequencies."""
        return min(map(self._steady_length, self._layer_types))

    def adapt(self, like: torch.Tensor, last_position: int) -> None:
        positions = torch.full((3, 1, 1) if self.has_axes else (1, 1), last_position, device=like.device)
        for layer_type in self._layer_types:
            if self._steady_length(layer_type) != torch.inf:
                self._module(like, positions, *([layer_type] if layer_type else ()))

    def tables(self, device: torch.device) -> list[tuple[torch.Tensor, float]]:
        return [
            (_zeros(device), 1.0)
            if each == NO_ROTATION
            else (self._get(each, "inv_freq"), self._get(each, "attention_scaling"))
            for each in self._layer_types
        ]


def _zeros(device: torch.device) -> torch.Tensor:
    return torch.zeros(MAX_HEAD_SIZE // 2, device=device)
