"""Find the GGUF adapter that a name stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.adapters import FILE_NAME, GgufAdapter, is_adapter
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.loading.files.gguf import find_gguf, names_gguf
from hf_exq.patches.adapters.loading.files import AdapterFiles


def _only_adapter(folder: Path) -> GgufAdapter | None:
    if (folder / FILE_NAME).is_file():
        return GgufAdapter(GgufFile.open(folder / FILE_NAME))
    found = list(filter(is_adapter, map(GgufFile.open, sorted(folder.glob("*.gguf")))))
    if len(found) > 1:
        names = ", ".join(file.path.name for file in found)
        raise CheckpointError(f"{folder} has several adapters: {names}. Name one of the files.")
    return GgufAdapter(found[0]) if found else None


def find_gguf_adapter(source: Any, options: Mapping[str, Any]) -> GgufAdapter | None:
    """Returns None unless `source` is a GGUF file, a folder with no adapter of PEFT's, or has a `gguf_file` chosen."""
    if not isinstance(source, str | os.PathLike):
        return None
    files, name, choice = AdapterFiles(source, options), os.fspath(source), options.get("gguf_file")
    if files.is_local and not choice and (folder := files.folder):
        return None if (folder / CONFIG_NAME).exists() else _only_adapter(folder)
    return GgufAdapter(find_gguf(name, choice, files.options).file) if choice or names_gguf(name, {}) else None
