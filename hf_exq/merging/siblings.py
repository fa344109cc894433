"""Find a merged layer's siblings: the layers that share its matmul, and so must be widened to 8 bits with it."""

from collections.abc import Collection

from torch import nn

from hf_exq.formats.writers.fused_modules import fused_module
from hf_exq.nn.adapter_fit import unwrapped
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.linear import PackedLayer


def _is_from_gguf(model: nn.Module) -> bool:
    return getattr(getattr(model, "hf_quantizer", None), "gguf", None) is not None


def fused_groups(model: nn.Module) -> list[list[PackedLayer]]:
    """Groups the packed layers that must share a format, being one matmul on the engine or one module in vLLM.

    A model that was read from GGUF has none, since that format gives each tensor its own type.
    """
    if _is_from_gguf(model):
        return []
    groups: dict[str, list[PackedLayer]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            own = unwrapped(name)
            module = own.rpartition(".")[0] if isinstance(layer, ExpertStack) else fused_module(own)
            groups.setdefault(module, []).append(layer)
    return list(groups.values())


def widened_with(model: nn.Module, merged: Collection[PackedLayer]) -> list[PackedLayer]:
    """Returns the merged layers' siblings, and all float layers if no checkpoint could hold them beside integers."""
    if not merged or _is_from_gguf(model):
        return []
    layers = [each for each in model.modules() if isinstance(each, PackedLayer)]
    needed = {layer for group in fused_groups(model) if any(each in merged for each in group) for layer in group}
    # Only compressed-tensors mixes floats and integers. It takes neither bitsandbytes' codes nor a short last group.
    layouts = [layer.layout for layer in layers if layer not in merged and layer not in needed]
    if any(each.traits.has_table for each in layouts) or any(map(_has_short_group, layers)):
        needed.update(layer for layer in layers if layer.layout.encoding)
    return [layer for layer in layers if layer in needed and layer not in merged]


def _has_short_group(layer: PackedLayer) -> bool:
    return layer.in_features % 32 != 0 or layer.in_features % abs(layer.layout.group_size) != 0
