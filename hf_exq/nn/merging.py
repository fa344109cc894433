"""Merge PEFT's LoRA layer into the `QuantLinear` that it wraps, and take it out again."""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear
from torch import nn

from hf_exq.log import logger
from hf_exq.nn.linear import QuantLinear
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.ops.layout import KernelWeight, from_kernel, to_kernel
from hf_exq.quantize.merge import Survival, merge


class Original(NamedTuple):
    """What a merge replaced, in host memory."""

    weight: KernelWeight
    bias: torch.Tensor | None


def _set_bias(base: QuantLinear, bias: torch.Tensor | None) -> None:
    if bias is not None:
        base.bias.data = bias.detach().to(base.bias)


def wraps_quantized(module: Any) -> bool:
    return isinstance(module, Linear) and isinstance(module.base_layer, QuantLinear)


def check_resident(name: str, layer: Any) -> None:
    """For an adapter's layer around any module."""
    if is_sharded(layer):
        refuse_when_sharded("merging an adapter")
    if any(parameter.is_meta for parameter in layer.base_layer.parameters()):
        raise ValueError(
            f"Cannot merge into {name}, which is offloaded. "
            'Load the model with device_map="cpu", or hide the GPUs with CUDA_VISIBLE_DEVICES=.'
        )


def check_mergeable(name: str, layer: Any, adapters: list[str]) -> None:
    check_resident(name, layer)
    for adapter in adapters:
        if layer.lora_bias.get(adapter) and layer.base_layer.bias is None:
            raise ValueError(f"Cannot merge the LoRA bias of {adapter!r}: {name} has no bias. Keep it unmerged.")
        if not all(each.isfinite().all() for key, each in layer.named_parameters() if adapter in key.split(".")):
            raise ValueError(f"Cannot merge {adapter!r}: it holds NaN or infinity in {name}.")


@torch.no_grad()
def dense_merge(layer: Any, adapters: list[str], *args: Any, **kwargs: Any) -> nn.Linear:
    """What PEFT's own merge, which knows every variant, makes of an fp32 copy of the base. `layer` stays as it is."""
    base, merged = layer.base_layer, layer.merged_adapters
    dense = base.to_dense(torch.float32).requires_grad_(False)
    layer.base_layer, layer.merged_adapters = dense, []
    try:
        layer.merge(False, adapters, *args, **kwargs)
    finally:
        layer.base_layer, layer.merged_adapters = base, merged
    return dense


def move_to(base: QuantLinear, dense: nn.Linear) -> Survival:
    weight, survival = merge(from_kernel(base.kernel_weight), dense.weight)
    base.set_kernel_weight(to_kernel(weight))
    _set_bias(base, dense.bias)
    return survival


@torch.inference_mode(False)  # or the layer could never be trained through again
def merge_layer(layer: Any, adapters: list[str], *args: Any, **kwargs: Any) -> Survival:
    """Those merged earlier are merged again with them, so that the weight is rounded only once."""
    base, adapters = layer.base_layer, layer.merged_adapters + adapters
    unmerge_layer(layer)
    original = Original(base.kernel_weight.to("cpu"), None if base.bias is None else base.bias.detach().cpu())
    survival = move_to(base, dense_merge(layer, adapters, *args, **kwargs))
    layer.exq_original, layer.merged_adapters = original, adapters
    return survival


@torch.inference_mode(False)
def unmerge_layer(layer: Any) -> None:
    if original := getattr(layer, "exq_original", None):
        base = layer.base_layer
        if not isinstance(base, QuantLinear) or base.qweight.is_meta:
            raise ValueError(
                "Cannot unmerge, as the model was dequantized or offloaded since the merge. Load it again."
            )
        base.set_kernel_weight(original.weight.to(base.qweight.device))
        _set_bias(base, original.bias)
        layer.exq_original, layer.merged_adapters = None, []


def log_survival(survivals: list[Survival], remark: str) -> None:
    if survivals and (total := Survival.total(survivals)).update:
        logger.warning(
            "hf-exq: merging into quantized weights is lossy. In %d layers, %.0f%% of the update survived, with "
            "rounding noise of %.1f times its size, which costs some quality. %s",
            len(survivals), 100 * total.kept / total.update, (total.error / total.update) ** 0.5, remark,
        )  # fmt: skip
