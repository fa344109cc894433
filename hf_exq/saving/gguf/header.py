"""Makes a saved GGUF file's metadata. A model that was read from GGUF keeps its own, but for what has changed."""

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, LlamaFileType
from gguf import GGMLQuantizationType as Type

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.families import tensor_table, write_settings
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.file_writer import Metadata
from hf_exq.formats.gguf.tokenizer import read_generation_config, read_tokenizer, write_tokenizer
from hf_exq.formats.gguf.tokenizer.generation import write_sampling
from hf_exq.log import warn_once

FILE_TYPE = "general.file_type"
_OF_ONE_FILE = {FILE_TYPE, "general.alignment"}  # A save over the source may change these.
_TOKENS = "tokenizer.ggml.tokens"


class Header(NamedTuple):
    metadata: Metadata
    computed: Mapping[str, torch.Tensor]  # tensors that follow from the config, such as RoPE's factors
    copied: Sequence[str] = ()  # the source's tensors that are no parameters


def _text(value: str) -> GGUFValue:
    return GGUFValue(value, GGUFValueType.STRING)


def _count(value: int) -> GGUFValue:
    return GGUFValue(int(value), GGUFValueType.UINT32)


def _of_config(config: Any) -> Header:
    architecture, settings, tensors = write_settings(config)
    return Header({"general.architecture": _text(architecture), **settings}, tensors)


def new_header(config: Any, name: str, tokenizer: Any, generation_config: Any) -> Header:
    """Returns the header of a model that was not read from GGUF, or raises if llama.cpp could not run that model."""
    settings, tensors, _ = _of_config(config)
    general = {
        "general.type": _text("model"),
        "general.name": _text(PurePath(name).name or config.model_type),
        "general.quantization_version": _count(GGML_QUANT_VERSION),
        FILE_TYPE: _count(0),
    }
    return Header(settings | general | write_tokenizer(tokenizer, config, generation_config), tensors)


def reopened(source: GgufFile) -> GgufFile | None:
    """Returns the source's header as it is on disk now, or None if the file is gone or holds another model."""
    with contextlib.suppress(CheckpointError, OSError):
        now = GgufFile.open(source.path)
        if all(now.metadata.get(key) == source.metadata[key] for key in source.metadata.keys() - _OF_ONE_FILE):
            return now
    warn_once(f"{source.name} is gone or has changed, so its dense tensors are saved as the load rounded them.")
    return None


def _apply_changes(metadata: Metadata, before: Metadata, after: Metadata) -> None:
    for key in before.keys() - after.keys():
        metadata.pop(key, None)
    metadata |= {key: value for key, value in after.items() if before.get(key) != value}


def stored_tokenizer(source: GgufFile) -> Any:
    """Returns the file's tokenizer, or None if it has none that we can build. Its keys can still be copied."""
    with contextlib.suppress(ValueError):
        return read_tokenizer(source)
    return None


def _ends(generation_config: Any) -> set[int]:
    ends = generation_config.eos_token_id
    return set(ends if isinstance(ends, list | tuple) else [ends]) - {None}


def _update_text(
    metadata: Metadata, config: Any, loaded: Any, source: GgufFile, tokenizer: Any, generation_config: Any
) -> None:
    """Changes the keys of the tokenizer and of sampling, where they would now be written differently."""
    stated = read_generation_config(source)
    _apply_changes(metadata, write_sampling(stated), write_sampling(generation_config))
    is_resized = config.vocab_size != loaded.vocab_size
    if tokenizer is None and is_resized:
        raise ValueError(
            f"The model has {config.vocab_size:,} tokens, and the tokenizer of {source.name} has "
            f"{loaded.vocab_size:,}. Pass the model's own as save_pretrained(..., tokenizer=tokenizer)."
        )
    if tokenizer is None and _ends(generation_config) <= _ends(stated):
        return
    own = stored_tokenizer(source) if tokenizer is not None else read_tokenizer(source)
    after = write_tokenizer(own if tokenizer is None else tokenizer, config, generation_config)
    if own is not None:
        before = write_tokenizer(own, loaded, stated)
        if before[_TOKENS] == after[_TOKENS]:
            return _apply_changes(metadata, before, after)
    for key in [key for key in metadata if key.startswith("tokenizer.")]:
        del metadata[key]
    metadata |= after


def _holds(file: GgufFile | None, name: str, values: torch.Tensor) -> bool:
    """Whether the file has these values, but for the rounding of whoever computed them."""
    if file is None or name not in file.tensors or file.tensors[name].shape != values.shape:
        return False
    return torch.allclose(file.read_floats(name).float(), values, rtol=1e-5, atol=0)


def kept_header(
    config: Any, loaded: Any, source: GgufFile, on_disk: GgufFile | None, tokenizer: Any, generation_config: Any
) -> Header:
    """Returns the source's header, changed as `config` differs from `loaded`. No `tokenizer` keeps the source's."""
    metadata = {key: GGUFValue(value, *source.value_types[key]) for key, value in source.metadata.items()}
    available = set(on_disk.tensors if on_disk else ())
    before, after = _of_config(loaded), _of_config(config)
    parameters = {name for entry in tensor_table(loaded, source) for name in entry.parts}
    unloaded = [name for name in source.tensors if name not in parameters and name not in before.computed]
    if unloaded and not (available.issuperset(unloaded) and loaded.num_hidden_layers == config.num_hidden_layers):
        warn_once(f"the saved model lacks {unloaded[0]} and the other tensors of {source.name} that were not loaded.")
        own = f"{after.metadata['general.architecture'].value}."
        metadata = {key: value for key, value in metadata.items() if not key.startswith(own)} | after.metadata
        unloaded = []
    _apply_changes(metadata, before.metadata, after.metadata)
    _update_text(metadata, config, loaded, source, tokenizer, generation_config)
    metadata[FILE_TYPE] = _count(0)  # `file_type` gives the value once the tensors are written.
    copied = [name for name, values in after.computed.items() if _holds(on_disk, name, values)]
    computed = {name: values for name, values in after.computed.items() if name not in copied}
    return Header(metadata, computed, copied + unloaded)


def file_type(types: Mapping[str, Type], shapes: Mapping[str, Sequence[int]], source: GgufFile | None) -> Metadata:
    """Returns the key that names the file's recipe: the source's if no type changed, or else the commonest type."""
    is_stated = source and source.value_types.get(FILE_TYPE) == (GGUFValueType.UINT32, None)
    if source and is_stated and all(each.type == types.get(name, each.type) for name, each in source.tensors.items()):
        return {FILE_TYPE: _count(source.metadata[FILE_TYPE])}
    weights = collections.Counter[Type]()
    for name, type in types.items():
        weights[type] += math.prod(shapes[name]) * name.startswith("blk.")
    commonest = weights.most_common(1)[0][0].name
    names = (f"MOSTLY_{commonest}{ending}" for ending in ("", "_M", "_MOE"))
    return {FILE_TYPE: _count(next((LlamaFileType[name] for name in names if name in LlamaFileType.__members__), 0))}
