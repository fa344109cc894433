"""The way in: from settings and tensors to the dialect that reads them, or to a refusal."""

from collections.abc import Callable, Mapping
from types import ModuleType

import torch

from hf_exq.formats import auto_round, awq, compressed_tensors, gptq
from hf_exq.formats.errors import CheckpointError, unsupported
from hf_exq.formats.module import Headers, PackedModule, TensorInfo
from hf_exq.formats.packed import PackedWeight
from hf_exq.formats.settings import Entries, Settings

_PARSERS: dict[str, Callable[[Entries], Settings]] = {
    "gptq": gptq.parse,
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "auto-round": auto_round.parse,
    "intel/auto-round": auto_round.parse,
}
_READERS: dict[str, ModuleType] = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}
SUFFIXES = tuple(dict.fromkeys(suffix for reader in _READERS.values() for suffix in reader.SUFFIXES))
_METHOD_NAMES = {
    name.lower(): f"{name} ({name.lower()!r})" for name in ("EXL2", "EXL3", "GGUF", "FP8", "HQQ", "Marlin")
}

# Tensors by which a linear layer gives away a format that is not read, whatever the settings say.
_FOREIGN_TENSORS = {
    "B": "Marlin",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
    "scaled_zeros": "llm-awq",
    "zeros": "the first GPTQ-for-LLaMa layout",
}


def quant_method(entries: Entries) -> str | None:
    """The method that settings name or imply, or None if they are not quantization settings."""
    if method := entries.text("quant_method").replace("_", "-"):
        return method
    keys = entries.values.keys()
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
    """Whether these settings are of a method that is read. Their details may still be refused."""
    return quant_method(Entries(raw, "config.json")) in _PARSERS


def parse_settings(raw: object, source: str = "config.json") -> Settings:
    """Settings from a `quantization_config` or a side file's contents. `source` names them in errors."""
    entries = Entries(raw, source)
    method = quant_method(entries)
    if method is None:
        raise entries.invalid("quant_method", "gptq, awq, auto-round or compressed-tensors")
    if method not in _PARSERS:
        raise unsupported(source, f"checkpoints quantized with {_METHOD_NAMES.get(method, method)}")
    if entries.text("provider") == "auto-round":
        auto_round.packed_schemes(entries)
    return _PARSERS[method](entries)


def describe(
    settings: Settings | None, name: str, index: Mapping[str, TensorInfo], in_features: int, out_features: int
) -> PackedModule | None:
    """The linear layer `name` as the checkpoint packs it, from headers alone. None if it is dense or absent."""
    for suffix, layout in _FOREIGN_TENSORS.items():
        if info := index.get(f"{name}.{suffix}"):
            raise unsupported(str(info.file), f"weights packed for {layout}, which tensor {name}.{suffix} belongs to")
    dense = index.get(f"{name}.weight")
    if dense and not (dense.dtype.is_floating_point and dense.dtype.itemsize > 1):
        raise unsupported(str(dense.file), f"weights stored as {dense.dtype}, as tensor {name}.weight is")
    tensors = {suffix: info for suffix in SUFFIXES if (info := index.get(f"{name}.{suffix}"))}
    if not tensors:
        return None
    if settings is None:
        suffix, info = next(iter(tensors.items()))
        raise CheckpointError(
            f"{info.file}: tensor {name}.{suffix} is quantized, but no settings say how. Restore the checkpoint's "
            "`quantization_config` in config.json, or its quantize_config.json or quant_config.json."
        )
    reader = _READERS[settings.family]
    headers = Headers(settings, name, in_features, out_features, tensors)
    for suffix in tensors:
        if suffix not in reader.SUFFIXES:
            raise headers.error(suffix, f"is no part of the {settings.family} format that the settings declare")
    module = reader.describe(headers)
    if settings.act_order and "g_idx" in reader.SUFFIXES and "g_idx" not in tensors:
        # Old files have no group maps at all, and settings that mean little. One map short is damage.
        others = (key.removesuffix("qweight") for key in index if key.endswith(".qweight") and key != f"{name}.qweight")
        if f"{next(others, '')}g_idx" in index:
            raise headers.error("g_idx", "is missing, though the checkpoint is act-order and other modules have one")
    if dense:
        raise headers.error(reader.SUFFIXES[0], f"and {name}.weight both hold this layer's weight")
    return module


def codes_suffix(module: PackedModule) -> str:
    """Of the tensor that is nearly all of the module. `read` also takes it as a meta tensor."""
    return _READERS[module.settings.family].SUFFIXES[0]


def read(module: PackedModule, tensors: Mapping[str, torch.Tensor]) -> PackedWeight:
    """Check and unpack a module's tensors, given by suffix in their stored dtypes, on the device they are on."""
    for suffix, info in module.tensors.items():
        tensor = tensors.get(suffix)
        if tensor is None or (tensor.shape, tensor.dtype) != (info.shape, info.dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise module.error(suffix, f"is {info.dtype} {list(info.shape)} in the header, but {found} was loaded")
    return _READERS[module.settings.family].read(module, tensors)
