"""Finds a width and group size in which vLLM reads each layer, and converts weights to them exactly."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import torch

from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.packed import PackedWeight, consecutive_groups
from hf_exq.formats.writers.fused_modules import fused_modules
from hf_exq.formats.writers.gptq_awq import Summary

_GROUP_SIZES = (32, 64, 128)  # the sizes that vLLM's kernels take, besides one group for each output


def _common_scheme(module: str, layers: Mapping[str, Summary]) -> dict[str, Summary]:
    """Give the layers of one fused module the same width and group size."""
    if len({layer.encoding for layer in layers.values()}) > 1:
        raise DoesNotFit(f"the layers of its module {module} have different kinds of codes")
    if any(layer.encoding for layer in layers.values()):
        return dict(layers)
    if name := next((name for name, layer in layers.items() if layer.desc_act), None):
        raise DoesNotFit(f"{name} has act-order")
    bits, size = max(layer.bits for layer in layers.values()), -1
    if sizes := {layer.group_size for layer in layers.values()} - {-1}:
        size = math.gcd(max(_GROUP_SIZES), *sizes, *(layer.shape[1] for layer in layers.values()))
        if size not in _GROUP_SIZES:
            raise DoesNotFit(f"the groups of its module {module} cannot be cut into groups of 32 inputs")
    widened = {"bits": bits, "sym": True, "needs_v2": False}
    return {
        name: layer._replace(group_size=size, **({} if layer.bits == bits else widened))  # type: ignore[arg-type]
        for name, layer in layers.items()
    }


def schemes_for_vllm(packed: Mapping[str, Summary], dense: Collection[str]) -> dict[str, Summary]:
    """Return `packed` with one scheme for the layers of each fused module, or raise DoesNotFit with the reason."""
    fitted: dict[str, Summary] = {}
    for module, names in fused_modules([*packed, *dense]).items():
        layers = {name: packed[name] for name in names if name in packed}
        if 0 < len(layers) < len(names):
            raise DoesNotFit(f"its module {module} would be partly quantized and partly dense")
        fitted |= _common_scheme(module, layers) if layers else {}
    return {name: fitted[name] for name in packed}


def as_integers(weight: PackedWeight) -> PackedWeight:
    """Return Q5_0 and IQ4_NL, whose levels are small integers, as 8-bit integers. Other weights stay as they are."""
    traits = weight.encoding.traits
    if not traits.is_block or traits.offset_sign or traits.has_super_scales:
        return weight
    codes = (weight.levels - traits.zero + 128).to(torch.uint8)[weight.codes.int()]
    zeros = torch.full_like(weight.zeros, 128)
    return PackedWeight(codes, weight.scales.half(), zeros, weight.group_map, 8, weight.group_size)


def in_scheme(weight: PackedWeight, bits: int, group_size: int) -> PackedWeight:
    """Return the weight with the same values, but with more bits or in smaller groups."""
    if bits != weight.bits:  # Wider codes have room to absorb the zero points, so the result is symmetric.
        middle = 1 << (bits - 1)
        codes = weight.codes + (middle - weight.zeros)[:, weight.group_map.long()]
        weight = dataclasses.replace(weight, codes=codes, zeros=weight.zeros.clone().fill_(middle), bits=bits)
    if group_size == weight.group_size:
        return weight
    sources = weight.group_map[::group_size].long()
    group_map = consecutive_groups(len(weight.group_map), group_size, sources.device)
    scales, zeros = weight.scales[:, sources], weight.zeros[:, sources]
    return dataclasses.replace(weight, scales=scales, zeros=zeros, group_map=group_map, group_size=group_size)
