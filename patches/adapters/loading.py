"""Load an adapter quickly, and whole or not at all.

PEFT and transformers change the model first and read the adapter afterwards, so a failure leaves layers half replaced.
PEFT also fills each new factor with random numbers on the CPU, twice, and casts it there, only to overwrite it.
So the three calls that load an adapter are wrapped, and with them the method that makes the factors.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from peft import PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from transformers.integrations.peft import PeftAdapterMixin

from hf_exq.loading.placement import is_offloaded
from hf_exq.nn.linear import QuantLinear, has_quantized_layers
from hf_exq.nn.rollback import restored_on_error
from hf_exq.nn.sharded import is_sharded
from hf_exq.parallel import ranks
from hf_exq.patches.groups import Patcher

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


class Load(NamedTuple):
    name: str
    is_strict: bool
    config: Any  # if the caller gave one to transformers
    replaces: bool  # whether the model had an adapter of this name


current_load: ContextVar[Load | None] = ContextVar("current_adapter_load", default=None)


def _describe_need(model: Any, arguments: dict[str, Any]) -> str:
    state = arguments.get("adapter_state_dict")
    if state is None:
        options = arguments | (arguments.get("adapter_kwargs") or {})
        source = str(arguments.get("model_id") or arguments["peft_model_id"])
        state = load_peft_weights(source, "cpu", **{key: options[key] for key in _HUB_OPTIONS if key in options})
    base_dtype = next(each.compute_dtype for each in model.modules() if isinstance(each, QuantLinear))
    dtype = torch.float32 if arguments.get("autocast_adapter_dtype") else base_dtype
    kept = sum(tensor.numel() for tensor in state.values()) * dtype.itemsize
    read = sum(tensor.nbytes for tensor in state.values())
    remedy = ", or pass autocast_adapter_dtype=False" if dtype != base_dtype else ""
    return f"It needs {kept:,} bytes as {dtype}, and up to {read:,} more while it loads. Free some memory{remedy}."


def _keeping_placement(model: Any, stock: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    """If PEFT saw the device map it would place the whole model anew, with no regard for `max_memory`."""
    bound.arguments["low_cpu_mem_usage"] = False  # or the factors would follow their layers to the meta device
    maps = {module: vars(module).pop("hf_device_map") for module in model.modules() if "hf_device_map" in vars(module)}
    result = stock(*bound.args, **bound.kwargs)
    for name, module in (result if isinstance(result, PeftModel) else model).named_modules():
        if not has_offloaded_params(module) and any(each.is_meta for each in module.parameters(recurse=False)):
            raise ValueError(
                f"The adapter's {name} cannot be placed beside offloaded weights. "
                "Keep the module that it adapts on the GPU, in the device_map."
            )
    for module, device_map in maps.items():
        module.hf_device_map = device_map
    return result


def _all_or_nothing(stock: Callable[..., Any], model_argument: str) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments | bound.kwargs
        model = arguments[model_argument]
        if current_load.get() or not has_quantized_layers(model):
            return stock(*args, **kwargs)
        name, is_strict = arguments["adapter_name"] or "default", arguments.get("strict_adapter_check") != "ignore"
        replaces = name in getattr(model, "peft_config", ())
        token = current_load.set(Load(name, is_strict, arguments.get("peft_config"), replaces))
        try:
            with restored_on_error(model), ranks.together() if is_sharded(model) else contextlib.nullcontext():
                return _keeping_placement(model, stock, bound) if is_offloaded(model) else stock(*args, **kwargs)
        except torch.OutOfMemoryError:
            pass  # its traceback would keep what was allocated
        finally:
            current_load.reset(token)
        raise torch.OutOfMemoryError(f"The adapter does not fit in memory. {_describe_need(model, arguments)}")

    return load


def install(patch: Patcher) -> None:
    stock_update = LoraLayer.update_layer

    @functools.wraps(stock_update)
    def update_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        base = self.get_base_layer()
        if not current_load.get() or not isinstance(base, QuantLinear):
            return stock_update(self, *args, **kwargs)
        with base.qweight.device:
            return stock_update(self, *args, **kwargs)

    patch(LoraLayer, "update_layer", update_layer)
    patch(PeftModel, "from_pretrained", classmethod(_all_or_nothing(PeftModel.from_pretrained.__func__, "model")))
    patch(PeftModel, "load_adapter", _all_or_nothing(PeftModel.load_adapter, "self"))
    patch(PeftAdapterMixin, "load_adapter", _all_or_nothing(PeftAdapterMixin.load_adapter, "self"))
