"""PEFT's layer around a parameter of quantized experts: what it adds, and merging that into the stacks."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_exq.nn.expert_fusion import Update
from hf_exq.nn.lora import active_names, in_use, is_parameter_wrapper
from hf_exq.nn.mixture import QuantExperts
from hf_exq.nn.stock import Unsupported, require_stock
from hf_exq.ops.experts_layout import join, runs
from hf_exq.ops.layout import from_kernel, to_kernel
from hf_exq.quantize.merge import Survival, merge


def wraps_stacks(layer: Any) -> bool:
    if not is_parameter_wrapper(layer):
        return False
    base = layer.get_base_layer()
    return isinstance(base, QuantExperts) and layer.parameter_name in base.form.weights


def updates(layer: Any, adapters: Sequence[str]) -> list[Update]:
    """PEFT's A is [experts * rank, in], and its B [out, rank * experts]. A router's weight counts as one expert."""
    form, found = getattr(layer.get_base_layer(), "form", None), []
    for name in (name for name in adapters if name in layer.lora_A):
        owners, experts = (layer.lora_A[name].weight, layer.lora_B[name].weight), form.experts if form else 1
        a, b = owners[0].unflatten(0, (experts, -1)), owners[1].unflatten(1, (-1, experts)).permute(2, 0, 1)
        if form and form.is_transposed and layer._did_swap_in_out_features:  # Llama 4 does not tell PEFT that it is
            a, b, owners = b.mT, a.mT, owners[::-1]
        found.append(Update(layer.parameter_name, a, b, layer.scaling[name], owners))
    return found


def unwrap(module: Any) -> tuple[Any, list[Update]]:
    """The module inside any of PEFT's layers around its parameters, and what a call would add to those."""
    found: list[Update] = []
    while is_parameter_wrapper(module):
        require_stock(module, "ParamWrapper")
        names = [name for name in active_names(module) if name in module.lora_A]
        if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
            raise Unsupported("an adapter on a mixture is no plain LoRA")
        found, module = found + updates(module, names), module.base_layer
    return in_use(module), found


@torch.inference_mode(False)
@torch.no_grad()
def merge_stacks(layer: Any, adapters: list[str]) -> Survival:
    """Those merged earlier are merged again with them, so that the weights are rounded only once."""
    base, adapters = layer.get_base_layer(), layer.merged_adapters + adapters
    unmerge_stacks(layer)
    merged, survivals = {}, []
    for role in base.form.roles_in(layer.parameter_name):
        stack, outputs, matrices = base.stack(role), base.form.outputs_of(role), []
        for experts, matrix in runs(stack.kernel_weight):
            packed = from_kernel(matrix)
            target = packed.dequantize()
            for _, a, b, scale, _ in updates(layer, adapters):
                target += scale * (b[experts, outputs].to(target) @ a[experts].to(target)).flatten(0, 1)
            packed, survival = merge(packed, target)
            matrices.append(to_kernel(packed))
            survivals.append(survival)
        merged[role] = join(matrices, stack.out_features)
    layer.exq_original = {role: base.stack(role).kernel_weight.to("cpu") for role in merged}
    layer.merged_adapters = adapters
    for role, weight in merged.items():
        base.stack(role).set_kernel_weight(weight)
    return Survival.total(survivals)


@torch.inference_mode(False)
def unmerge_stacks(layer: Any) -> None:
    if originals := getattr(layer, "exq_original", None):
        base = layer.get_base_layer()
        if not isinstance(base, QuantExperts) or any(base.stack(role).qweight.is_meta for role in originals):
            raise ValueError(
                "Cannot unmerge, as the model was dequantized or offloaded since the merge. Load it again."
            )
        for role, weight in originals.items():
            base.stack(role).set_kernel_weight(weight.to(base.stack(role).qweight.device))
        layer.exq_original, layer.merged_adapters = None, []
