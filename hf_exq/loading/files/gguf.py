"""Finds the GGUF file that a name stands for, locally or on the Hub, and reads the model's settings from it."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file
from transformers.utils.hub import hf_api

from hf_exq.formats.gguf.choice import choose_file, model_files
from hf_exq.formats.gguf.families import Kind, read_config, whole_config
from hf_exq.formats.gguf.file import GgufFile, is_gguf, part_names
from hf_exq.formats.gguf.parameters import index_parameters
from hf_exq.formats.module import TensorInfo
from hf_exq.formats.readers.gguf import SETTINGS
from hf_exq.formats.repository import is_weight_file
from hf_exq.formats.settings import Settings
from hf_exq.loading.files import hub
from hf_exq.loading.files.gguf_header import fetch_headers
from hf_exq.loading.files.repository import Checkpoint, Repository

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class GgufRepository(Repository):
    """A model that is one GGUF file, whole or split. Its name is the file's path, or on the Hub "owner/name:FILE"."""

    file: GgufFile

    @property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.hub_options

    def fetch(self, filename: str) -> None:
        """Return None. The files beside a GGUF file need not belong to it."""

    def settings(self, embedded: object | None) -> Settings | None:
        layers = (info for info in self._index.values() if info.gguf.entry.kind is not Kind.TABLE)
        return SETTINGS if any(info.is_gguf_blocks for info in layers) else None

    def weights(self, settings: Settings | None, safetensors_only: bool) -> dict[str, TensorInfo]:
        return self._index

    def headers(self, settings: Settings | None) -> dict[str, TensorInfo]:
        return self._index

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.settings(None), self._index, self.hub_options)

    @functools.cached_property
    def _index(self) -> dict[str, TensorInfo]:
        return index_parameters(self.file, read_config(self.file))

    def config(self) -> Any:
        """Return a new config, as a config.json would give it."""
        config = whole_config(read_config(self.file))
        config.dtype = torch.bfloat16  # The file does not say, and most models are trained in this.
        config.name_or_path = self.name
        return config


def split_choice(name: str) -> tuple[str, str | None]:
    """Split "owner/name:Q4_K_M" or "folder:Q4_K_M" at the colon. Any other name has no choice."""
    source, _, choice = name.rpartition(":")
    has_choice = choice and not os.path.exists(name) and (os.path.isdir(source) or _HUB_ID.fullmatch(source))
    return (source, choice) if has_choice else (name, None)


def names_gguf(name: str, options: Mapping[str, Any]) -> bool:
    """Whether a name can mean only GGUF: it is such a file, has a choice, or is a folder with no other weights."""
    if not os.path.isdir(name):
        is_file = is_gguf(name) or (name.lower().endswith(".gguf") and not _HUB_ID.fullmatch(name))
        return is_file or (name.lower().endswith(".gguf") and os.path.lexists(name)) or bool(split_choice(name)[1])
    folder = Path(name, options.get("subfolder") or "")
    names = os.listdir(folder) if folder.is_dir() else []
    # Without a config.json, only a weight file with one of transformers' own names may be another model.
    others = names if CONFIG_NAME in names else (each for each in names if each.startswith(("model", "pytorch_model")))
    has_others = ADAPTER_CONFIG_NAME in names or any(map(is_weight_file, others))
    return not has_others and bool(model_files(_files_under(folder)))


def has_only_gguf(repository: Repository) -> bool:
    """Whether a repository on the Hub has GGUF files and no other weights. This asks the Hub for its files."""
    if os.path.exists(repository.name) or not _HUB_ID.fullmatch(repository.name):
        return False
    names = _hub_files(repository.name, repository.hub_options)[0]
    return bool(model_files(names)) and not any(map(is_weight_file, names)) and ADAPTER_CONFIG_NAME not in names


def find_gguf(
    name: str, choice: str | None, options: Mapping[str, Any], headers_in: Path | None = None
) -> GgufRepository:
    """Open a GGUF file, and download it if need be. `choice` is a file's name, or a type such as "Q4_K_M".

    With `headers_in`, only the header is downloaded, to that folder. The weights then must not be read.
    """
    source, own_choice = split_choice(name)
    is_file = os.path.isfile(source) or (source.lower().endswith(".gguf") and not _is_repository(source))
    if choice and (own_choice or is_file) and choice not in (own_choice, source, os.path.basename(source)):
        raise ValueError(f"{name} names a GGUF file already, so leave out gguf_file={choice!r}.")
    choice = own_choice or choice
    if is_file:
        return _local(Path(source))
    if os.path.isdir(source):
        folder = Path(source, options.get("subfolder") or "")
        is_named = choice and (folder / choice).is_file()
        if choice and not is_named and os.path.isfile(choice):  # transformers takes a path from here too.
            return _local(Path(choice))
        return _local(folder / (choice if choice and is_named else choose_file(_files_under(folder), choice, source)))
    if choice and os.path.isabs(choice):
        return _local(Path(choice))
    return _from_hub(source, choice, options, headers_in)


def _is_repository(name: str) -> bool:
    return os.path.isdir(name) or bool(_HUB_ID.fullmatch(name) and not os.path.isdir(os.path.dirname(name)))


def _local(path: Path) -> GgufRepository:
    file = GgufFile.open(path)
    return GgufRepository(file.name, {}, file)


def _files_under(folder: Path) -> list[str]:
    """List the GGUF files in a folder, and the split ones that have a subfolder to themselves."""
    paths = [*folder.glob("*.[gG][gG][uU][fF]"), *folder.glob("*/*-of-*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths]


def _cached_files(name: str, options: Mapping[str, Any]) -> list[str]:
    revision = hub.pinned_commit(options) or options.get("revision")
    try:
        folder = snapshot_download(name, revision=revision, cache_dir=options.get("cache_dir"), local_files_only=True)
    except LocalEntryNotFoundError as error:  # It has the path if the cache holds only some of the files.
        folder = getattr(error, "snapshot_path", "")
    root = Path(folder, options.get("subfolder") or "")
    return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()] if folder else []


def _hub_files(name: str, options: Mapping[str, Any]) -> tuple[Sequence[str], bool]:
    """List a repository's files, and say whether those are only the cached ones because the Hub cannot be asked."""
    cached = _cached_files(name, options)
    if options.get("local_files_only") or is_offline_mode() or (cached and not hub.answers(name, cached[0], options)):
        return cached, True
    revision, subfolder = hub.pinned_commit(options) or options.get("revision"), options.get("subfolder") or ""
    try:
        paths = map(Path, hf_api().list_repo_files(name, revision=revision, token=options.get("token")))
    except Exception as error:  # The type of the error depends on huggingface_hub's HTTP client.
        raise OSError(f"{name} is not a folder, and the Hub does not list its files: {error}") from error
    return [path.relative_to(subfolder).as_posix() for path in paths if path.is_relative_to(subfolder)], False


def _from_hub(name: str, choice: str | None, options: Mapping[str, Any], headers_in: Path | None) -> GgufRepository:
    names, is_cached = _hub_files(name, options)
    source = f"The cached copy of {name}" if is_cached else name
    chosen = choice if choice and choice in names else choose_file(names, choice, source)
    fetching = {**options, "local_files_only": True} if is_cached else options
    parts = part_names(chosen)
    if headers_in and not is_cached:
        paths = fetch_headers(name, parts, options, headers_in)
    else:
        paths = [Path(cached_file(name, part, **fetching)) for part in parts]
    in_repository = Path(options.get("subfolder") or "", parts[0]).as_posix()
    kept = {key: value for key, value in options.items() if key != "subfolder"}
    return GgufRepository(f"{name}:{in_repository}", kept, GgufFile.open(paths[0]))
