"""Which layers of a dense model get quantized."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_exq.log import warn_once

# Rounding a router changes which experts run, and saves next to nothing.
_ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes x @ weight.T + bias and nothing else, so that a QuantLinear can stand in."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or kind is Conv1D or kind.__name__ == "FalconLinear"


def text_block_linears(model: Any) -> list[str]:
    """The linear layers in the repeated blocks of the language model: no head, router, projector or tower."""
    text_config = type(model.config.get_text_config())
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}

    def walk(parent: nn.Module, prefix: str, in_text: bool, in_block: bool) -> Iterator[str]:
        if hasattr(getattr(parent, "config", None), "model_type"):
            in_text = type(parent.config) is text_config
        in_block = in_text and (in_block or isinstance(parent, nn.ModuleList))
        for name, child in parent.named_children():
            if name in _ROUTERS:
                continue
            if not is_plain_linear(child):
                yield from walk(child, f"{prefix}{name}.", in_text, in_block)
            elif in_block and f"{prefix}{name}.weight" not in tied:
                yield prefix + name

    names = list(walk(model, "", False, False))
    fp32 = list(model._keep_in_fp32_modules or ())
    return [name for name in names if should_convert_module(name, fp32)]


def excluded_modules(model: nn.Module, patterns: list[str] | None) -> set[str]:
    """The modules that `modules_to_not_convert` names, and those inside them."""
    if not patterns:
        return set()
    modules = dict(model.named_modules())
    excluded: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if "." in pattern and pattern in modules else _matches(modules, pattern)
        if not matches:
            warn_once(f"modules_to_not_convert lists {pattern!r}, which matches no module of {type(model).__name__}.")
        excluded.update(name for match in matches for name, _ in modules[match].named_modules(prefix=match))
    return excluded


def _matches(names: dict[str, nn.Module], pattern: str) -> list[str]:
    return [name for name in names if name and not should_convert_module(name, [pattern])]
