"""Show PEFT a mixture as transformers builds it, and refuse an adapter on the experts that we have split.

Our experts are linear layers, where transformers has two 3-D parameters. So a target such as "gate_proj" would match
thousands of layers that it does not match in the dense model, and PEFT would not find the parameters.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from hf_exq.nn.adapter_fit import refuse_experts
from hf_exq.nn.experts import Experts
from hf_exq.nn.rollback import restored_on_error

_WRAPPERS = {"base_layer", "original_module"}


class _Stacked(nn.Module):
    """Has the stock module's parameters, without storage."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.experts = lambda: experts  # out of sight of `named_modules` and `deepcopy`
        down = getattr(experts[0], experts[0].names[-1])
        hidden, inner = down.out_features, down.in_features
        self.gate_up_proj = nn.Parameter(torch.empty(len(experts), 2 * inner, hidden, device="meta"))
        self.down_proj = nn.Parameter(torch.empty(len(experts), hidden, inner, device="meta"))
        self.requires_grad_(any(each.requires_grad for each in experts.parameters()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.experts()(*args, **kwargs)  # another thread may be running the model


def _names_split_experts(config: Any, mixtures: dict[str, Any]) -> bool:
    """Whether a target spells out experts' layers, which the dense model would simply not have."""
    targets = getattr(config, "target_modules", None) or ()
    if not any(re.search(r"\bexperts", each) for each in ([targets] if isinstance(targets, str) else targets)):
        return False
    layers = (
        f"{name}.{index}.{layer}"
        for name, each in mixtures.items()
        for index, expert in enumerate(each)
        for layer in expert.names
    )
    return any(check_target_module_exists(config, layer) for layer in layers)


@contextlib.contextmanager
def experts_as_stacks(model: nn.Module, config: Any) -> Iterator[None]:
    """For as long as PEFT adds an adapter's layers."""
    mixtures = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
    if not mixtures:
        yield
        return
    if _names_split_experts(config, mixtures):
        refuse_experts(next(iter(mixtures)))
    with restored_on_error(model):
        for name, experts in mixtures.items():
            model.set_submodule(name, _Stacked(experts))
        yield
        for name, stack in list(model.named_modules()):
            if isinstance(stack, _Stacked):
                if not _WRAPPERS.isdisjoint(name.split(".")):
                    refuse_experts(".".join(part for part in name.split(".") if part not in _WRAPPERS))
                if not stack.down_proj.requires_grad:
                    stack.experts().requires_grad_(False)
                model.set_submodule(name, stack.experts())
