"""Builds the entries of a family's table of tensors, from the parts that decoders share."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch

from hf_exq.formats.gguf.families.entry import Change, Entry, Kind, Order
from hf_exq.formats.gguf.families.settings import head_size


def indices(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)


def swapped(outer: int, first: int, second: int, inner: int = 1) -> Order:
    """The order of rows that are [outer, first, second, inner] in the file, and have the middle two swapped in ours."""
    return lambda: indices(outer, first, second, inner).transpose(1, 2).flatten()


class Tensors:
    """The entries of one layer, or with no index, of the model around its layers.

    Each method takes transformers' name first, then the file's.
    """

    def __init__(self, config: Any, index: int | None, stored: Container[str] | None, norm_change: Change | None):
        self.config, self.index, self.width = config, index or 0, config.hidden_size
        self.entries: list[Entry] = []
        self._own, self._theirs = ("", "") if index is None else (f"model.layers.{index}.", f"blk.{index}.")
        self._stored, self._norm_change = stored, norm_change

    def has(self, name: str, by_default: bool = False) -> bool:
        """Whether the file has a tensor that converters may or may not write."""
        return by_default if self._stored is None else self._theirs + name in self._stored

    def add(
        self, parameter: str, kind: Kind, parts: dict[str, tuple[int, ...]], cls: type[Entry] = Entry, **more: Any
    ) -> None:
        parts = {self._theirs + name: shape for name, shape in parts.items()}
        self.entries.append(cls(self._own + parameter, kind, parts, **more))

    def vector(self, parameter: str, name: str, size: int, **more: Any) -> None:
        self.add(parameter, Kind.VECTOR, {name: (size,)}, **more)

    def norm(self, module: str, name: str, size: int | None = None) -> None:
        self.vector(f"{module}.weight", f"{name}.weight", size or self.width, change=self._norm_change)

    def norms(self, **names: str) -> None:
        for module, name in names.items():
            self.norm(module, name)

    def linear(
        self,
        module: str,
        outputs: dict[str, int],
        width: int,
        bias: bool = False,
        rows: Order | None = None,
        inputs: Order | None = None,
    ) -> None:
        """`outputs` has the count of rows of each tensor that the layer joins."""
        parts = {f"{name}.weight": (count, width) for name, count in outputs.items()}
        self.add(f"{module}.weight", Kind.LINEAR, dict(parts), rows=rows, inputs=inputs)
        if bias:
            self.add(f"{module}.bias", Kind.VECTOR, {f"{name}.bias": (n,) for name, n in outputs.items()}, rows=rows)

    def fusable(
        self, fused: str, layers: Sequence[tuple[str, str, int, Order | None]], width: int, bias: bool = False
    ) -> None:
        """Adds layers that some converters join as `fused`. Each has its two names, its outputs and their order."""
        total, start = sum(count for _, _, count, _ in layers), 0
        for module, name, count, rows in layers:
            if self.has(f"{fused}.weight"):
                self.linear(module, {fused: total}, width, bias, functools.partial(_from_row, start, count, rows))
            else:
                self.linear(module, {name: count}, width, bias, rows)
            start += count

    def convolution(self, module: str, name: str, channels: int, taps: int, rows: Order | None = None) -> None:
        self.add(f"{module}.weight", Kind.MATRIX, {f"{name}.weight": (channels, taps)}, rows=rows, unit_axis=1)

    def attention(
        self,
        bias: bool = False,
        output_bias: bool = False,
        paired: bool = False,
        gated: bool = False,
        output: str = "o_proj",
        module: str = "self_attn",
    ) -> None:
        """With `paired`, the file has the two rows that RoPE rotates together side by side."""
        size, heads, shared = head_size(self.config), self.config.num_attention_heads, self.config.num_key_value_heads
        counts = {"q": heads * (2 if gated else 1), "k": shared, "v": shared}
        layers = []
        for letter, count in counts.items():
            rows = swapped(count, size // 2, 2) if paired and letter != "v" else None
            layers.append((f"{module}.{letter}_proj", f"attn_{letter}", count * size, rows))
        self.fusable("attn_qkv", layers, self.width, bias)
        self.linear(f"{module}.{output}", {"attn_output": self.width}, heads * size, output_bias)

    def head_norms(self) -> None:
        for letter in "qk":
            self.norm(f"self_attn.{letter}_norm", f"attn_{letter}_norm", head_size(self.config))

    def mlp(self, size: int | None = None, bias: bool = False, module: str = "mlp", suffix: str = "") -> None:
        size = size or self.config.intermediate_size
        self.linear(f"{module}.gate_proj", {f"ffn_gate{suffix}": size}, self.width, bias)
        self.linear(f"{module}.up_proj", {f"ffn_up{suffix}": size}, self.width, bias)
        self.linear(f"{module}.down_proj", {f"ffn_down{suffix}": self.width}, size, bias)

    def fused_mlp(self) -> None:
        self.linear("mlp.gate_up_proj", {"ffn_up": 2 * self.config.intermediate_size}, self.width)
        self.linear("mlp.down_proj", {"ffn_down": self.width}, self.config.intermediate_size)

    def router(self, count: int, module: str = "mlp.gate") -> None:
        self.add(f"{module}.weight", Kind.MATRIX, {"ffn_gate_inp.weight": (count, self.width)})

    def experts(self, count: int, size: int, module: str = "mlp.experts", fused: bool = False) -> None:
        first: dict[str, tuple[int, ...]] = {f"ffn_{n}_exps.weight": (count, size, self.width) for n in ("gate", "up")}
        if self.has("ffn_gate_up_exps.weight", fused):
            first = {"ffn_gate_up_exps.weight": (count, 2 * size, self.width)}
        self.add(f"{module}.gate_up_proj", Kind.EXPERTS, first)
        self.add(f"{module}.down_proj", Kind.EXPERTS, {"ffn_down_exps.weight": (count, self.width, size)})


def _from_row(start: int, count: int, order: Order | None) -> torch.Tensor:
    return start + (order() if order else indices(count))
