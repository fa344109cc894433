"""Describe how a transformers module lays out its experts in 3-D parameters."""

from typing import Any, NamedTuple, Self

import torch

from hf_exq import upstream

GATE, UP, DOWN = ROLES = ("gate", "up", "down")  # A role is one of an expert's projections.


class Form(NamedTuple):
    stock_class: Any
    parameters: tuple[str, ...]  # in the stock module's order, which decides how PEFT nests its layers
    experts: int
    hidden: int
    inner: int
    has_gate: bool
    has_bias: bool
    is_transposed: bool  # weights are [experts, in, out]
    is_interleaved: bool  # the gate's outputs are the even ones, and not the first half
    is_routed: bool  # False in Llama 4, where every expert gets every token, times a weight that is mostly zero

    @classmethod
    def of(cls, module: Any) -> Self | None:
        """Describes a module, or returns None unless it has transformers' experts interface or is Llama 4's."""
        kind, parameters = type(module), module._parameters
        if getattr(parameters.get("down_proj"), "ndim", None) != 3:
            return None
        if kind.__name__ == "Llama4TextExperts":
            has_gate, has_bias, is_transposed, is_interleaved, is_routed = True, False, True, False, False
        elif hasattr(kind, upstream.GATE_METHOD) and hasattr(module, "is_concatenated"):
            has_gate, has_bias, is_transposed = module.has_gate, module.has_bias, module.is_transposed
            is_interleaved, is_routed = not module.is_concatenated, True
        else:
            return None
        experts, hidden, inner = (module.down_proj.mT if is_transposed else module.down_proj).shape
        flags = has_gate, has_bias, is_transposed, is_interleaved, is_routed
        form = cls(kind, tuple(parameters), experts, hidden, inner, *flags)
        fits = all(getattr(parameters.get(name), "shape", None) == form.shape(name) for name in form.weights)
        return form if fits and experts and hidden and inner else None

    @property
    def roles(self) -> tuple[str, ...]:
        return ROLES if self.has_gate else (UP, DOWN)

    @property
    def weights(self) -> tuple[str, str]:
        """The names of the module's two weight parameters."""
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    def weight_of(self, role: str) -> str:
        return self.weights[1 if role == DOWN else 0]  # torch 2.11 cannot compile an index that is a bool.

    def roles_in(self, weight: str) -> tuple[str, ...]:
        return tuple(role for role in self.roles if self.weight_of(role) == weight)

    def features(self, role: str) -> tuple[int, int]:
        """Returns the input and output features of one expert's projection."""
        return (self.inner, self.hidden) if role == DOWN else (self.hidden, self.inner)

    def shape(self, weight: str) -> tuple[int, int, int]:
        roles = self.roles_in(weight)
        inputs, outputs = self.features(roles[0])
        outputs *= len(roles)
        return (self.experts, inputs, outputs) if self.is_transposed else (self.experts, outputs, inputs)

    def outputs_of(self, role: str) -> slice:
        """Returns which outputs of its weight parameter belong to this projection."""
        if role == DOWN or not self.has_gate:
            return slice(0, None, 1)
        half = int(role == UP)
        return slice(half, None, 2) if self.is_interleaved else slice(half * self.inner, (half + 1) * self.inner, 1)

    def join_outputs(self, parts: list[torch.Tensor], dim: int) -> torch.Tensor:
        """Joins the projections of one weight parameter, as the inverse of `outputs_of`."""
        if len(parts) == 1:
            return parts[0]
        return torch.stack(parts, dim + 1).flatten(dim, dim + 1) if self.is_interleaved else torch.cat(parts, dim)
