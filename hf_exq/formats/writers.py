"""The way out: which format holds a model's layers without loss, with its settings and each layer's tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hf_exq.formats import bitsandbytes, compressed_export, export, scaled_floats
from hf_exq.formats.export import Summary
from hf_exq.formats.module import Origin
from hf_exq.formats.packed import Encoding, PackedWeight, consecutive_groups

_OF_THE_CACHE = ("kv_cache_scheme", "kv_cache_quant_algo")  # whose scales are not loaded


class Layers(NamedTuple):
    """A model's linear layers, by their names in the checkpoint."""

    packed: Mapping[str, Summary]
    dense: list[str]
    head: str
    origins: Mapping[str, Origin]
    dtype: torch.dtype


class Writer(NamedTuple):
    settings: dict[str, Any]
    write: Callable[[str, PackedWeight], dict[str, torch.Tensor]]  # a layer's tensors, by suffix


class DoesNotFit(ValueError):
    """A format cannot hold some layer without loss."""


def _require(format: str, layers: Layers, rules: Mapping[str, Callable[[Summary], Any]]) -> None:
    """`rules` has, for each flaw, whether a layer has it."""
    for flaw, has_it in rules.items():
        if name := next((name for name, layer in layers.packed.items() if has_it(layer)), None):
            raise DoesNotFit(f"{format} cannot hold {name} without loss, as it has {flaw}. Choose another format.")


def _gptq(layers: Layers) -> Writer:
    _require("GPTQ", layers, {"float codes": lambda layer: layer.encoding})
    settings = export.quantization_config(layers.packed, layers.dense, layers.head)
    return Writer(settings, lambda _, weight: export.write(weight, settings["format"]))


def _in_groups_of(size: int, weight: PackedWeight) -> PackedWeight:
    if size == weight.group_size:
        return weight
    sources = weight.group_map[::size].long()
    group_map = consecutive_groups(len(weight.group_map), size, sources.device)
    scales, zeros = weight.scales[:, sources], weight.zeros[:, sources]
    return dataclasses.replace(weight, scales=scales, zeros=zeros, group_map=group_map, group_size=size)


def _awq(layers: Layers) -> Writer:
    """It has one group size, into which larger groups are cut."""
    size = min((layer.group_size for layer in layers.packed.values() if layer.group_size > 0), default=-1)
    rules: dict[str, Callable[[Summary], Any]] = {
        "float codes": lambda layer: layer.encoding,
        "8 bits": lambda layer: layer.bits != 4,
        "act-order": lambda layer: layer.desc_act,
        f"groups that are no multiple of {size}": lambda layer: layer.group_size > 0 and layer.group_size % size,
    }
    _require("AWQ", layers, rules)
    if layers.head in layers.packed:
        raise DoesNotFit("AWQ cannot hold a quantized head. Choose another format.")
    settings = export.awq_config(size, layers.dense, layers.head)
    return Writer(settings, lambda _, weight: export.write(_in_groups_of(size, weight), "gemm"))


def _compressed_tensors(layers: Layers) -> Writer:
    rules: dict[str, Callable[[Summary], Any]] = {
        "bitsandbytes' codes": lambda layer: layer.encoding == Encoding.TABLE,
        "act-order": lambda layer: layer.desc_act,
        "a short last group": lambda layer: layer.group_size > 0 and layer.shape[1] % layer.group_size,
    }
    _require("compressed-tensors", layers, rules)
    symmetric = all(layer.sym for layer in layers.packed.values())
    settings = compressed_export.quantization_config(layers.packed, layers.dense, symmetric)
    return Writer(settings, lambda _, weight: compressed_export.write(weight, symmetric))


def _bitsandbytes(layers: Layers, settings: dict[str, Any] | None) -> Writer:
    if name := next((name for name, layer in layers.packed.items() if layer.encoding != Encoding.TABLE), None):
        raise DoesNotFit(
            f"No format holds both bitsandbytes' layers and {name}. Load it without quantize_head to save it."
        )
    settings = settings or bitsandbytes.quantization_config(layers.dense, layers.dtype)
    return Writer(settings, lambda name, weight: bitsandbytes.write(weight, layers.origins.get(name), layers.dtype))


def _source_settings(layers: Layers) -> dict[str, Any] | None:
    """Those of the checkpoint, if its float layers are still all that is packed."""
    origins = layers.origins
    schemes = {name: (layer.encoding, layer.group_size) for name, layer in layers.packed.items()}
    if schemes != {name: (each.module.encoding, each.module.group_size) for name, each in origins.items()}:
        return None
    raw = next(iter(origins.values())).module.settings.raw
    return {key: copy.deepcopy(value) for key, value in raw.items() if not (key in _OF_THE_CACHE and value)}


FORMATS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def choose_writer(layers: Layers, format: str | None = None) -> Writer:
    """By default integers become GPTQ, and floats what they were read from."""
    encodings = {layer.encoding for layer in layers.packed.values()}
    if format or encodings <= {Encoding.INTEGER}:
        return FORMATS[format or "gptq"](layers)
    settings = _source_settings(layers)
    if Encoding.TABLE in encodings:
        return _bitsandbytes(layers if settings else layers._replace(origins={}), settings)
    if settings is None:
        return _compressed_tensors(layers)
    return Writer(settings, lambda name, weight: scaled_floats.write(weight, layers.origins[name]))
