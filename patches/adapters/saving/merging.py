"""Merge a LoRA into quantized weights.

PEFT adds the update to `weight.data`, which a quantized layer does not have, so its layers' `merge` and `unmerge` are
wrapped. So are the model's two ways to merge, which refuse before any layer changes and keep sibling layers alike.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.lora import Embedding, Linear, LoraModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

from hf_exq.merging.calibrated import SampledText, calibration_batches, can_refine, check_writes_text, report
from hf_exq.merging.checks import check_mergeable
from hf_exq.merging.layers import is_quantized_lora, merge_reversibly, unmerge_layer
from hf_exq.merging.model import Merge
from hf_exq.nn.fully_sharded import refuse_if_fully_sharded
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.patching import Patcher


def _checked(tuner: Any, adapters: Any, bits: int) -> Merge:
    if isinstance(adapters, str) or not set(adapters or ()) <= tuner.peft_config.keys():
        raise ValueError(f"adapter_names must be a list of some of {list(tuner.peft_config)}, not {adapters!r}.")
    refuse_if_fully_sharded(tuner, "merging an adapter")
    merge = Merge(tuner.model, adapters)
    for module in tuner.model.modules():
        if adapters and isinstance(module, ModulesToSaveWrapper):
            module.check_set_adapter(adapters)  # It refuses two adapters' copies of one module.
    merge.check_bits(bits)
    return merge


@contextlib.contextmanager
def _only_active(model: Any, adapters: Callable[[Any], list[str]]) -> Iterator[None]:
    """Activates `adapters(layer)` in each layer. PEFT's `set_adapter` would also change which parameters train."""
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    earlier = [(layer, layer._active_adapter, layer._disable_adapters, adapters(layer)) for layer in layers]
    try:
        for layer, _, _, names in earlier:
            is_tuner = isinstance(layer, BaseTunerLayer)
            layer._active_adapter = [name for name in names if is_tuner or name in layer._adapters]
            layer._disable_adapters = False
        yield
    finally:
        for layer, active, is_disabled, _ in earlier:
            layer._active_adapter, layer._disable_adapters = active, is_disabled


def _in_4_bits(
    merge: Merge, arguments: dict[str, Any], batches: list[torch.Tensor] | None, unload: Callable[[], Any]
) -> Any:
    model, names = merge.model, arguments.get("adapter_names")

    def merged_in(layer: Any) -> list[str]:
        return merge.adapters.get(layer, layer.active_adapters if names is None else names)

    with _only_active(model, merged_in):
        merge.unmerge()
        text = SampledText(model, batches if any(map(can_refine, merge.adapters)) else [])
        with _only_active(model, lambda _: []):
            base_kl = text.kl()
        merge.in_own_formats(text.batches, arguments.get("progressbar", False))
    merge.untie_embedding()
    unloaded = unload()
    report(text.kl(), base_kl)
    return unloaded


def _wrap_merge_and_unload(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def merge_and_unload(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_quantized_layers(self):
            return stock(self, *args, **kwargs)
        texts, tokenizer = kwargs.pop("calibration", None), kwargs.pop("tokenizer", None)
        bits = kwargs.pop("bits", 8 if texts is None else 4)
        if type(bits) is not int or bits not in (4, 8, 16):
            raise ValueError(f"bits must be 4, 8 or 16, not {bits!r}.")
        if texts is not None and bits != 4:
            raise ValueError(f"Only a merge in 4 bits is calibrated. Leave out calibration to merge in {bits} bits.")
        inspect.signature(stock, follow_wrapped=False).bind(self, *args, **kwargs)  # A misspelt name fails here.
        arguments = signature.bind_partial(self, *args).arguments | kwargs
        merge = _checked(self, arguments.get("adapter_names"), bits)
        unload = functools.partial(stock, self, *args, **kwargs)
        if bits == 4:
            check_writes_text(self.model)
            batches = None if texts is None else calibration_batches(self.model, merge.adapters, texts, tokenizer)
            return _in_4_bits(merge, arguments, batches, unload)
        merge.unmerge()
        (merge.in_8_bits if bits == 8 else merge.in_16_bits)(arguments.get("progressbar", False))
        merge.untie_embedding()
        return unload() if bits == 8 else unload().dequantize()

    return merge_and_unload


def _wrap_merge_adapter(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def merge_adapter(self: Any, adapter_names: Any = None, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, self, adapter_names, *args, **kwargs)
        if not has_quantized_layers(self):
            return call()
        merge = _checked(self, adapter_names, 8)
        merge.untie_embedding()
        return merge.reversibly(call)

    return merge_adapter


def _patch_layer(patch: Patcher, kind: Any) -> None:
    stock_merge, stock_unmerge = kind.merge, kind.unmerge

    @functools.wraps(stock_merge)
    def merge(
        self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_quantized_lora(self):
            return stock_merge(self, safe_merge, adapter_names, *args, **kwargs)
        if adapters := [name for name in check_adapters_to_merge(self, adapter_names) if name in self.r]:
            refuse_if_fully_sharded(self, "merging an adapter")
            check_mergeable("this layer", self, adapters)
            merge_reversibly(self, adapters, *args, **kwargs)
        return None

    @functools.wraps(stock_unmerge)
    def unmerge(self: Any, *args: Any, **kwargs: Any) -> Any:
        return unmerge_layer(self) if vars(self).get("exq_snapshots") else stock_unmerge(self, *args, **kwargs)

    patch(kind, "merge", merge)
    patch(kind, "unmerge", unmerge)


def install(patch: Patcher) -> None:
    _patch_layer(patch, Linear)
    _patch_layer(patch, Embedding)
    _patch_layer(patch, ParamWrapper)
    reads = ["progressbar", "adapter_names"]
    patch(LoraModel, "merge_and_unload", _wrap_merge_and_unload(LoraModel.merge_and_unload), reads=reads)
    patch(LoraModel, "merge_adapter", _wrap_merge_adapter(LoraModel.merge_adapter))
