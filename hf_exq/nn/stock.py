"""Check that a module is stock, doing just what its library wrote, so that fusing it skips nothing."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Container, Iterator
from contextvars import ContextVar
from typing import Any, Literal

from accelerate.hooks import AlignDevicesHook
from torch import nn
from torch.nn.modules import module as torch_module

from hf_exq import upstream
from hf_exq.log import warn_once
from hf_exq.nn.fully_sharded import is_fully_sharded
from hf_exq.nn.provenance import LIBRARIES, CodeOrigin, code_of_class, is_own_method, origin_of

NOT_ON_ONE_DEVICE = "the model is offloaded or spread over several devices"  # One wording is logged only once.
_DISTRIBUTED = "_exq_spread"
_HIDDEN_STATE_RECORDER = "transformers.utils.output_capturing"  # Its hooks stay for good, but are idle unless asked.
_MAKES_ROOM = "hf_exq.placement.caching"  # Its hooks only take back lent memory.
_INPUT_GRADIENTS = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"
_TRL_FORWARD = CodeOrigin("trl.trainer.utils", "add_fused_lm_head.<locals>._fused_forward")
_is_expected = ContextVar("is_expected", default=False)


class Unsupported(Exception):
    """Why the fused path cannot be taken. The message completes "because ..."."""

    def report(self) -> None:
        if not _is_expected.get():
            warn_once(f"running unfused, slower code around the quantized layers, because {self}.")


@contextlib.contextmanager
def unfused_on_purpose() -> Iterator[None]:
    """Reports nothing within the block, in which hf-exq itself hooks or replaces modules."""
    token = _is_expected.set(True)
    try:
        yield
    finally:
        _is_expected.reset(token)


class Replaced(Unsupported):
    """Code other than the library's would run: a replaced function, or a hook."""


def mark_distributed(model: nn.Module, how: Literal["offloaded", "sharded"]) -> None:
    """Marks every module, so that each can tell that its model is offloaded or sharded."""
    for module in model.modules():
        setattr(module, _DISTRIBUTED, how)


def is_distributed(module: nn.Module) -> bool:
    return _DISTRIBUTED in vars(module)


def require_unsharded(model: nn.Module) -> None:
    """Raises if FSDP2 shards any of the model, since only a module's own call brings in its weights."""
    if is_fully_sharded(model):
        raise Unsupported("FSDP2 shards the model")


def has_trl_forward(module: Any) -> bool:
    """Whether a TRL trainer has wrapped the module's forward."""
    return "forward" in vars(module) and origin_of(module.forward) == _TRL_FORWARD


def _inside_trl(module: Any) -> Any:
    """Returns the instance's forward without TRL's wrappers, which pass on every call that lacks `fused_lm_head`."""
    forward: Any = vars(module).get("forward")
    while forward and origin_of(forward) == _TRL_FORWARD:
        if (inner := inspect.getclosurevars(forward).nonlocals.get("original_forward")) is None:
            break
        forward = inner
    return forward


def _is_idle(hook: Any) -> bool:
    """Whether the hook is known to change no value."""
    origin = origin_of(hook.func if type(hook) is functools.partial else hook)
    is_checkpointing = origin == ("transformers.modeling_utils", _INPUT_GRADIENTS)
    return is_checkpointing or origin.module in (_HIDDEN_STATE_RECORDER, _MAKES_ROOM)


def is_hooked(module: Any, understood_hooks: Container[Any] = ()) -> bool:
    """Whether a forward hook may see or change what the module computes."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(hook not in understood_hooks and not _is_idle(hook) for hook in hooks)


def _own_forward(module: Any) -> Any:
    """Returns the forward set on this instance, inside any accelerate hook, or None if it runs its class's."""
    attributes = vars(module)
    forward: Any = attributes.get(upstream.UNHOOKED_FORWARD) if _has_placing_hook(module) else _inside_trl(module)
    is_classes = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
    return None if is_classes else forward


def _has_placing_hook(module: Any) -> bool:
    hook, wrapped = vars(module).get(upstream.HOOK), getattr(_inside_trl(module), "func", None)
    return type(hook) is AlignDevicesHook and not hook.offload and origin_of(wrapped).module == "accelerate.hooks"


def is_only_placed(module: Any) -> bool:
    """Whether the module's forward is its class's, inside an accelerate hook that only moves inputs to its device."""
    return _has_placing_hook(module) and _own_forward(module) is None


def runs_liger(module: Any, name: str) -> bool:
    """Whether the module runs Liger's class or function `name`. Liger patches instances as well as classes."""
    origin = origin_of(_own_forward(module) or type(module).forward)
    return origin.package == "liger_kernel" and name in origin.name.split(".")


def _is_hub_kernel(forward: Any) -> bool:
    """Whether the `kernels` package loaded this forward, as an equivalent of the stock one."""
    if (kernels := sys.modules.get("kernels")) is None or not hasattr(kernels, "use_kernel_forward_from_hub"):
        return False
    layers = getattr(sys.modules[kernels.use_kernel_forward_from_hub.__module__], "_CACHED_LAYER", {})
    return any(getattr(forward, "__func__", None) is layer.forward for layer in layers.values())


def require_own_methods(owner: Any, *names: str, kind: type | None = None) -> None:
    """Raises unless these methods, and what they call, are the library's. `kind` defaults to the owner's class."""
    code = code_of_class(kind or type(owner), names)
    if replaced := code.replaced or next((name for name in code.methods if name in vars(owner)), None):
        raise Replaced(f"{replaced} was replaced")


def require_stock(
    module: Any, *class_names: str, understood_hooks: Container[Any] = (), liger: str = "", with_calls: bool = True
) -> None:
    """Raises `Unsupported` unless the module is of one of these library classes, with no hook or replaced code.

    `liger` names an equivalent of Liger's to accept. With `with_calls`, what the forward calls is checked too.
    """
    attributes, kind = vars(module), type(module)
    if attributes.get(_DISTRIBUTED) == "sharded":  # An offloaded module is caught below, by its hook.
        raise Unsupported(NOT_ON_ONE_DEVICE)
    is_liger = bool(liger) and kind.__name__ in (*class_names, liger) and runs_liger(module, liger)
    if not is_liger and (kind.__name__ not in class_names or kind.__module__.partition(".")[0] not in LIBRARIES):
        raise Unsupported(f"the model has a {kind.__module__}.{kind.__name__} in place of a stock {class_names[0]}")
    if (placer := attributes.get(upstream.HOOK)) and (type(placer) is not AlignDevicesHook or placer.offload):
        raise Unsupported(NOT_ON_ONE_DEVICE)
    if module._compiled_call_impl is not None:
        raise Unsupported(f"a {kind.__name__} was compiled")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("a global forward hook is registered")
    if not is_liger:
        _require_own_code(module, with_calls)
    if is_hooked(module, understood_hooks):
        raise Replaced(f"a {kind.__name__} has a forward hook")


def _require_own_code(module: Any, with_calls: bool) -> None:
    attributes, code = vars(module), code_of_class(type(module))
    if code.replaced and (with_calls or not is_own_method(type(module), "forward")):
        raise Replaced(f"{code.replaced} was replaced")
    for name in code.methods & attributes.keys():
        if name != "forward" or not ((forward := _own_forward(module)) is None or _is_hub_kernel(forward)):
            raise Replaced(f"the {name} of a {type(module).__name__} was replaced")


def residual_streams(config: Any) -> int:
    """Returns how many residual streams a text model has. Qwen4 has four."""
    return getattr(config, "hc_count", 1)
