"""Decides from a checkpoint's headers what each layer becomes, and puts placeholders into the model's skeleton."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_exq.config import ExqConfig
from hf_exq.formats.errors import ShapeError, unsupported
from hf_exq.formats.module import SCALE_DTYPES, PackedModule
from hf_exq.formats.packed import Encoding
from hf_exq.formats.readers.bitsandbytes import BLOCK_SIZES
from hf_exq.formats.readers.registry import describe, packed_module_of
from hf_exq.loading.activations import scale_activations
from hf_exq.loading.checks import check_agreement, check_missing, mismatched_parameters, report_unused_layers
from hf_exq.loading.experts.listed import Assembled
from hf_exq.loading.experts.mixture import MixturePlan, StackSource
from hf_exq.loading.experts.plan import plan_mixtures
from hf_exq.loading.experts.sources import DenseExperts, PackedExperts
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.files.tensors import TensorSlice
from hf_exq.loading.names import KeyMap
from hf_exq.loading.selection import block_linears, excluded_modules, features, is_plain_linear, is_written_to
from hf_exq.loading.tables import StoredTable, plan_tables, without_tables
from hf_exq.loading.unbuilt import check_overrides
from hf_exq.loading.unused import check_unused
from hf_exq.log import warn_once
from hf_exq.nn.embedding import can_pack, stand_in, tie_packed
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import QuantLinear
from hf_exq.ops.experts.layout import placeholder
from hf_exq.ops.layout import KernelWeight, Layout
from hf_exq.quantize.rounding import common_group_size, default_group_size


@dataclass
class Plan:
    """The weights that we load rather than transformers, by the names of their modules in the model."""

    checkpoint: Checkpoint
    transforms: list[Any]  # the conversions that transformers applies to the other tensors
    quantized: dict[str, PackedModule | TensorSlice | StackSource] = field(default_factory=dict)
    dense: dict[str, PackedModule | TensorSlice] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)  # head -> the packed embedding whose weight it shares
    mixtures: list[MixturePlan] = field(default_factory=list)  # the mixtures whose stacks are in `quantized`
    assembled: dict[str, Assembled] = field(default_factory=dict)  # by the names of dense parameters
    tables: dict[str, StoredTable] = field(default_factory=dict)  # embeddings whose rows stay in the files
    unflipped: set[str] = field(default_factory=set)  # keys of stacks that transformers must be given transposed
    extra_biases: dict[str, str] = field(default_factory=dict)  # layer -> key of a bias that the model lacks
    unused_biases: list[str] = field(default_factory=list)  # keys that are harmless only if all zero
    activation_scales: list[str] = field(default_factory=list)  # keys of AWQ's activation scales
    transposed: set[str] = field(default_factory=set)  # GPT-2's Conv1D, whose dense weight is [in, out]
    packed_on_host: set[str] = field(default_factory=set)  # layers whose GPU has no room to pack them
    pinned: dict[str, torch.Tensor] = field(default_factory=dict)  # host memory for what overflows the GPU
    cache_limit: int | None = None  # the GPU's limit, if what it has spare is to cache the pinned experts
    kept: Path | None = None  # the cache's entry with the quantized layers, if they were calibrated before
    is_left_empty: bool = False  # whether the quantized layers stay placeholders, for another rank to fill
    is_checked: bool = False  # whether the settings have been tested against the data

    @property
    def packed_modules(self) -> list[PackedModule]:
        """The packed layers that the settings describe, with the first expert standing for each stack."""
        sources = (self.quantized | self.dense).values()
        modules = (source.modules[0] if isinstance(source, PackedExperts) else source for source in sources)
        return [module for module in modules if isinstance(module, PackedModule) and not module.gguf]

    @property
    def is_from_dense(self) -> bool:
        return all(isinstance(source, TensorSlice | DenseExperts) for source in self.quantized.values())

    @property
    def keys(self) -> set[str]:
        """The keys of the tensors that the planned weights are made of."""
        sources: list[Any] = [*self.mixtures, *self.assembled.values(), *self.tables.values()]
        sources += (self.quantized | self.dense).values()
        keys = ([each.key] if isinstance(each, TensorSlice) else each.keys for each in sources)
        return set(self.extra_biases.values()).union(*keys)


def plan_load(
    model: Any, checkpoint: Checkpoint, options: ExqConfig, transforms: list[Any], ignore_mismatched_sizes: bool
) -> Plan:
    """Check the checkpoint against the model, replace the layers to quantize with placeholders, and return the plan."""
    check_overrides(model, checkpoint, transforms)
    tables = plan_tables(model, checkpoint, transforms)
    mixtures = plan_mixtures(model, without_tables(checkpoint, tables), transforms, options.modules_to_not_convert)
    plan = Plan(checkpoint, mixtures.transforms, dense=dict(mixtures.slices), mixtures=mixtures.stacked)
    plan.assembled, plan.unflipped, plan.tables = mixtures.assembled, mixtures.unflipped, tables
    checkpoint, transforms = mixtures.rest, mixtures.transforms
    if checkpoint.settings:
        plan.activation_scales = scale_activations(model, checkpoint, transforms)
    # A packed module goes where a dense `weight` of its name would.
    packed_weights = {f"{name}.weight" for name in map(packed_module_of, checkpoint.index) if name}
    keys = checkpoint.index.keys() | packed_weights
    state = model.state_dict()
    keymap = KeyMap(keys, transforms, state, model.base_model_prefix)
    _check_unconverted(checkpoint, keymap, packed_weights, state)
    packed, renewed = _packed_modules(model, checkpoint, keymap, ignore_mismatched_sizes)
    planned = {f"{name}.weight" for name in [*packed, *renewed]} | mixtures.parameters
    mismatched = mismatched_parameters(model, checkpoint, keymap, planned, ignore_mismatched_sizes)
    check_missing(model, checkpoint, keymap, planned)
    report_unused_layers(model, checkpoint, keymap)

    weights = {f"{name}.weight": part.key for name, part in mixtures.slices.items()}
    stored = keymap.converted | keymap.renamed | weights
    excluded, unmatched = excluded_modules(model.named_modules(), options.modules_to_not_convert, stored)
    for pattern in (each for each in unmatched if each not in mixtures.matched):
        warn_once(f"modules_to_not_convert lists {pattern!r}, which matches no module of {type(model).__name__}.")
    for name in mismatched:
        del keymap.renamed[name]  # Nothing may be quantized from a tensor of the wrong shape.
    if all_packed := packed | mixtures.packed:
        check_agreement(options, checkpoint.name, all_packed, excluded | mixtures.excluded)
        _plan_reading(plan, model, packed)
        dropped = tuple(f"{module}." for module in renewed.values())
        used = {key for key in checkpoint.index if keymap.targets[key] in state or key.startswith(dropped)}
        plan.unused_biases = check_unused(model, checkpoint, keymap, used | plan.keys)
    else:
        _plan_rounding(plan, model, keymap, excluded | mixtures.routers(block_linears(model)))
    head = _plan_head(plan, model, keymap, options, excluded) if options.head_bits else None
    if not (plan.quantized or plan.mixtures):
        remedy = "Shorten modules_to_not_convert, or load" if excluded else "Load"
        raise ValueError(
            f"{type(model).__name__} from {checkpoint.name} has no linear layer left to quantize in a stack of "
            f"blocks. {remedy} it without ExqConfig."
        )
    sizes = {name: features(model.get_submodule(name)) for name in plan.quantized}
    widths = [sizes[name][0] for name, each in plan.quantized.items() if isinstance(each, TensorSlice)]
    widths += [size for each in plan.mixtures if not each.packed for size in (each.form.hidden, each.form.inner)]
    usual = options.group_size or common_group_size(widths)
    for name, source in plan.quantized.items():
        _install_placeholder(plan, model, name, _planned_layout(source, *sizes[name], options, usual, name == head))
    for tied_head, embedding in plan.tied.items():
        tie_packed(model, tied_head, embedding)
    for mixture in plan.mixtures:
        _install_stacks(plan, model, mixture, options, usual)
    return plan


def _check_unconverted(
    checkpoint: Checkpoint, keymap: KeyMap, packed_weights: set[str], state: Mapping[str, Any]
) -> None:
    built = {name.rpartition(".")[0] for name in state}
    for name, key in keymap.converted.items():
        if name.rpartition(".")[0] not in built:
            continue
        if key in packed_weights or packed_module_of(key) or checkpoint.index[key].dtype.itemsize == 1:
            module = packed_module_of(key) or key.removesuffix(".weight")
            raise unsupported(checkpoint.name, f"packed modules such as {module}, which transformers turns into {name}")


def _packed_modules(
    model: Any, checkpoint: Checkpoint, keymap: KeyMap, ignore_mismatched_sizes: bool
) -> tuple[dict[str, PackedModule], dict[str, str]]:
    """Return the packed layers that fit the model, and the stored names of those whose shapes do not."""
    settings, index = checkpoint.settings, checkpoint.index
    packed, renewed = {}, {}
    for name, module in model.named_modules():
        if getattr(getattr(module, "weight", None), "ndim", None) != 2:
            continue
        key = keymap.renamed.get(f"{name}.weight", f"{name}.weight")
        if isinstance(module, nn.Embedding) and key not in index and f"{name}.weight" in keymap.renamed:
            raise unsupported(checkpoint.name, f"quantized embeddings, such as {name}")
        try:
            if described := describe(settings, key.removesuffix(".weight"), index, *features(module)):
                packed[name] = described
        except ShapeError:
            if not ignore_mismatched_sizes:
                raise
            warn_once(f"the packed weight of {name} has another size than the model's, so it is initialised anew.")
            renewed[name] = key.removesuffix(".weight")
    return packed, renewed


def _plan_reading(plan: Plan, model: Any, packed: dict[str, PackedModule]) -> None:
    for name, source in packed.items():
        module = model.get_submodule(name)
        if isinstance(module, nn.Embedding):
            _plan_embedding(plan, model, name, source)
            continue
        if not is_plain_linear(module) or is_written_to(model, name):
            warn_once(f"{type(module).__name__} is more than a linear layer, so its packed weight is loaded dense.")
            plan.dense[name] = source
            continue
        plan.quantized[name] = source
        if module.bias is None and (bias := plan.checkpoint.index.get(f"{source.name}.bias")):
            if bias.shape != (source.out_features,) or bias.dtype not in SCALE_DTYPES:
                raise source.error("bias", f"is {bias}, not {source.out_features} floats")
            plan.extra_biases[name] = f"{source.name}.bias"
        _untie(model, name)


def _plan_embedding(plan: Plan, model: Any, name: str, source: PackedModule) -> None:
    """Keep an embedding packed, together with a head that is tied to it and has no weight of its own."""
    tied = [target for target, own in model.all_tied_weights_keys.items() if own == f"{name}.weight"]
    heads = [target.removesuffix(".weight") for target in tied if target not in plan.checkpoint.index]
    if getattr(model.config, "distributed_config", None):
        warn_once("under tensor parallelism the packed embedding is loaded dense.")
    elif not (
        can_pack(model.get_submodule(name)) and all(is_plain_linear(model.get_submodule(each)) for each in heads)
    ):
        warn_once(f"{name} or the head that is tied to it is more than a plain layer, so it is loaded dense.")
    else:
        plan.quantized |= dict.fromkeys([name, *heads], source)
        plan.tied |= dict.fromkeys(heads, name)
        return
    plan.dense[name] = source


def _untie(model: Any, name: str) -> str | None:
    """Untie a packed head from the embedding, and return the name of the parameter that it was tied to."""
    if partner := model.all_tied_weights_keys.pop(f"{name}.weight", None):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.exq_head_was_tied = True  # An adapter that changes the embedding ties them again.
    return partner


def _plan_head(plan: Plan, model: Any, keymap: KeyMap, options: ExqConfig, excluded: set[str]) -> str:
    def refusal(reason: str) -> ValueError:
        return ValueError(f"ExqConfig(quantize_head={options.quantize_head}): {reason}. Leave the option out.")

    head = model.get_output_embeddings()
    if head is None or not is_plain_linear(head):
        raise refusal(f"{type(model).__name__} has no linear output head")
    name = next(name for name, module in model.named_modules() if module is head)
    if name in excluded:
        raise refusal(f"modules_to_not_convert lists {name}")
    if isinstance(packed := plan.quantized.get(name), PackedModule):
        if options.quantize_head is not True and packed.bits != options.head_bits:
            raise refusal(f"the head of {plan.checkpoint.name} is already quantized, to {packed.stored_bits} bits")
        return name
    own, tied = f"{name}.weight", model.all_tied_weights_keys
    if tied.get(own, "").removesuffix(".weight") in plan.dense:
        raise refusal(f"the head of {plan.checkpoint.name} is its quantized embedding")
    if own in tied.values() or list(tied.values()).count(tied.get(own)) > 1 or f"{name}.bias" in tied:
        raise refusal(f"the head of {type(model).__name__} cannot be untied from the model's other weights")
    partner = _untie(model, name)
    key = keymap.renamed.get(own) or keymap.renamed.get(partner or own)
    if key not in plan.checkpoint.index:
        raise refusal(f"{plan.checkpoint.name} has no tensor that is {name} as it is")
    plan.quantized[name] = TensorSlice(key)
    if partner and keymap.renamed.get(partner, key) == key:  # We take the only tensor, so we load the embedding too.
        plan.dense[partner.removesuffix(".weight")] = TensorSlice(key)
    return name


def _plan_rounding(plan: Plan, model: Any, keymap: KeyMap, excluded: set[str]) -> None:
    if plan.checkpoint.settings:
        warn_once(f"{plan.checkpoint.name} has quantization settings but only dense weights, which are now quantized.")
    for name in block_linears(model):
        if name in excluded:
            continue
        key, kind = keymap.renamed.get(f"{name}.weight"), name.rpartition(".")[2]
        if name in plan.dense:
            plan.quantized[name] = plan.dense.pop(name)
        elif is_written_to(model, name):
            warn_once(f"{kind} layers stay dense: {type(model).__name__} changes their weights as it runs.")
        elif key and key.endswith(".weight"):  # Packed tensors need a module's name to be saved under.
            plan.quantized[name] = TensorSlice(key)
        elif key or f"{name}.weight" in keymap.converted:
            warn_once(f"{kind} layers stay dense: transformers derives them from other tensors.")


def _planned_layout(
    source: Any, inputs: int, outputs: int, options: ExqConfig, group_size: int | None, is_head: bool = False
) -> Layout:
    if isinstance(source, PackedModule):
        return Layout.planned(source)
    if options.codes == "nf4" and not is_head:
        return Layout.consecutive(inputs, outputs, 4, math.gcd(BLOCK_SIZES[0], inputs), encoding=Encoding.TABLE)
    bits = options.head_bits if is_head else options.bits
    symmetric = options.symmetric is not False
    return Layout.consecutive(inputs, outputs, bits, group_size or default_group_size(inputs), symmetric)


def _install_placeholder(plan: Plan, model: Any, name: str, layout: Layout) -> None:
    """Replace a layer with a packed one on the meta device, of the size that the headers suggest."""
    module, weight = model.get_submodule(name), KernelWeight.placeholder(layout)
    if isinstance(module, nn.Embedding):
        model.set_submodule(name, stand_in(module, weight))
    else:
        model.set_submodule(name, QuantLinear(weight, module.bias, module.weight.dtype))
    if isinstance(module, Conv1D):
        plan.transposed.add(name)


def _install_stacks(plan: Plan, model: Any, mixture: MixturePlan, options: ExqConfig, group_size: int | None) -> None:
    form, stacks = mixture.form, {}
    for role, source in mixture.sources.items():
        layout = _planned_layout(next(iter(source.modules), None), *form.features(role), options, group_size)
        weight = placeholder(form.experts, KernelWeight.placeholder(layout))
        stacks[role] = ExpertStack(weight, mixture.stock.down_proj.dtype)
        plan.quantized[f"{mixture.name}.{role}_stack"] = source
    model.set_submodule(mixture.name, QuantExperts(mixture.stock, form, stacks, mixture.names))
