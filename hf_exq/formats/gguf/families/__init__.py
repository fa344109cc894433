"""One table of names and settings for each family, which serves reading and writing GGUF. Makers have a file each."""

from typing import Any

from hf_exq.formats.gguf.families.entry import Entry, Kind, inverse
from hf_exq.formats.gguf.families.reading import read_config
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.families.writing import write_settings
from hf_exq.formats.gguf.file import GgufFile

__all__ = ["Entry", "Kind", "architecture_of", "inverse", "read_config", "tensor_table", "write_settings"]


def architecture_of(config: Any) -> str:
    return family_of(config).architecture


def tensor_table(config: Any, file: GgufFile | None = None) -> list[Entry]:
    """Returns an entry for each tensor of the model's state, except a tied head.

    Converters differ in which projections they fuse. The entries follow `file`, or without one, llama.cpp's converter.
    """
    return family_of(config).table(config, None if file is None else file.tensors)
