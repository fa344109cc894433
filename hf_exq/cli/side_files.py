"""Saves a model with its side files: the processor, templates, card and licence from its repository."""

import copy
import json
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hf_exq.cli.inputs import Inputs
from hf_exq.cli.model_card import without_our_lines
from hf_exq.cli.sources import adapter_weights
from hf_exq.formats.gguf.file import is_gguf
from hf_exq.formats.repository import SIDE_FILES
from hf_exq.loading.files.repository import Repository
from hf_exq.log import warn_once
from hf_exq.saving.gguf.header import new_header
from hf_exq.saving.gguf.model import FORMAT as GGUF

# Only data is copied: no code, and no pickle, which can hold code.
_DATA = (
    "*.json", "*.jinja", "*.txt", "*.md", "*.yaml", "*.yml", "*.model", "*.model.v[0-9]", "*.tiktoken", "*.spm",
    "*.bpe", "*.codes", "LICEN[CS]E", "LICEN[CS]E-*[A-Z]", "NOTICE", "Notice", "COPYING",
)  # fmt: skip
_STALE = ("config.json", "*.index.json", "adapter_config.json", ".*", *SIDE_FILES)
# Subfolders hold further templates, and the modules that sentence-transformers runs after a model.
_IN_FOLDERS = ("additional_chat_templates/*.jinja", "[0-9]_*/config.json", "[0-9]_*/model.safetensors")
_OF_TOKENIZER = (
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken",
    "tekken.json",
)  # fmt: skip
_OF_TEMPLATE = ("chat_template.*", "additional_chat_templates/*")
_FOR_PEOPLE = ("*.md", "LICEN[CS]E*", "NOTICE*", "Notice*", "COPYING*")
# Without these files the model runs differently or not at all.
_NEEDED = ("*processor_config.json", "chat_template.*", "modules.json", "sentence_*.json", *_IN_FOLDERS)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _snapshot(repository: Repository, patterns: tuple[str, ...]) -> Path | None:
    """Downloads the matching files. Returns None if the Hub is unreachable and the cache is known to lack some."""
    try:
        return Path(snapshot_download(repository.name, allow_patterns=list(patterns), **repository.options))
    except LocalEntryNotFoundError as error:
        if not hasattr(error, "snapshot_path"):  # It has that if the cache holds some files, as after a plain load.
            raise
        return None


def _local_folder(repository: Repository) -> Path:
    if Path(name := repository.name).is_dir():
        return Path(name)
    if folder := _snapshot(repository, (*_DATA, *_IN_FOLDERS)):
        return folder
    if (folder := _snapshot(repository, _NEEDED)) is None:
        raise ValueError(
            f"The Hub cannot be reached, and the cache lacks a processor, template or module of {name}, without which "
            "the result would not work. Run the command again when the Hub is back."
        )
    warn_once(f"the Hub cannot be reached, so only those side files of {name} are kept that are in the cache.")
    return folder


def _data_files(repository: Repository) -> Iterator[tuple[str, Path]]:
    folder = _local_folder(repository)
    paths = [path for path in folder.iterdir() if _matches(path.name, _DATA) and not _matches(path.name, _STALE)]
    paths += [path for pattern in _IN_FOLDERS for path in folder.glob(pattern)]
    return ((path.relative_to(folder).as_posix(), path) for path in paths if path.is_file())


def find_side_files(inputs: Inputs) -> dict[str, Path]:
    """Returns the side files by their names in the result. An adapter's tokenizer and processor win."""
    files = {} if inputs.gguf else dict(_data_files(inputs.repository))
    if inputs.adapter is None or is_gguf(adapter_weights(inputs.adapter)):
        return files
    theirs = dict(_data_files(Repository(inputs.adapter, {})))
    if inputs.tokenizer is not None and inputs.tokenizer.name_or_path == inputs.adapter:
        for family in (_OF_TOKENIZER, _OF_TEMPLATE) if inputs.tokenizer.chat_template else (_OF_TOKENIZER,):
            files = {name: path for name, path in files.items() if not _matches(name, family)}
            files |= {name: path for name, path in theirs.items() if _matches(name, family)}
    return files | {name: path for name, path in theirs.items() if name.endswith("processor_config.json")}


def check_fits_gguf(inputs: Inputs) -> None:
    """Raises if llama.cpp has no such model or tokenizer, which is known before the weights are loaded."""
    inputs.check_generates("--format gguf", decoder_only=True)
    config = copy.deepcopy(inputs.config.get_text_config())
    if inputs.adapter is not None:  # It may add tokens.
        config.vocab_size = max(config.vocab_size, len(inputs.tokenizer))
    if not inputs.gguf:
        new_header(config, inputs.name, inputs.tokenizer, GenerationConfig.from_dict(dict(inputs.generation or {})))


def _save_with_settings(model: Any, inputs: Inputs, folder: Path, format: str | None) -> None:
    vars(model.config).pop("auto_map", None)  # It names the repository's code, which is not copied.
    if inputs.generation is not None:
        # transformers loads many settings that it refuses to save, such as a temperature without do_sample.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, **({"quantization_format": format} if format else {}))
    if inputs.generation is not None:
        (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(inputs.generation, indent=2) + "\n")
    if inputs.tokenizer is not None:
        inputs.tokenizer.save_pretrained(folder)


def save_model(
    model: Any, inputs: Inputs, side_files: dict[str, Path], folder: Path, format: str | None = None
) -> None:
    if format == GGUF:  # The file holds the tokenizer and the settings.
        keeps_tokenizer = inputs.gguf and inputs.tokenizer.name_or_path != inputs.adapter
        model.save_pretrained(folder, quantization_format=GGUF, tokenizer=None if keeps_tokenizer else inputs.tokenizer)
        side_files = {name: path for name, path in side_files.items() if _matches(name, _FOR_PEOPLE)}
    else:
        _save_with_settings(model, inputs, folder, format)
    for name, path in side_files.items():
        if not (target := folder / name).exists():
            target.parent.mkdir(exist_ok=True)
            if name == "README.md":
                target.write_bytes(without_our_lines(path.read_bytes()))
            else:
                shutil.copyfile(path, target)
