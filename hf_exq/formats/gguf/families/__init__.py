"""One table of names and settings for each family, in makers/, which serves reading and writing GGUF."""

import collections
from typing import Any

from hf_exq.formats.gguf.families.entry import Entry, Kind, inverse
from hf_exq.formats.gguf.families.reading import read_config
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.families.writing import write_settings
from hf_exq.formats.gguf.file import GgufFile

__all__ = [
    "Entry",
    "Kind",
    "architecture_of",
    "inverse",
    "read_config",
    "table_to_write",
    "tensor_table",
    "write_settings",
]


def architecture_of(config: Any) -> str:
    return family_of(config).architecture


def tensor_table(config: Any, file: GgufFile | None = None) -> list[Entry]:
    """Returns an entry for each tensor of the model's state, except a tied head.

    Converters differ in which projections they fuse. The entries follow `file`, or without one, llama.cpp's converter.
    """
    return family_of(config).table(config, None if file is None else file.tensors)


def table_to_write(config: Any, source: GgufFile | None) -> list[Entry]:
    """Returns a table that fuses what `source` does, except where one tensor would hold several parameters."""
    if source is None:
        return tensor_table(config)
    uses = collections.Counter(name for entry in tensor_table(config, source) for name in entry.parts)
    return family_of(config).table(config, {name for name in source.tensors if uses[name] == 1})
