"""Finds Qwen4's n-gram tables in a checkpoint, and puts embeddings that read them from its files into the model.

A table is one tensor, or numbered shards of rows that transformers would join. In FP8 it has one `weight_scale`.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_exq.formats.errors import CheckpointError, ShapeError, bad_tensor, unsupported
from hf_exq.formats.index import tensor_ranges
from hf_exq.formats.module import TensorInfo
from hf_exq.formats.table import MappedTable, Shard, TableShape
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.files.tensors import TensorReader
from hf_exq.loading.names import KeyMap
from hf_exq.nn.mapped import MappedEmbedding
from hf_exq.nn.state import LAYOUT_KEY

SCALE = "weight_scale"
_KEY = re.compile(r"(.*\.ple_embedding\.ngram_embedding)\.(.+)")
_SHARD = re.compile(r"shard_(0|[1-9]\d*)\.weight")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)

dense_load: ContextVar[Checkpoint | None] = ContextVar("dense_load", default=None)


class StoredTable(NamedTuple):
    """What the headers say about a table."""

    shape: TableShape
    parts: Mapping[str, TensorInfo]  # in the order of their rows
    scale_key: str | None

    @property
    def keys(self) -> list[str]:
        return [*self.parts, *filter(None, [self.scale_key])]

    @property
    def nbytes(self) -> int:
        return self.shape.nbytes


def is_table_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def has_tables(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "ple_layer_ids", None))


@contextlib.contextmanager
def mapping_tables(checkpoint: Checkpoint) -> Iterator[None]:
    """Within the block, a load of this checkpoint that has no `ExqConfig` also leaves its tables in the files."""
    token = dense_load.set(checkpoint)
    try:
        yield
    finally:
        dense_load.reset(token)


def plan_tables(model: Any, checkpoint: Checkpoint, transforms: list[Any]) -> dict[str, StoredTable]:
    """Replaces each table's embedding with a placeholder, and returns the tables by their modules' names."""
    suffixes: dict[str, list[str]] = {}
    for match in filter(None, map(_KEY.fullmatch, checkpoint.index)):
        suffixes.setdefault(match[1], []).append(match[2])
    if not suffixes:
        return {}
    state, tables = model.state_dict(), {}
    targets = KeyMap([f"{each}.weight" for each in suffixes], transforms, state, model.base_model_prefix).targets
    for stored, own in suffixes.items():
        if (target := targets[f"{stored}.weight"]) in state:
            module = model.get_submodule(name := target.removesuffix(".weight"))
            tables[name] = _described(checkpoint, stored, own, module)
            model.set_submodule(name, MappedEmbedding(tables[name].shape, module.weight.dtype).train(module.training))
    return tables


def without_tables(checkpoint: Checkpoint, tables: Mapping[str, StoredTable]) -> Checkpoint:
    keys = {key for table in tables.values() for key in table.keys}
    return dataclasses.replace(
        checkpoint, index={key: info for key, info in checkpoint.index.items() if key not in keys}
    )


def _row_keys(checkpoint: Checkpoint, stored: str, suffixes: list[str]) -> list[str]:
    numbers = {int(match[1]) for match in map(_SHARD.fullmatch, suffixes) if match}
    if other := min(
        (each for each in suffixes if each not in ("weight", SCALE) and not _SHARD.fullmatch(each)), default=""
    ):
        key, remedy = f"{stored}.{other}", "Use a release whose table is in bf16, or in FP8 with one scale"
        raise unsupported(str(checkpoint.index[key].file), f"n-gram tables with tensors such as {key}", remedy)
    if "weight" not in suffixes:
        if (absent := next(number for number in range(len(numbers) + 1) if number not in numbers)) <= max(
            numbers, default=0
        ):
            raise bad_tensor(checkpoint.name, f"{stored}.shard_{absent}.weight", "is missing")
        return [f"{stored}.shard_{number}.weight" for number in sorted(numbers)]
    if numbers:
        raise bad_tensor(checkpoint.name, f"{stored}.weight", "is there both whole and in shards")
    return [f"{stored}.weight"]


def _described(checkpoint: Checkpoint, stored: str, suffixes: list[str], module: nn.Embedding) -> StoredTable:
    parts = {key: checkpoint.index[key] for key in _row_keys(checkpoint, stored, suffixes)}
    (first_key, first), (rows, width) = next(iter(parts.items())), module.weight.shape
    if first.dtype not in _DTYPES and not first.is_gguf_blocks:
        raise unsupported(str(first.file), f"n-gram tables stored as {first.dtype}, as tensor {first_key} is")
    for key, info in parts.items():
        if info.shape[1:] != (width,):
            raise bad_tensor(info.file, key, f"has shape {list(info.shape)}, but a row has {width} values", ShapeError)
        if info.dtype != first.dtype:
            raise bad_tensor(info.file, key, f"is {info.dtype}, and the table's first shard is {first.dtype}")
    if (found := sum(info.shape[0] for info in parts.values())) != rows:
        raise ShapeError(
            f"{checkpoint.name}: the n-gram table {stored} has {found:,} rows in {len(parts)} tensors, but the model's "
            f"config needs {rows:,}. Its last shards may be missing. Download it again, or correct the config."
        )
    scale = checkpoint.index.get(scale_key := f"{stored}.{SCALE}")
    if scale is None and first.dtype == torch.float8_e4m3fn:
        raise bad_tensor(checkpoint.name, scale_key, "is missing, and the table is in FP8")
    if scale and (math.prod(scale.shape) != 1 or not scale.is_dense_float):
        raise unsupported(str(scale.file), f"n-gram tables with other scales than one float, as {scale_key} is {scale}")
    format = first.gguf.parts[0].type if first.is_gguf_blocks else first.dtype
    return StoredTable(TableShape(rows, width, format), parts, scale and scale_key)


def _shards(parts: Mapping[str, TensorInfo], row_bytes: int) -> Iterator[Shard]:
    ranges = {}
    for key, info in parts.items():
        if info.gguf:
            yield Shard(info.gguf.parts[0].path, info.gguf.parts[0].offset, info.shape[0])
            continue
        if info.file not in ranges:
            with info.file.open("rb") as file:
                ranges[info.file] = tensor_ranges(file)
        if (found := ranges[info.file].get(key)) is None or len(found) != info.shape[0] * row_bytes:
            raise CheckpointError(f"{info.file} changed while it was being read. Load it again.")
        yield Shard(info.file, found.start, info.shape[0])


def open_tables(model: Any, tables: Mapping[str, StoredTable], reader: TensorReader) -> list[str]:
    """Gives the placeholders their tables, and returns the state-dict keys that this fills."""
    for name, (shape, parts, scale_key) in tables.items():
        scale = 1.0 if scale_key is None else reader.read(scale_key).item()
        if scale_key and not math.isfinite(scale):
            raise bad_tensor(reader.index[scale_key].file, scale_key, "is not finite")
        if reader.pickled.keys().isdisjoint(parts):
            table = MappedTable(_shards(parts, shape.row_bytes), shape.width, shape.format, scale)
        else:  # A pickle does not say where its tensors lie.
            table = MappedTable.of_tensors(map(reader.read, parts), scale)
        model.get_submodule(name).table = table
    return [f"{name}.{LAYOUT_KEY}" for name in tables]
