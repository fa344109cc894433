"""Give `AutoTokenizer`, and so `pipeline`, the tokenizer of a GGUF file as llama.cpp reads it.

transformers' own reading drops BOS, takes it for EOS, adds tokens that the model lacks, or raises, depending on its
version and the family. A tokenizer is often loaded with no `ExqConfig` in sight, so `gguf_file=` alone is enough.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.families.registry import ARCHITECTURES
from hf_exq.formats.gguf.tokenizer import read_tokenizer
from hf_exq.loading.files.gguf import GgufRepository, find_gguf
from hf_exq.log import warn_once
from hf_exq.patches.loading import routing
from hf_exq.patches.loading.gguf import requested_gguf
from hf_exq.patching import Patcher

_OWN_FILES = ("tokenizer_config.json", "tokenizer.json")
_NOT_SETTINGS = (
    *routing.HUB_OPTIONS, "gguf_file", "trust_remote_code", "code_revision", "use_fast", "config",
    "quantization_config", "device_map",
)  # fmt: skip


def _read(source: GgufRepository, kwargs: Mapping[str, Any]) -> Any:
    settings = {key: value for key, value in kwargs.items() if key not in _NOT_SETTINGS and not key.startswith("_")}
    return read_tokenizer(source.file, **settings | {"name_or_path": source.name})


def _gguf_tokenizer(name: str, kwargs: Mapping[str, Any]) -> Any:
    """Return the tokenizer of the GGUF file that the call names, or None if the call is for transformers."""
    choice, folder = kwargs.get("gguf_file"), os.path.join(name, kwargs.get("subfolder") or "")
    if not choice and any(os.path.isfile(os.path.join(folder, each)) for each in _OWN_FILES):
        return None
    if source := requested_gguf(name, kwargs):
        return _read(source, kwargs)
    if not choice:
        return None
    try:  # Nothing says that hf-exq will load the model, so what we cannot read is no error.
        source = find_gguf(name, os.fspath(choice), routing.hub_options(kwargs))
        return _read(source, kwargs) if source.file.metadata.get("general.architecture") in ARCHITECTURES else None
    except (CheckpointError, OSError) as error:
        warn_once(f"transformers will read this tokenizer, and may give other tokens than llama.cpp. {error}")
        return None


def install(patch: Patcher) -> None:
    stock = AutoTokenizer.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        is_plain = isinstance(name, str | os.PathLike) and not args and not kwargs.get("tokenizer_type")
        tokenizer = _gguf_tokenizer(os.fspath(name), kwargs) if is_plain else None
        return stock(cls, name, *args, **kwargs) if tokenizer is None else tokenizer

    patch(AutoTokenizer, "from_pretrained", classmethod(from_pretrained))
