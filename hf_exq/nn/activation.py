"""Activation functions: AWQ's scaled one, and those that the kernels can compute."""

from typing import Any

import torch
from torch import nn

from hf_exq.nn.provenance import origin_of
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.rowwise import SILU, TANH_GELU, Activation

# A sigmoid this steep is a step, for every 16-bit value whose square is not zero.
RELU = Activation(1e30)
_FORMULAS = {"SiLUActivation": SILU, "SiLU": SILU, "GELUTanh": TANH_GELU, "NewGELUActivation": TANH_GELU}


class ScaledActivation(nn.Module):
    """Divides an activation's output by the factors that AWQ multiplied the next layer's columns by.

    A gated MLP has them folded into its up projection. Without a gate there is no layer to take them.
    """

    def __init__(self, act: nn.Module, scales: torch.Tensor, reader: str) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(scales)
        self.reader = reader  # the next layer's name in the module that holds both

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.act(input) / self.scales


def scaled_inputs(model: nn.Module) -> dict[str, str]:
    """Maps the name of each layer that reads a scaled activation to the name of that activation."""
    scaled = ((name, each) for name, each in model.named_modules() if isinstance(each, ScaledActivation))
    return {f"{name.rpartition('.')[0]}.{each.reader}": name for name, each in scaled}


def activation_of(module: Any) -> Activation:
    """Returns the kernels' equivalent of an activation module. Raises `Unsupported` if they have none."""
    if origin_of(module) == ("torch.nn.functional", "silu"):  # LFM2's experts hold the function itself.
        return SILU
    require_stock(module, *_FORMULAS)
    if (inner := vars(module).get("act")) is not None:  # GELUTanh keeps its function in an attribute.
        is_torchs = getattr(inner, "func", None) is nn.functional.gelu and inner.keywords == {"approximate": "tanh"}
        if not is_torchs and origin_of(inner).name != "GELUTanh._gelu_tanh_python":
            raise Unsupported(f"the function of a {type(module).__name__} was replaced")
    return _FORMULAS[type(module).__name__]


def self_gate_of(module: Any) -> Activation:
    """Returns the `gate` for which the module computes gate(x) * x. Raises `Unsupported` if there is none."""
    require_stock(module, "ReLUSquaredActivation")
    return RELU
