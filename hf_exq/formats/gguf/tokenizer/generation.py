"""A file's end tokens and sampling settings, to and from a `GenerationConfig`."""

import math
from typing import Any

from gguf import GGUFValue, GGUFValueType
from transformers import GenerationConfig

from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer.vocabulary import PREFIX, Vocabulary
from hf_exq.log import warn_once

_SAMPLING = "general.sampling."
# transformers' name for each setting, with the file's name and the largest value.
_SETTINGS = {
    "temperature": ("temp", math.inf),
    "top_k": ("top_k", math.inf),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("penalty_repeat", math.inf),
}


def _read_sampling(file: GgufFile) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, (key, largest) in _SETTINGS.items():
        if (value := file.metadata.get(_SAMPLING + key)) is None:
            continue
        if type(value) in (int, float) and math.isfinite(value) and 0 <= value <= largest:
            settings[name] = int(value) if name == "top_k" else float(f"{value:.7g}")  # This undoes fp32's rounding.
        else:
            warn_once(f"{file.name}: {_SAMPLING}{key} is {value!r:.40}, which is out of range and is ignored.")
    penalty = {"repetition_penalty": value} if (value := settings.pop("repetition_penalty", None)) else {}
    samples = settings and settings.get("temperature") != 0
    return penalty | settings | {"do_sample": True} if samples else penalty


def read_generation_config(file: GgufFile) -> GenerationConfig:
    """Return the special tokens and any sampling settings. `eos_token_id` is a list if there are several."""
    settings = _read_sampling(file)
    if f"{PREFIX}tokens" in file.metadata:
        vocabulary = Vocabulary(file.metadata, file.name)
        ends = vocabulary.end_ids()
        settings["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
        settings["bos_token_id"], settings["pad_token_id"] = map(vocabulary.special_id, ("bos", "padding"))
    return GenerationConfig(**settings)


def write_sampling(generation_config: Any) -> dict[str, GGUFValue]:
    metadata = {}
    for name, (key, _) in _SETTINGS.items():
        applies = name == "repetition_penalty" or getattr(generation_config, "do_sample", False)
        if applies and (value := getattr(generation_config, name, None)) is not None:
            as_int, as_float = (
                GGUFValue(int(value), GGUFValueType.INT32),
                GGUFValue(float(value), GGUFValueType.FLOAT32),
            )
            metadata[_SAMPLING + key] = as_int if name == "top_k" else as_float
    return metadata
