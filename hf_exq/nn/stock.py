"""Whether a module does just what its library wrote, so that fusing it skips nothing."""

from collections.abc import Container
from typing import Any, Literal

from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn.modules import module as torch_module

from hf_exq.log import warn_once

NOT_ON_ONE_DEVICE = "the model is offloaded or spread over several devices"  # one wording, so that it is logged once
_DISTRIBUTED = "_exq_spread"
_LIBRARIES = ("transformers.", "torch.", "peft.", "hf_exq.")
_HIDDEN_STATE_RECORDER = "transformers.utils.output_capturing"  # its hooks stay for good, idle unless asked


class Unsupported(Exception):
    """Why the fused path cannot be taken. The message completes "because ..."."""

    def report(self) -> None:
        warn_once(f"running unfused, slower code around the quantized layers, because {self}.")


def mark_distributed(model: nn.Module, how: Literal["offloaded", "sharded"]) -> None:
    """Any module then tells that it is part of a model of ours that is offloaded or sharded."""
    for module in model.modules():
        setattr(module, _DISTRIBUTED, how)


def is_distributed(module: nn.Module) -> bool:
    return _DISTRIBUTED in vars(module)


def runs_liger(module: Any, name: str) -> bool:
    """Whether its forward is that class's or function of Liger, which patches instances as well as classes."""
    forward = getattr(module.forward, "__func__", None)
    return getattr(forward, "__module__", "").startswith("liger_kernel.") and name in forward.__qualname__.split(".")  # type: ignore[union-attr]


def is_only_placed(module: Any) -> bool:
    """Whether its own forward is within a hook of accelerate's that only moves inputs to where its weights are."""
    hook, wrapped = vars(module).get("_hf_hook"), getattr(vars(module).get("forward"), "func", None)
    if type(hook) is not AlignDevicesHook or hook.offload or getattr(wrapped, "__module__", "") != "accelerate.hooks":
        return False
    return getattr(module._old_forward, "__func__", None) is type(module).forward


def require_stock(module: Any, *class_names: str, understood_hooks: Container[Any] = (), liger: str = "") -> None:
    """`liger` names a replacement of Liger's that computes the same in inference."""
    attributes, kind = vars(module), type(module)
    if attributes.get(_DISTRIBUTED) == "sharded":  # offloaded ones have hooks for as long as they are
        raise Unsupported(NOT_ON_ONE_DEVICE)
    is_liger = bool(liger) and kind.__name__ in (*class_names, liger) and runs_liger(module, liger)
    if not is_liger and (kind.__name__ not in class_names or not kind.forward.__module__.startswith(_LIBRARIES)):
        raise Unsupported(f"the model has a {kind.__module__}.{kind.__name__} in place of a stock {class_names[0]}")
    if (is_placed := "_hf_hook" in attributes) and not is_only_placed(module):
        raise Unsupported(NOT_ON_ONE_DEVICE)
    # The `kernels` package swaps in equivalent code for the classes that it names.
    if "forward" in attributes and not (is_liger or is_placed or hasattr(module, "kernel_layer_name")):
        raise Unsupported(f"the forward of a {kind.__name__} was replaced")
    if module._compiled_call_impl is not None:
        raise Unsupported(f"a {kind.__name__} was compiled")
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if hook not in understood_hooks and getattr(hook, "__module__", None) != _HIDDEN_STATE_RECORDER:
            raise Unsupported(f"a {kind.__name__} has a forward hook")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("a global forward hook is registered")
