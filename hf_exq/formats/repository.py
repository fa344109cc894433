"""Decides which of a repository's files hold its quantization settings and its weights."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.choice import model_files
from hf_exq.formats.index import read_json
from hf_exq.formats.provenance import is_our_save
from hf_exq.formats.readers import compressed_tensors
from hf_exq.formats.readers.registry import parse_settings, quant_method
from hf_exq.formats.settings import Entries, Settings

CONFIG_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json")
UNFINISHED_SAVE = "hf_exq_unfinished_save"  # the key that config.json has while a save renames its files

# These are in transformers' order of preference.
_STANDARD_WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_WEIGHT_NAME = re.compile(r"(?P<base>[^./][^/]*)\.(?P<kind>safetensors|bin|pt|pth)(?P<index>\.index\.json)?")
_SHARD = re.compile(r"-\d+-of-\d+$")
_NOT_WEIGHTS = re.compile(r"adapter_model|training_args|optimizer|scheduler|scaler|rng_state|tokenizer|openvino_")


def refuse_unfinished_save(config: object) -> None:
    """Raise if the contents of a config.json or adapter_config.json show that a save was interrupted."""
    if isinstance(config, Mapping) and (notice := config.get(UNFINISHED_SAVE)):
        raise CheckpointError(notice["message"])


def embedded_settings(config: Mapping) -> object | None:
    """Return the raw quantization settings in the contents of a config.json, or None."""
    for section in (config, config.get("text_config")):
        if isinstance(section, Mapping):
            for key in CONFIG_KEYS:
                if section.get(key):
                    return section[key]
    return None


def side_settings(path: Path) -> Entries | None:
    """Read a side file's settings, or return None. ONNX exports use the same file names for something else."""
    raw = read_json(path) if path.is_file() else None
    if isinstance(raw, Mapping) and isinstance(raw.get("quantization"), Mapping):  # ModelOpt nests its settings.
        raw = {**raw["quantization"], "producer": raw.get("producer")}
    return entries if isinstance(raw, Mapping) and quant_method(entries := Entries(raw, str(path))) else None


def is_weight_file(name: str) -> bool:
    return bool(_WEIGHT_NAME.fullmatch(name)) and not _NOT_WEIGHTS.match(name)


def _gptq_version(entries: Entries) -> str:
    return entries.text("checkpoint_format") or entries.text("format")


def find_settings(config: Mapping, side_files: Iterable[str | PathLike] = ()) -> Settings | None:
    """Parse the settings in the contents of config.json and in any `side_files`. Return None if there are none.

    The first file with settings decides the method. Later files of the same method fill in missing keys.
    """
    embedded = embedded_settings(config)
    found = [] if embedded is None else [Entries(embedded, "config.json")]
    if is_our_save(embedded):
        side_files = ()  # hf-exq writes no side file, so any here is left from an earlier checkpoint.
    found += filter(None, (side_settings(Path(path)) for path in side_files))
    if not found:
        return None
    method = next(filter(None, map(quant_method, found)), None)
    agreeing = [entries for entries in found if quant_method(entries) in (method, None)]
    merged = {key: value for entries in reversed(agreeing) for key, value in entries.values.items()}
    source = " and ".join(entries.source for entries in agreeing)
    if method == "compressed-tensors" and not compressed_tensors.is_quantized(Entries(merged, source)):
        return None
    settings = parse_settings(merged, source)
    if settings.floats and isinstance(embedded, Mapping):  # A save writes back config.json's own spelling.
        settings = dataclasses.replace(settings, raw={"quant_method": method, **embedded})
    if method == "gptq" and {"gptq", "gptq_v2"} <= set(map(_gptq_version, agreeing)):
        dispute = f"{source} disagree on `checkpoint_format` (gptq and gptq_v2)"
        settings = dataclasses.replace(settings, version_dispute=dispute)
    return settings


def choose_weights(names: Iterable[str], settings: Settings | None, source: str) -> str:
    """Choose the weight file or shard index among the file names of the folder or repository `source`."""
    names = sorted(names)
    matches = [match for name in filter(is_weight_file, names) if (match := _WEIGHT_NAME.fullmatch(name))]
    whole = [match for match in matches if match["index"] or not _SHARD.search(match["base"])]
    if not whole:
        if matches:
            raise CheckpointError(f"{source} has shards such as {matches[0][0]}, but no .index.json that lists them.")
        if gguf := model_files(names):
            raise CheckpointError(f"{source} has only GGUF files. Name one of them, as in {source}:{gguf[0]}.")
        raise CheckpointError(f"{source} has no weight file: none of its files ends in .safetensors, .bin or .pt.")

    # The same weights are often published in several containers, so candidates are counted by base name.
    by_base: dict[str, str] = {}
    for match in sorted(whole, key=lambda match: (match["kind"] != "safetensors", bool(match["index"]))):
        by_base.setdefault(match["base"], match[0])
    if settings and settings.base_name in by_base:
        return by_base[settings.base_name]
    # A standard name wins, as in transformers, unless it may be the dense original of the file beside it.
    standard = [name for name in _STANDARD_WEIGHTS if name in names]
    is_ours = settings is not None and settings.is_our_save
    if standard and (is_ours or not any(base.startswith("gptq_model") for base in by_base)):
        return standard[0]
    if len(by_base) > 1:
        raise CheckpointError(
            f"{source} has several weight files that could be the model: {', '.join(sorted(by_base.values()))}. "
            "Keep one, or give its name without the suffix as `model_file_base_name` in the quantization settings."
        )
    return next(iter(by_base.values()))
