"""Keep the kernels' layout out of adapters.

PEFT trains and saves a copy of each module in `modules_to_save`, so the copy of a quantized one must be dense. The
copy of an offloaded or sharded one would go on computing with the original's weights. PEFT also saves a targeted
output head whole, which for a quantized head would be its packed tensors.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import align_module_device, has_offloaded_params
from peft.utils import save_and_load
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from torch.distributed.tensor import DTensor

from hf_exq.loading.offloading import execution_device
from hf_exq.nn.adapter_fit import is_conv1d
from hf_exq.nn.linear import PackedMatrix, QuantLinear, has_quantized_layers
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.nn.stock import is_distributed
from hf_exq.patching import Patcher
from hf_exq.saving.dequantizing import as_conv1d, replace_module


def _replacements(original: Any) -> dict[int, Any]:
    """Returns a `deepcopy` memo that gives a copy of the module dense, resident versions of its parts."""
    if is_sharded(original) or any(
        isinstance(each, DTensor) and is_distributed(original) for each in original.parameters()
    ):
        refuse_when_sharded(
            f"an adapter whose modules_to_save has a sharded {type(original).__name__}",
            "Merge it first, with `hf-exq merge`.",
        )
    replacements: dict[int, Any] = {}
    for module in original.modules():
        if isinstance(module, PackedMatrix):
            with align_module_device(module):
                replacements[id(module)] = module.to_dense()
        elif has_offloaded_params(module) and is_distributed(module):
            with align_module_device(module):
                values = [copy.deepcopy(each) for each in module.parameters(recurse=False)]
            replacements |= zip(map(id, module.parameters(recurse=False)), values, strict=True)
            replacements[id(module._hf_hook)] = AlignDevicesHook(execution_device(module))
    return replacements


def _conv1d_copies(model: Any) -> Iterator[tuple[QuantLinear, str, str]]:
    """Yields each quantized Conv1D in `modules_to_save`, with the name and the adapter of each of its copies."""
    for name, wrapper in list(model.named_modules()):
        if isinstance(wrapper, ModulesToSaveWrapper):
            for inner, layer in wrapper.original_module.named_modules(prefix=name):
                if isinstance(layer, QuantLinear) and is_conv1d(model, inner):
                    for adapter in wrapper.modules_to_save:
                        yield layer, f"{name}.modules_to_save.{adapter}{inner.removeprefix(name)}", adapter


def restore_conv1d_copies(model: Any, adapter: str) -> None:
    """Turns the adapter's copies back into Conv1D, so that their weights are oriented as on the dense model."""
    for _, name, owner in _conv1d_copies(model):
        if owner == adapter and isinstance(dense := model.get_submodule(name), nn.Linear):
            replace_module(model, name, as_conv1d(dense).requires_grad_(dense.weight.requires_grad))


def orient_conv1d_copies(model: Any, state: dict[str, torch.Tensor]) -> None:
    """Transposes Conv1D copies that an earlier hf-exq saved as linear weights. A square one is compared to the base."""
    for layer, name, _ in _conv1d_copies(model):
        if (weight := state.get(f"{name}.weight")) is None or weight.shape != layer.weight.shape:
            continue
        with align_module_device(layer):
            base = layer.dequantize(torch.float32).to(weight.device)
        if weight.T.shape != base.shape or (weight - base).norm() < 0.7 * (weight.T - base).norm():
            state[f"{name}.weight"] = weight.T.contiguous()


def install(patch: Patcher) -> None:
    stock_update = ModulesToSaveWrapper.update
    stock_name = save_and_load.get_embedding_layer_name

    @functools.wraps(stock_update)
    def update(self: Any, adapter_name: str, tied_module: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_copied = adapter_name not in self.modules_to_save and tied_module is None
        if is_copied and (replacements := _replacements(self.original_module)):
            self.modules_to_save[adapter_name] = copy.deepcopy(self.original_module, replacements)
        return stock_update(self, adapter_name, tied_module, *args, **kwargs)

    @functools.wraps(stock_name)
    def get_embedding_layer_name(model: Any, layer: Any, *args: Any, **kwargs: Any) -> str | None:
        return None if layer is not None and has_quantized_layers(layer) else stock_name(model, layer, *args, **kwargs)

    patch(ModulesToSaveWrapper, "update", update)
    patch(save_and_load, "get_embedding_layer_name", get_embedding_layer_name)
