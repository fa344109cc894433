"""The table of checkpoint formats. It passes settings and tensors to the right reader, or refuses them."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from types import ModuleType

import torch

from hf_exq.formats.errors import CheckpointError, unsupported
from hf_exq.formats.module import Headers, PackedModule, TensorInfo
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.provenance import is_our_save
from hf_exq.formats.readers import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    float_settings,
    gguf,
    gptq,
    mxfp4,
    scaled_floats,
)
from hf_exq.formats.settings import Entries, Settings

_PARSERS: dict[str, Callable[[Entries], Settings]] = {
    "gptq": gptq.parse,
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "auto-round": auto_round.parse,
    "intel/auto-round": auto_round.parse,
    "bitsandbytes": bitsandbytes.parse,
    "modelopt": float_settings.parse_modelopt,
    "fp8": float_settings.parse_fp8,
    mxfp4.METHOD: mxfp4.parse,
}
_READERS: dict[str, ModuleType] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "bitsandbytes": bitsandbytes,
    "modelopt": scaled_floats,
    "fp8": scaled_floats,
    mxfp4.METHOD: scaled_floats,  # for layers other than the stacked experts
}
_FLOAT_SUFFIXES = ("weight", *scaled_floats.ACTIVATION_SUFFIXES)  # part of a packed layer only in float formats
SUFFIXES = tuple(
    dict.fromkeys(suffix for reader in _READERS.values() for suffix in reader.SUFFIXES if suffix not in _FLOAT_SUFFIXES)
)
# The axis of the outputs, in each integer format's tensors that have one.
OUTPUT_AXES = {"qweight": 1, "qzeros": 1, "scales": 1, "weight_packed": 0, "weight_scale": 0, "weight_zero_point": 0}
_PACKED_KEY = re.compile(rf"(.*?)\.(?:{'|'.join(map(re.escape, SUFFIXES))})")
_METHOD_NAMES = {name.lower(): f"{name} ({name.lower()!r})" for name in ("EXL2", "EXL3", "GGUF", "HQQ", "Marlin")}

# These tensors show that a layer is in an unsupported format, whatever the settings say.
_FOREIGN_TENSORS = {
    "B": "Marlin",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "SCB": "bitsandbytes' LLM.int8",
    "W_q": "HQQ",
    "scaled_zeros": "llm-awq",
    "zeros": "the first GPTQ-for-LLaMa layout",
}


def quant_method(entries: Entries) -> str | None:
    """Return the method that the settings name or imply, or None if they are not quantization settings."""
    if method := entries.text("quant_method").replace("_", "-"):
        return method
    keys = entries.values.keys()
    if "quant_algo" in keys:
        return "modelopt"
    if "config_groups" in keys:
        return "compressed-tensors"
    if keys & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "bits" not in keys:
        return None
    if keys & {"packing_format", "autoround_version"}:
        return "auto-round"
    is_awq = "zero_point" in keys or str(entries.values.get("version")).lower().startswith("gem")
    return "awq" if is_awq and "desc_act" not in keys else "gptq"


def is_readable_method(raw: Mapping) -> bool:
    """Whether hf-exq reads the method of these settings. Their details may still be refused."""
    method = quant_method(entries := Entries(raw, "config.json"))
    return bitsandbytes.has_4_bits(entries) if method == "bitsandbytes" else method in _PARSERS


def parse_settings(raw: object, source: str = "config.json") -> Settings:
    """Parse a `quantization_config`, or the contents of a side file. `source` names the file in errors."""
    entries = Entries(raw, source)
    method = quant_method(entries)
    if method is None:
        raise entries.invalid("quant_method", f"one of {', '.join(_PARSERS)}")
    if method not in _PARSERS:
        raise unsupported(source, f"checkpoints quantized with {_METHOD_NAMES.get(method, method)}")
    settings = _PARSERS[method](entries)
    if entries.text("provider") == "auto-round" and method in ("gptq", "awq"):
        unreadable = settings.unreadable + auto_round.packed_schemes(entries, method).unreadable
        settings = dataclasses.replace(settings, unreadable=unreadable)
    # transformers' GPTQ backend keeps our name when it saves the weights again, but adds keys of its own.
    if is_our_save(raw) and "damp_percent" not in entries.values:
        settings = dataclasses.replace(settings, is_our_save=True)
    return dataclasses.replace(settings, raw={"quant_method": method, **raw}) if settings.floats else settings  # type: ignore[dict-item]


def packed_module_of(key: str) -> str | None:
    """Return the module's name if `key` ends in a suffix that only packed layers have, and otherwise None."""
    return match[1] if (match := _PACKED_KEY.fullmatch(key)) else None


def describe(
    settings: Settings | None, name: str, index: Mapping[str, TensorInfo], in_features: int, out_features: int
) -> PackedModule | None:
    """Describe the packed linear layer `name` from the headers alone. Return None if it is dense or absent."""
    for suffix, layout in _FOREIGN_TENSORS.items():
        if info := index.get(f"{name}.{suffix}"):
            raise unsupported(str(info.file), f"weights packed for {layout}, which tensor {name}.{suffix} belongs to")
    dense = index.get(f"{name}.weight")
    if dense and dense.is_gguf_blocks:
        return gguf.describe(name, dense, in_features, out_features)
    is_coded = dense and not dense.is_dense_float
    tensors = {suffix: info for suffix in SUFFIXES if (info := index.get(f"{name}.{suffix}"))}
    if settings and settings.floats and (tensors or is_coded):
        tensors |= {suffix: info for suffix in _FLOAT_SUFFIXES if (info := index.get(f"{name}.{suffix}"))}
        dense = tensors.pop("weight", None) if "weight_packed" in tensors else None
    elif dense and is_coded and not (settings is None and tensors):
        raise unsupported(str(dense.file), f"weights stored as {dense.dtype}, as tensor {name}.weight is")
    if not tensors:
        return None
    if settings is None:
        suffix, info = next(iter(tensors.items()))
        raise CheckpointError(
            f"{info.file}: tensor {name}.{suffix} is quantized, but no settings say how. Restore the checkpoint's "
            "`quantization_config` in config.json, or its quantize_config.json or the like."
        )
    reader = _READERS[settings.format]
    headers = Headers(settings, name, in_features, out_features, tensors)
    for suffix in tensors:
        if suffix not in reader.SUFFIXES:
            raise headers.error(suffix, f"is no part of the {settings.format} format that the settings declare")
    module = reader.describe(headers)
    if dense:
        raise headers.error(reader.SUFFIXES[0], f"and {name}.weight both hold this layer's weight")
    return module


def codes_suffix(module: PackedModule) -> str:
    """Return the suffix of the tensor that holds the codes. `read` accepts a meta tensor in its place."""
    return "weight" if "weight" in module.tensors else _READERS[module.settings.format].SUFFIXES[0]


def kept_suffixes(module: PackedModule) -> list[str]:
    """Return the suffixes of the small tensors that a float weight's `Origin` keeps for saving."""
    return [suffix for suffix in module.tensors if suffix in _READERS[module.settings.format].KEPT]


def read(module: PackedModule, tensors: Mapping[str, torch.Tensor]) -> PackedWeight:
    """Check and unpack a layer's tensors, given by suffix in their stored dtypes. The result is on their device."""
    for suffix, info in module.tensors.items():
        tensor = tensors.get(suffix)
        if tensor is None or (tensor.shape, tensor.dtype) != (info.shape, info.dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise module.error(suffix, f"is {info} in the header, but {found} was loaded")
    return _READERS[module.settings.format].read(module, tensors)
