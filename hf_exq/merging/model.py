"""Merge a model's LoRA into all its quantized layers. PEFT merges the dense ones."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers.utils.logging import tqdm

from hf_exq.log import logger
from hf_exq.merging.calibrated import can_refine, merge_on_text
from hf_exq.merging.checks import NeedsHostMemory, check_mergeable, check_own_format, check_room
from hf_exq.merging.dense import merge_densely
from hf_exq.merging.layers import (
    Rounding,
    Snapshot,
    is_quantized_lora,
    merge_layer,
    packed_layers,
    restore_siblings,
    unmerge_layer,
    widen_layer,
)
from hf_exq.merging.siblings import fused_groups, widened_with
from hf_exq.nn.embedding import has_packed_tie, record_tie
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.quantize.merge import merge
from hf_exq.quantize.widening import widen


class Merge:
    """A merge of some adapters, by default the active ones. The constructor checks them and changes nothing."""

    def __init__(self, model: Any, adapter_names: list[str] | None) -> None:
        if is_sharded(model):
            refuse_when_sharded("merging an adapter")
        self.model = model
        self.layers: dict[str, Any] = {}  # PEFT's layers around quantized ones, by name, with the outer ones first
        self.adapters: dict[Any, list[str]] = {}  # by PEFT layer, including the adapters that were merged earlier
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                wanted = layer.active_adapters if adapter_names is None else adapter_names
                own = [each for each in dict.fromkeys([*layer.merged_adapters, *wanted]) if each in layer.r]
                check_mergeable(name, layer, own)
                if is_quantized_lora(layer):
                    self.layers[name], self.adapters[layer] = layer, own
        is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        is_or_was_tied = is_tied or hasattr(model, "exq_head_was_tied")
        pair = (model.get_input_embeddings(), model.get_output_embeddings()) if is_or_was_tied else ()
        self.adapts_tied_weight = any(isinstance(each, BaseTunerLayer | AuxiliaryTrainingWrapper) for each in pair)
        self.has_packed_tie = has_packed_tie(model)
        self.merged = {each for layer, own in self.adapters.items() if own for each in packed_layers(layer)}

    def check_bits(self, bits: int) -> None:
        if bits == 8:
            check_room([*self.merged, *widened_with(self.model, self.merged)], bits)
        elif not hasattr(self.model, "hf_quantizer"):
            raise ValueError(f"A merge in {bits} bits needs a model that was loaded with ExqConfig. Merge in 8 bits.")
        elif bits == 4:
            for name, layer in self.layers.items():
                check_own_format(name, packed_layers(layer) if self.adapters[layer] else ())
        else:
            if any(each.is_meta for each in self.model.parameters()):
                raise NeedsHostMemory('An offloaded model cannot be merged in 16 bits. Load it with device_map="cpu".')
            check_room((each for each in self.model.modules() if isinstance(each, PackedLayer)), bits)

    def untie_embedding(self) -> None:
        """Gives a tied head a weight of its own, if it or the embedding has a LoRA."""
        model = self.model
        if not self.adapts_tied_weight:
            return
        vars(model).pop("exq_head_was_tied", None)  # From now on, the head may differ from the embedding.
        pair = [model.get_input_embeddings(), model.get_output_embeddings()]
        if self.has_packed_tie:  # Whichever changes gets new tensors anyway.
            record_tie(model, False)
        elif None not in pair and any(isinstance(each, LoraLayer) for each in pair):
            embedding, head = (each.get_base_layer() if isinstance(each, LoraLayer) else each for each in pair)
            if head.weight is embedding.weight:  # PEFT would add the update of either to both.
                head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
                record_tie(model, False)

    def unmerge(self) -> None:
        """Takes out what `merge_adapter` put in, so that the weights are rounded only once."""
        for layer in self.adapters:
            unmerge_layer(layer)

    def reversibly(self, merge_layers: Callable[[], None]) -> None:
        """Runs PEFT's `merge_adapter`, then widens the merged layers' integer siblings, whose values stay exact."""
        for layer in self.adapters:
            restore_siblings(layer)
        merge_layers()
        wrappers = {each: layer for layer in self.adapters for each in packed_layers(layer)}
        for group in fused_groups(self.model):
            if owner := next((wrappers[each] for each in group if each in self.merged), None):
                siblings = [each for each in group if each not in self.merged and not each.layout.encoding]
                owner.exq_siblings = [(wrappers.get(each), Snapshot.of(each)) for each in siblings]
                for each in siblings:
                    widen_layer(each)

    def in_8_bits(self, shows_progress: bool) -> None:
        siblings = widened_with(self.model, self.merged)
        self._merge_and_unload(list(self.layers), widen, shows_progress)
        for layer in siblings:
            widen_layer(layer)
        logger.info("hf-exq: the merge gave %d layers 8 bits.", len(self.merged) + len(siblings))

    def in_own_formats(self, batches: list[torch.Tensor], shows_progress: bool) -> None:
        refined = {name: layer for name, layer in self.layers.items() if self.adapters[layer] and can_refine(layer)}
        if refined:
            merge_on_text(self.model, refined, self.adapters, batches)
        rest = [name for name in self.layers if name not in refined]
        if noisy := next((name for name in rest if self.adapters[self.layers[name]]), None):
            logger.warning(
                "hf-exq: only linear layers of plain integers are calibrated, so %s is merged without.", noisy
            )
        self._merge_and_unload(rest, merge, shows_progress)

    def in_16_bits(self, shows_progress: bool) -> None:
        inside = tuple(f"{name}." for name in self.layers)
        outermost = [name for name in self.layers if not name.startswith(inside)]
        for name in tqdm(outermost, desc="Merging layers", disable=not shows_progress):
            merge_densely(self.model, name, self.adapters)

    def _merge_and_unload(self, names: list[str], rounding: Rounding, shows_progress: bool) -> None:
        """Merges and unwraps one layer at a time, so that an error leaves a model that computes as the adapted one."""
        for name in tqdm(names[::-1], desc="Merging layers", disable=not shows_progress):  # Inner wrappers go first.
            layer = self.layers[name]
            if self.adapters[layer]:
                merge_layer(layer, self.adapters[layer], rounding)
            self.model.set_submodule(name, layer.base_layer)
