"""One table of names and settings for each family, in makers/, which serves reading and writing GGUF."""

import collections
import copy
import dataclasses
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from hf_exq.formats.gguf.families.entry import Entry, InHeader, Kind, inverse
from hf_exq.formats.gguf.families.reading import read_config
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.families.writing import write_settings
from hf_exq.formats.gguf.file import GgufFile

__all__ = [
    "ABSENT_MODULES",
    "Entry",
    "InHeader",
    "Kind",
    "architecture_of",
    "inverse",
    "read_config",
    "table_to_write",
    "tensor_table",
    "whole_config",
    "with_fused_parts",
    "write_settings",
]

ABSENT_MODULES = "gguf_absent_modules"  # a config's list of the modules that its model is built without


def whole_config(config: Any) -> Any:
    """Returns the config to load a file's language model with, which is its own unless it needs a wrapper."""
    if (wrapper := family_of(config).wrapper) is None:
        return config
    classes = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[wrapper.model_type]]
    tower = {ABSENT_MODULES: list(wrapper.tower), **copy.deepcopy(wrapper.settings)}
    return AutoConfig.for_model(wrapper.model_type, text_config=config, architectures=classes, **tower)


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


def with_fused_parts(config: Any, file: GgufFile) -> GgufFile:
    """Returns the file with a tensor for each run of rows that `table_to_write` takes out of a fused one."""
    parts = {}
    for fused, own in zip(tensor_table(config, file), table_to_write(config, file), strict=True):
        if fused.names != own.names and (rows := fused.row_order) is not None and fused.names[0] in file.tensors:
            parts[own.names[0]] = file.tensors[fused.names[0]].select(slice(int(rows.min()), int(rows.max()) + 1))
    return dataclasses.replace(file, tensors=file.tensors | parts)
