"""Refuse a merge that cannot succeed, before any layer changes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from accelerate.utils import has_offloaded_params

from hf_exq.formats.packed import Encoding
from hf_exq.merging.layers import is_quantized_lora
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.sharded import is_sharded, refuse_when_sharded
from hf_exq.ops.launch import lending, library, pinned

_ON_THE_CPU = 'Load the model with device_map="cpu"'
_SCRATCH_BYTES = 8  # per weight of the largest matrix: its fp32 target, and PEFT's update


class NeedsHostMemory(ValueError):
    """The merge would work if the whole model were on the CPU."""


def check_mergeable(name: str, layer: Any, adapters: list[str]) -> None:
    """Raises if these adapters of a LoRA layer cannot be merged. The layer may wrap any module, quantized or not."""
    if is_sharded(layer):
        refuse_when_sharded("merging an adapter")
    base, has_bias = layer.get_base_layer(), any(layer.lora_bias.get(adapter) for adapter in adapters)
    if has_bias and getattr(base, "bias", None) is None:
        raise ValueError(f"Cannot merge a LoRA's bias: {name} has no bias. Keep the adapter unmerged.")
    if adapters and has_offloaded_params(base) and (has_bias or not is_quantized_lora(layer)):
        raise NeedsHostMemory(f"Cannot merge into a dense tensor of {name}, which is offloaded. {_ON_THE_CPU}.")
    for adapter in adapters:
        if not all(each.isfinite().all() for key, each in layer.named_parameters() if adapter in key.split(".")):
            raise ValueError(f"Cannot merge {adapter!r}: it holds NaN or infinity in {name}.")


def check_own_format(name: str, layers: Iterable[PackedLayer]) -> None:
    """Raises for the coarsest of GGUF's types. Their steps add more noise than an update is worth, and the codes of
    IQ1 to IQ3 cannot move one at a time."""
    if any(layer.layout.bits < 4 or layer.layout.encoding == Encoding.IQ_LOW for layer in layers):
        raise ValueError(
            f"Cannot merge in 4 bits: {name} has fewer than 4, which cannot hold an update. "
            "Merge in 8 bits, or keep the adapter unmerged."
        )


def check_room(layers: Iterable[PackedLayer], bits: int) -> None:
    """Raises unless each GPU can hold these layers once they have that many bits."""
    growth, scratch = Counter[Any](), Counter[Any]()
    for layer in layers:
        lending.release(layer.qweight.device)  # A merge works on the device, even on pinned layers.
        if (device := layer.qweight.device).type != "meta" and (bits == 16 or not pinned.holds(layer.qweight)):
            present = 0 if pinned.holds(layer.qweight) else layer.layout.bits
            growth[device] += layer.weight_count * (bits - present) // 8
            scratch[device] = max(scratch[device], _SCRATCH_BYTES * layer.in_features * layer.out_features)
    for device, needed in (growth + scratch).items():
        if (kernels := library.find_cuda(device)) and needed > (free := kernels.free_bytes()):
            raise NeedsHostMemory(
                f"A merge in {bits} bits needs {needed:,} more bytes on {device}, which has {free:,} free. "
                f"{_ON_THE_CPU}, or accept more noise with merge_and_unload(bits=4)."
            )
