"""Run the fused norms, gate and RoPE in every inference forward of our models, prefill included.

A `forward` set on each layer would be a reference cycle, so `del model` would free nothing until a collection,
and other classes would change what PEFT and users see. So the stock classes' `forward` is wrapped.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.engine.layer import FAMILIES
from hf_exq.engine.prefill import fused_forward
from hf_exq.engine.switch import is_fusing
from hf_exq.patches.groups import Patcher


def _wrap(stock: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(stock)
    def forward(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not torch.compiler.is_compiling() and is_fusing(self) and not args:
            fused = fused_forward(self, hidden_states, kwargs)
            if fused is not None:
                return fused
        return stock(self, hidden_states, *args, **kwargs)

    return forward


def install(patch: Patcher) -> None:
    for model_type, family in FAMILIES.items():
        source = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        layer = getattr(source, f"{family}DecoderLayer")
        patch(layer, "forward", _wrap(layer.forward))
        # transformers 5.27 checkpoints a layer only from the outermost `forward`, which this hook puts in place.
        layer.__init_subclass__()
