"""Refuse an adapter that was made for another model.

PEFT at most warns of tensors that are left over or missing, and then answers with what did load. Its hot-swap pads or
replaces a tensor of any shape. Each is wrapped where the final names are known and nothing is written yet.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from peft import PeftType
from peft.utils import hotswap, save_and_load

from hf_exq.nn.adapter_fit import Mismatch, check_names, check_shapes
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.patches.adapters.loading import Load, current_load
from hf_exq.patches.groups import Patcher

_RANK_AXES = {"lora_A": 0, "lora_B": 1, "lora_embedding_A": 0, "lora_embedding_B": 1}


def _check_state(model: Any, load: Load, state: dict[str, torch.Tensor]) -> None:
    places = model.state_dict(keep_vars=True)
    common = state.keys() & places.keys()
    check_shapes((key, state[key].shape, places[key].shape) for key in common if state[key].shape != places[key].shape)
    # Other kinds of adapter share and rename tensors in ways of their own.
    if load.is_strict and model.peft_config[load.name].peft_type == PeftType.LORA:
        filled = {id(places[key]) for key in common}  # tied factors are saved once
        own = (key for key in places if ".lora_" in key and load.name in key.split("."))
        missing = [key for key in own if id(places[key]) not in filled]
        check_names(model, state.keys() - common, missing)


def _drop_offloaded(model: Any, state: dict[str, torch.Tensor]) -> None:
    """PEFT saves a targeted embedding or head whole. Written to an offloaded one, a changed weight would be lost."""
    for name, module in model.named_modules():
        if has_offloaded_params(module) and "weight" in module._parameters and (key := f"{name}.weight") in state:
            own = module._hf_hook.weights_map["weight"]
            if not torch.equal(state.pop(key).to(own), own):
                raise ValueError(
                    f"The adapter replaces {key}, which is offloaded. Keep that module on the GPU, in the device_map."
                )


def _mismatches_but_for_rank(model: Any, state: dict[str, torch.Tensor]) -> Iterator[Mismatch]:
    places = {key.removeprefix("_orig_mod."): tensor for key, tensor in model.state_dict().items()}
    for key in state.keys() & places.keys():
        rank_axis = next((_RANK_AXES[part] for part in key.split(".") if part in _RANK_AXES), None)
        own, needed = state[key].shape, places[key].shape
        if any(a != b and axis != rank_axis for axis, (a, b) in enumerate(zip(own, needed, strict=False))):
            yield key, own, needed


def install(patch: Patcher) -> None:
    stock_find = save_and_load._find_mismatched_keys
    stock_swap = hotswap.hotswap_adapter_from_state_dict

    @functools.wraps(stock_find)
    def find_mismatched_keys(model: Any, peft_model_state_dict: Any, ignore_mismatched_sizes: bool = False) -> Any:
        if (load := current_load.get()) and not ignore_mismatched_sizes:
            _check_state(model, load, peft_model_state_dict)
        if load:
            _drop_offloaded(model, peft_model_state_dict)
        return stock_find(model, peft_model_state_dict, ignore_mismatched_sizes)

    @functools.wraps(stock_swap)
    def swap(model: Any, state_dict: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> None:
        if has_quantized_layers(model):
            check_shapes(_mismatches_but_for_rank(model, state_dict))
        stock_swap(model, state_dict, *args, **kwargs)

    patch(save_and_load, "_find_mismatched_keys", find_mismatched_keys)
    patch(hotswap, "hotswap_adapter_from_state_dict", swap)
