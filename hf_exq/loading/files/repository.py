"""Finds and fetches a checkpoint's files, in a local folder or on the Hub."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files, hf_api

from hf_exq.config import METHOD
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.index import index_checkpoint, index_headers, read_json
from hf_exq.formats.module import TensorInfo
from hf_exq.formats.readers.registry import is_readable_method
from hf_exq.formats.repository import (
    SIDE_FILES,
    choose_weights,
    embedded_settings,
    find_settings,
    refuse_unfinished_save,
    side_settings,
)
from hf_exq.formats.settings import Settings
from hf_exq.loading.files import hub
from hf_exq.log import logger


@dataclass(frozen=True)
class Checkpoint:
    name: str
    settings: Settings | None
    index: dict[str, TensorInfo]
    hub_options: Mapping[str, Any]  # the `hub_options` of its Repository

    @property
    def gguf(self) -> GgufFile | None:
        """The file, if the checkpoint is a GGUF file."""
        return next((info.gguf and info.gguf.file for info in self.index.values()), None)


@dataclass(frozen=True)
class Repository:
    name: str
    hub_options: Mapping[str, Any]  # keywords of `cached_file`: revision, subfolder, token and so on

    @functools.cached_property
    def options(self) -> Mapping[str, Any]:
        """The keywords for any call that may ask the Hub. While the Hub is down, they allow only the cache."""
        is_down = hub.folder_while_down(self.name, self.hub_options)
        return {**self.hub_options, "local_files_only": True} if is_down else self.hub_options

    def fetch(self, filename: str) -> Path | None:
        """Return a file's local path, downloading it if needed, or None if the repository has no such file."""
        if not Path(self.name).is_dir() and (Path(self.name).is_file() or ":" in self.name):
            return None  # The name is a GGUF file's, such as an adapter's.
        is_known = hub.pinned_commit(self.hub_options) and hub.look_in_cache(self.name, filename, self.hub_options)
        options = self.hub_options if is_known else self.options  # Do not probe the Hub for what the cache knows.
        path = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **options)
        return None if path is None else Path(path)

    def settings(self, embedded: object | None) -> Settings | None:
        """Find the quantization settings. `embedded` is from the config object, and overrides config.json's."""
        stored = self._embedded_settings()
        config = {"quantization_config": embedded or stored}
        return find_settings(config, filter(None, map(self.fetch, SIDE_FILES)))

    def has_only_side_settings(self) -> bool:
        """Whether a side file has settings of a method that we read, and config.json has none."""
        sides = (side_settings(path) for path in map(self.fetch, SIDE_FILES) if path)
        is_quantized = any(side and is_readable_method(side.values) for side in sides)
        return is_quantized and self._embedded_settings() is None

    def _embedded_settings(self) -> object | None:
        path = self.fetch("config.json")
        config = read_json(path) if path else {}
        refuse_unfinished_save(config)
        settings = embedded_settings(config)
        # A config that was saved without its model holds ExqConfig's options, which do not describe the files.
        return None if isinstance(settings, Mapping) and settings.get("quant_method") == METHOD else settings

    def weights(self, settings: Settings | None, safetensors_only: bool) -> dict[str, TensorInfo]:
        """Choose the weight files, download them and read their headers."""
        is_local = os.path.isdir(self.name)
        # Most Hub repositories use the usual names, and need no listing.
        usual = not is_local and (settings is None or settings.base_name in (None, "model"))
        entry = (self.fetch(SAFE_WEIGHTS_NAME) or self.fetch(SAFE_WEIGHTS_INDEX_NAME)) if usual else None
        if entry is None:
            names = [name for name in self._file_names() if ".safetensors" in name or not safetensors_only]
            entry = Path(cached_file(self.name, choose_weights(names, settings, self.name), **self.options))
        if entry.suffix == ".json" and not is_local:
            get_checkpoint_shard_files(self.name, entry, **self.options)  # This downloads the shards beside the index.
        return index_checkpoint(entry)

    def headers(self, settings: Settings | None) -> dict[str, TensorInfo]:
        """Index the weights as `weights` does, but fetch only the headers of files on the Hub."""
        if os.path.isdir(self.name) or is_offline_mode() or self.options.get("local_files_only"):
            return self.weights(settings, safetensors_only=False)
        entry = choose_weights(self._file_names(), settings, self.name)
        if ".safetensors" not in entry:
            raise ValueError(f"{entry} of {self.name} has no header. Download it, and name its folder.")
        is_index = entry.endswith(".json")
        files = set(read_json(Path(cached_file(self.name, entry)))["weight_map"].values()) if is_index else {entry}
        index: dict[str, TensorInfo] = {}
        for file in files:
            index |= index_headers(file, hf_api().parse_safetensors_file_metadata(self.name, file).tensors)
        return index

    def _file_names(self) -> list[str]:
        subfolder = self.hub_options.get("subfolder") or ""
        if os.path.isdir(self.name):
            return os.listdir(Path(self.name, subfolder))
        if not self.options.get("local_files_only"):
            try:
                options = {key: self.hub_options.get(key) for key in ("revision", "token")}
                paths = hf_api().list_repo_files(self.name, **options)
                return [path.name for path in map(Path, paths) if path.parent == Path(subfolder)]
            except Exception as error:  # Like transformers, fall back to the cache if the Hub cannot be reached.
                logger.warning("hf-exq: cannot list the files of %s (%s); using those in the cache.", self.name, error)
        return os.listdir(Path(cached_file(self.name, "config.json", **self.options)).parent)
