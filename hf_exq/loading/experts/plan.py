"""Decides from the headers whether each mixture becomes packed stacks, becomes separate layers, or stays dense."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_exq.formats.errors import unsupported
from hf_exq.formats.module import PackedModule
from hf_exq.formats.readers import mxfp4
from hf_exq.formats.readers.registry import packed_module_of
from hf_exq.formats.readers.scaled_floats import E4M3
from hf_exq.loading.experts.gguf import gguf_sources
from hf_exq.loading.experts.listed import Assembled, plan_listed
from hf_exq.loading.experts.mixture import MixturePlan, find_mixtures, is_stacking, warn_dense_experts
from hf_exq.loading.experts.separate import can_separate, separate_experts, slices_of_stacks
from hf_exq.loading.experts.sources import block_sources, dense_sources, has_dense_stacks, packed_sources
from hf_exq.loading.experts.stacked import find_stacks, fp8_sources
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.files.tensors import TensorSlice
from hf_exq.loading.names import KeyMap
from hf_exq.loading.selection import ROUTERS, excluded_modules
from hf_exq.log import warn_once

_ROUTER = re.compile(rf"(.*?)\.({'|'.join(ROUTERS)})\b")


@dataclass
class Mixtures:
    """The plans for all of a model's mixtures, and what they leave for the other layers."""

    rest: Checkpoint  # the checkpoint without the tensors that the stacks are made of
    transforms: list[Any]  # transformers' weight conversions that still apply
    stacked: list[MixturePlan] = field(default_factory=list)
    slices: dict[str, TensorSlice] = field(default_factory=dict)  # separate layers' weights, cut from stored stacks
    assembled: dict[str, Assembled] = field(default_factory=dict)  # by the names of the model's parameters
    unflipped: set[str] = field(default_factory=set)  # `StoredStacks.unflipped` of the mixtures that stay dense
    excluded: set[str] = field(default_factory=set)  # the experts' layers that modules_to_not_convert names
    matched: set[str] = field(default_factory=set)  # the patterns that name those layers

    @property
    def packed(self) -> dict[str, PackedModule]:
        return {layer: module for mixture in self.stacked for layer, module in mixture.packed.items()}

    def routers(self, linears: Iterable[str]) -> set[str]:
        """Pick out the routers. They stay dense: they are tiny and sensitive, and other engines expect that."""
        parents = {each.name.rpartition(".")[0] for each in self.stacked}
        return {name for name in linears if (match := _ROUTER.match(name)) and match[1] in parents}

    @property
    def parameters(self) -> set[str]:
        """The model's parameters that we fill, so that transformers need not find them in the checkpoint."""
        weights = {f"{each.name}.{weight}" for each in self.stacked for weight in each.form.weights}
        biases = {f"{each.name}.{weight}_bias" for each in self.stacked if each.biases for weight in each.form.weights}
        return weights | biases | {f"{layer}.weight" for layer in self.slices} | self.assembled.keys()


def plan_mixtures(model: Any, checkpoint: Checkpoint, transforms: list[Any], skipped: list[str] | None) -> Mixtures:
    """Plan every mixture. Experts that cannot be stacked become separate layers now, to be planned like any others."""
    plan, mixtures = Mixtures(checkpoint, transforms), find_mixtures(model, checkpoint, transforms)
    if not mixtures:
        return plan
    own_keys = {key for each in mixtures for key in each.own_keys}
    keymap = KeyMap(checkpoint.index.keys() - own_keys, transforms, model.state_dict(), model.base_model_prefix)
    plan.excluded, plan.matched = _excluded(mixtures, keymap, skipped)
    is_packed = bool(checkpoint.settings) and any(
        packed_module_of(key) or key.endswith(mxfp4.ENDINGS) or info.dtype == E4M3 or info.is_gguf_blocks
        for key, info in checkpoint.index.items()
    )
    separate = []
    for mixture in mixtures:
        stored = find_stacks(mixture.name, mixture.form, checkpoint, keymap)
        plan.unflipped.update(stored.unflipped if stored else ())
        if mixture.listed_prefix:
            quantizes = not is_packed and plan.excluded.isdisjoint(mixture.all_layers)
            mixture.sources, dense = plan_listed(mixture, checkpoint, quantizes)
            plan.assembled |= dense
            if not mixture.sources:
                continue
        elif (
            whole := gguf_sources(mixture.form, checkpoint, stored)
            or block_sources(mixture, checkpoint)
            or fp8_sources(mixture.form, checkpoint, stored)
        ):
            mixture.sources = whole
        elif is_packed:
            if not any(map(packed_module_of, mixture.own_keys)):
                continue
            mixture.sources = packed_sources(mixture, checkpoint)
        elif plan.excluded.issuperset(mixture.all_layers):
            continue
        elif plan.excluded.isdisjoint(mixture.all_layers):
            mixture.sources = dense_sources(mixture, checkpoint, keymap, stored)
        if mixture.sources:
            plan.stacked.append(mixture)
        elif can_separate(mixture.stock, mixture.form) and (
            mixture.prefix or has_dense_stacks(mixture, checkpoint, keymap)
        ):
            separate.append(mixture)
        elif is_packed:
            what = f"experts that differ or lack tensors, as those in {mixture.prefix} do, in a {type(model).__name__}"
            raise unsupported(checkpoint.name, what)
        else:
            warn_dense_experts(model)

    # Some mixtures share stored tensors. If transformers loads one of them, it needs those tensors, so it loads all.
    left = [f"{each.name}.{weight}" for each in mixtures if not each.sources for weight in each.form.weights]
    needed = {key for name in left if name in keymap.conversions for key, _ in keymap.conversions[name].inputs}
    plan.stacked = [each for each in plan.stacked if needed.isdisjoint(each.keys)]
    taken = {key for each in plan.stacked for key in each.keys}.union(*(each.keys for each in plan.assembled.values()))
    plan.unflipped -= taken
    index = {key: info for key, info in checkpoint.index.items() if key not in taken}
    plan.rest = dataclasses.replace(checkpoint, index=index)
    if separate:
        name = separate[0].name
        warn_once(f"the experts of {name} differ in how they are quantized, so they run one by one, which is slow.")
        plan.transforms = [transform for transform in transforms if not is_stacking(transform)]
        for mixture in mixtures:  # Without the stacking transforms, dense experts must be separate too.
            if not mixture.sources and (mixture.prefix or mixture in separate):
                model.set_submodule(mixture.name, separate_experts(mixture.stock, mixture.form, mixture.names))
                if not mixture.prefix:
                    plan.slices |= slices_of_stacks(mixture.name, mixture.form, mixture.names, keymap.renamed)
    return plan


def _excluded(mixtures: list[MixturePlan], keymap: KeyMap, patterns: list[str] | None) -> tuple[set[str], set[str]]:
    """Return the experts' layers that `patterns` name, and the patterns that match, as if each expert had layers."""
    if not patterns:
        return set(), set()
    keys = {}
    for mixture in mixtures:
        for role in mixture.form.roles:
            stack = f"{mixture.name}.{mixture.form.weight_of(role)}"
            whole = keymap.renamed.get(stack) or keymap.converted.get(stack, stack)
            for layer, stored in zip(mixture.layers(role), mixture.layers(role, mixture.prefix), strict=True):
                keys[f"{layer}.weight"] = f"{stored}.weight" if mixture.prefix else whole
    linear = nn.Linear(1, 1, bias=False, device="meta")
    layers = ((key.removesuffix(".weight"), linear) for key in keys)
    excluded, unmatched = excluded_modules(layers, patterns, keys)
    return excluded, set(patterns).difference(unmatched)
