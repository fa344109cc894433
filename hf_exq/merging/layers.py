"""Merge one of PEFT's LoRA layers into the packed linear, embedding or experts that it wraps, and take it out again."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.lora import Embedding, Linear

from hf_exq.formats.packed import PackedWeight
from hf_exq.loading.offloading import execution_device, replace_weight
from hf_exq.nn.experts.lora import updates, wraps_stacks
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import PackedLayer, PackedMatrix
from hf_exq.ops.experts.layout import join, runs
from hf_exq.ops.layout import KernelWeight, from_kernel, to_kernel
from hf_exq.quantize.widening import widen

Rounding = Callable[[PackedWeight, torch.Tensor], PackedWeight]  # (old weight, fp32 target) -> new weight


class Snapshot(NamedTuple):
    """What a packed layer held before a merge, in host memory."""

    layer: PackedLayer
    weight: KernelWeight
    bias: torch.Tensor | None

    @classmethod
    def of(cls, layer: PackedLayer) -> "Snapshot":
        bias = None if has_offloaded_params(layer) else getattr(layer, "bias", None)
        return cls(layer, layer.resident_weight().to("cpu"), None if bias is None else bias.detach().cpu())

    @torch.inference_mode(False)
    def restore(self) -> None:
        replace_weight(self.layer, self.weight.to(execution_device(self.layer)))
        _set_bias(self.layer, self.bias)


def is_quantized_lora(module: Any) -> bool:
    is_matrix = isinstance(module, Linear | Embedding) and isinstance(module.base_layer, PackedMatrix)
    return is_matrix or wraps_stacks(module)


def packed_layers(layer: Any) -> list[PackedLayer]:
    """Returns the packed layers that merging PEFT's `layer` changes."""
    base = layer.get_base_layer()
    return [base.stack(role) for role in base.form.roles_in(layer.parameter_name)] if wraps_stacks(layer) else [base]


def _set_bias(base: Any, bias: torch.Tensor | None) -> None:
    if bias is not None and not has_offloaded_params(base):
        base.bias.data = bias.detach().to(base.bias)


@torch.no_grad()
def dense_merge(layer: Any, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    """Returns an fp32 copy of the base, merged by PEFT's own code, which knows every variant. `layer` is unchanged."""
    base, merged = layer.base_layer, layer.merged_adapters
    with align_module_device(base):
        dense = base.to_dense(torch.float32).requires_grad_(False)
    layer.base_layer, layer.merged_adapters = dense, []
    try:
        layer.merge(False, adapters, *args, **kwargs)
    finally:
        layer.base_layer, layer.merged_adapters = base, merged
    return dense


@torch.no_grad()
def expert_targets(layer: Any, adapters: list[str], role: str) -> Iterator[tuple[slice, PackedWeight, torch.Tensor]]:
    """Yields a few experts at a time: their indices, their weights as one packed matrix, and its merged fp32 target."""
    base = layer.get_base_layer()
    outputs = base.form.outputs_of(role)
    for experts, matrix in runs(base.stack(role).resident_weight()):
        packed = from_kernel(matrix)
        target = packed.dequantize()
        for _, a, b, scale, _ in updates(layer, adapters):
            target += scale * (b[experts, outputs].to(target) @ a[experts].to(target)).flatten(0, 1)
        yield experts, packed, target


@torch.inference_mode(False)  # Inference tensors could never be trained through again.
def move_to(base: PackedMatrix, dense: Any, rounding: Rounding) -> None:
    """Gives `base` the weight of `dense`, quantized by `rounding`, and its bias."""
    replace_weight(base, to_kernel(rounding(from_kernel(base.resident_weight()), dense.weight)))
    _set_bias(base, getattr(dense, "bias", None))


@torch.inference_mode(False)
def merge_layer(layer: Any, adapters: list[str], rounding: Rounding, *args: Any, **kwargs: Any) -> None:
    """Adds the adapters to the packed weights. PEFT's layer goes on adding its update until the caller stops it."""
    base = layer.get_base_layer()
    if not wraps_stacks(layer):
        return move_to(base, dense_merge(layer, adapters, *args, **kwargs), rounding)
    merged = {}
    for role in base.form.roles_in(layer.parameter_name):
        targets = expert_targets(layer, adapters, role)
        matrices = [to_kernel(rounding(packed, target)) for _, packed, target in targets]
        merged[role] = join(matrices, base.stack(role).out_features)
    for role, weight in merged.items():
        replace_weight(base.stack(role), weight)


@torch.inference_mode(False)
def widen_layer(layer: PackedLayer) -> None:
    """Converts a layer to 8 bits without adding an update."""
    weight = layer.resident_weight()
    if isinstance(layer, ExpertStack):
        matrices = [to_kernel(widen(from_kernel(matrix))) for _, matrix in runs(weight)]
        replace_weight(layer, join(matrices, layer.out_features))
    else:
        replace_weight(layer, to_kernel(widen(from_kernel(weight))))


@torch.inference_mode(False)
def merge_reversibly(layer: Any, adapters: list[str], *args: Any, **kwargs: Any) -> None:
    """Merges in 8 bits and keeps a snapshot. Earlier merges are redone with this one, so that it rounds only once."""
    adapters = layer.merged_adapters + adapters
    unmerge_layer(layer)
    snapshots = [Snapshot.of(each) for each in packed_layers(layer)]
    merge_layer(layer, adapters, widen, *args, **kwargs)
    layer.exq_snapshots, layer.merged_adapters = snapshots, adapters


def restore_siblings(layer: Any) -> None:
    """Restores the layers that were widened to match this one, except any that has since had a merge of its own."""
    for wrapper, snapshot in vars(layer).pop("exq_siblings", ()):
        if wrapper is None or not wrapper.merged:
            snapshot.restore()


def unmerge_layer(layer: Any) -> None:
    if snapshots := vars(layer).get("exq_snapshots"):
        if not is_quantized_lora(layer):
            raise ValueError("Cannot unmerge, as the model was dequantized since the merge. Load it again.")
        for snapshot in snapshots:
            snapshot.restore()
        layer.exq_snapshots, layer.merged_adapters = None, []
        restore_siblings(layer)
