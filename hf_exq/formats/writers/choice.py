"""Chooses a format that holds a model's layers without loss, and gives its settings and each layer's tensors."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hf_exq.formats.errors import DoesNotFit
from hf_exq.formats.module import Origin
from hf_exq.formats.packed import Encoding, PackedWeight
from hf_exq.formats.readers import bitsandbytes, scaled_floats
from hf_exq.formats.writers import compressed_tensors, gptq_awq
from hf_exq.formats.writers.fused_modules import fused_modules
from hf_exq.formats.writers.gptq_awq import Summary
from hf_exq.formats.writers.schemes import in_scheme, schemes_for_vllm

_KV_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")  # left out of a save, as their scales are not loaded


class Layers(NamedTuple):
    """A model's linear layers, by their names in the checkpoint."""

    packed: Mapping[str, Summary]
    dense: list[str]
    head: str
    origins: Mapping[str, Origin]
    dtype: torch.dtype
    names_in_model: Mapping[str, str]  # each layer's name after transformers has renamed it
    suits_awq: bool  # whether to prefer AWQ to compressed-tensors for layers with zero points


class Writer(NamedTuple):
    settings: dict[str, Any]
    write: Callable[[str, PackedWeight], dict[str, torch.Tensor]]  # a layer's tensors, by suffix
    vllm_obstacle: str | None = None  # why vLLM refuses the checkpoint, if it does


def _require(format: str, layers: Layers, rules: Mapping[str, Callable[[Summary], Any]]) -> None:
    """Raise DoesNotFit if a layer has a flaw. `rules` maps the description of each flaw to a test for it."""
    for flaw, has_it in rules.items():
        if name := next((name for name, layer in layers.packed.items() if has_it(layer)), None):
            raise DoesNotFit(f"{format} cannot hold {name} without loss, as it has {flaw}. Choose another format.")


def _gptq(layers: Layers) -> Writer:
    _require("GPTQ", layers, {"float codes": lambda layer: layer.encoding})
    settings = gptq_awq.quantization_config(layers.packed, layers.dense, layers.head)
    obstacle = None if settings["sym"] else "it reads no GPTQ with zero points"
    return Writer(settings, lambda _, weight: gptq_awq.write(weight, settings["format"]), obstacle)


def _awq(layers: Layers) -> Writer:
    """Return a writer for AWQ. The format has one group size, so larger groups are split."""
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
    dense = [name for name in layers.dense if name != layers.head]
    settings = gptq_awq.awq_config(size, dict.fromkeys([*dense, *(layers.names_in_model[name] for name in dense)]))
    # vLLM leaves a module dense if any name in `modules_to_not_convert` is a substring of the module's name.
    modules = " ".join(fused_modules(layers.packed))
    obstacle = next(
        (f"it takes the dense {name} for a quantized layer's name" for name in dense if name in modules), None
    )
    return Writer(settings, lambda _, weight: gptq_awq.write(in_scheme(weight, 4, size), "gemm"), obstacle)


def _compressed_tensors(layers: Layers) -> Writer:
    rules: dict[str, Callable[[Summary], Any]] = {
        "bitsandbytes' codes": lambda layer: layer.encoding == Encoding.TABLE,
        "act-order": lambda layer: layer.desc_act,
        "a short last group": lambda layer: layer.group_size > 0 and layer.shape[1] % layer.group_size,
    }
    _require("compressed-tensors", layers, rules)
    settings = compressed_tensors.quantization_config(layers.packed, layers.dense, layers.head, layers.names_in_model)
    with_zeros = compressed_tensors.schemes_with_zeros(layers.packed)

    def write(name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
        return compressed_tensors.write(weight, compressed_tensors.scheme_of(layers.packed[name]) not in with_zeros)

    return Writer(settings, write)


def _bitsandbytes(layers: Layers, settings: dict[str, Any] | None) -> Writer:
    if name := next((name for name, layer in layers.packed.items() if layer.encoding != Encoding.TABLE), None):
        raise DoesNotFit(
            f"No format holds both bitsandbytes' layers and {name}. Load it without quantize_head to save it."
        )
    settings = settings or bitsandbytes.quantization_config(layers.dense, layers.dtype)
    return Writer(settings, lambda name, weight: bitsandbytes.write(weight, layers.origins.get(name), layers.dtype))


def _source_settings(layers: Layers) -> dict[str, Any] | None:
    """Return the source checkpoint's settings, or None if the set of packed layers or their schemes has changed."""
    origins = layers.origins
    schemes = {name: (layer.encoding, layer.group_size) for name, layer in layers.packed.items()}
    if schemes != {name: (each.module.encoding, each.module.group_size) for name, each in origins.items()}:
        return None
    raw = next(iter(origins.values())).module.settings.raw
    return {key: copy.deepcopy(value) for key, value in raw.items() if not (key in _KV_CACHE_KEYS and value)}


FORMATS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def _for_integers(layers: Layers) -> Writer:
    """Prefer GPTQ, unless there are zero points, which vLLM reads only in other formats. GPTQ is the last resort."""
    if not all(layer.sym for layer in layers.packed.values()):
        sizes = {layer.group_size for layer in layers.packed.values()}
        shapes = {layer.shape for layer in layers.packed.values()}
        is_regular = len(sizes) == 1 and not any(outputs % 8 or inputs % max(sizes) for outputs, inputs in shapes)
        for format in (_awq, _compressed_tensors) if layers.suits_awq and is_regular else (_compressed_tensors,):
            with contextlib.suppress(DoesNotFit):
                if not (writer := format(layers)).vllm_obstacle:
                    return writer
    return _gptq(layers)


def _default_writer(layers: Layers) -> Writer:
    encodings = {layer.encoding for layer in layers.packed.values()}
    if encodings == {Encoding.INTEGER}:
        return _for_integers(layers)
    settings = _source_settings(layers)
    if Encoding.TABLE in encodings:
        return _bitsandbytes(layers if settings else layers._replace(origins={}), settings)
    if settings is None:
        return _compressed_tensors(layers)
    return Writer(settings, lambda name, weight: scaled_floats.write(weight, layers.origins[name]))


def choose_writer(layers: Layers, format: str | None = None) -> Writer:
    """Return the writer for `format`. By default, integers get one that vLLM reads, and floats keep their own."""
    if not layers.packed:
        raise DoesNotFit(f"The model has no quantized layer, so it cannot be saved as {format}.")
    if name := next((name for name, layer in layers.packed.items() if layer.encoding.traits.is_block), None):
        raise DoesNotFit(
            f"Only GGUF holds {name} without loss, as it is {layers.packed[name].encoding.name}. Save as GGUF, or "
            "call dequantize() and save a dense model."
        )
    obstacle = None
    try:
        layers = layers._replace(packed=schemes_for_vllm(layers.packed, layers.dense))
    except DoesNotFit as reason:
        obstacle = str(reason)
    writer = FORMATS[format](layers) if format else _default_writer(layers)

    def write(name: str, weight: PackedWeight) -> dict[str, torch.Tensor]:
        return writer.write(name, in_scheme(weight, layers.packed[name].bits, layers.packed[name].group_size))

    return Writer(writer.settings, write, obstacle or writer.vllm_obstacle)
