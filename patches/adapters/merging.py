"""Merge a LoRA into quantized weights.

PEFT adds the update to `weight.data`, which a quantized layer does not have, so its layers' `merge` and `unmerge` are
wrapped. So are the model's two ways to merge: they refuse before any layer changes, and log the loss once.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from peft.tuners.lora import Linear, LoraLayer, LoraModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import nn

from hf_exq.nn.expert_lora import merge_stacks, unmerge_stacks, wraps_stacks
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.nn.merging import check_mergeable, check_resident, log_survival, merge_layer, unmerge_layer, wraps_quantized
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.patches.groups import Patcher
from hf_exq.quantize.merge import Survival

_survivals: ContextVar[list[Survival] | None] = ContextVar("survivals", default=None)


def _untie_adapted_embeddings(model: Any) -> None:
    """PEFT would add the update of either to both."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if None not in ends and any(isinstance(end, LoraLayer) for end in ends):
        embedding, head = (end.get_base_layer() if isinstance(end, LoraLayer) else end for end in ends)
        if head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            model.config.tie_word_embeddings = False
            model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


@contextlib.contextmanager
def _one_report() -> Iterator[list[Survival]]:
    """Collects from the layers, and logs when the outermost merge is done."""
    if (survivals := _survivals.get()) is not None:
        yield survivals
        return
    token = _survivals.set(survivals := [])
    try:
        yield survivals
    finally:
        _survivals.reset(token)
    log_survival(survivals, "An unmerged adapter is exact, and `hf-exq merge --calibration` loses less.")


def _whole_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def merge(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_quantized_layers(self):
            return stock(self, *args, **kwargs)
        adapters = (signature.bind_partial(self, *args).arguments | kwargs).get("adapter_names")
        if isinstance(adapters, str) or not set(adapters or ()) <= self.peft_config.keys():
            raise ValueError(f"adapter_names must be a list of some of {list(self.peft_config)}, not {adapters!r}.")
        if is_sharded(self):
            refuse_when_sharded("merging an adapter")
        for name, layer in self.model.named_modules():
            if wraps_quantized(layer) or wraps_stacks(layer):
                check_mergeable(name, layer, layer.active_adapters if adapters is None else adapters)
            elif isinstance(layer, LoraLayer):
                check_resident(name, layer)
        if getattr(getattr(self.model, "config", None), "tie_word_embeddings", False):
            _untie_adapted_embeddings(self.model)
        with _one_report():
            return stock(self, *args, **kwargs)

    return merge


def _patch_layer(patch: Patcher, kind: Any, is_ours: Any, merge_ours: Any, unmerge_ours: Any) -> None:
    stock_merge, stock_unmerge = kind.merge, kind.unmerge

    @functools.wraps(stock_merge)
    def merge(
        self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_ours(self):
            return stock_merge(self, safe_merge, adapter_names, *args, **kwargs)
        if adapters := [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]:
            check_mergeable("this layer", self, adapters)
            with _one_report() as survivals:
                survivals.append(merge_ours(self, adapters, *args, **kwargs))
        return None

    @functools.wraps(stock_unmerge)
    def unmerge(self: Any, *args: Any, **kwargs: Any) -> Any:
        return unmerge_ours(self) if getattr(self, "exq_original", None) else stock_unmerge(self, *args, **kwargs)

    patch(kind, "merge", merge)
    patch(kind, "unmerge", unmerge)


def install(patch: Patcher) -> None:
    _patch_layer(patch, Linear, wraps_quantized, merge_layer, unmerge_layer)
    _patch_layer(patch, ParamWrapper, wraps_stacks, merge_stacks, unmerge_stacks)
    patch(LoraModel, "merge_and_unload", _whole_model(LoraModel.merge_and_unload), reads=["adapter_names"])
    patch(LoraModel, "merge_adapter", _whole_model(LoraModel.merge_adapter), reads=["adapter_names"])
