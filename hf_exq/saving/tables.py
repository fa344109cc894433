"""Adds a model's mapped tables to the checkpoint that transformers has just written, a few megabytes at a time.

The rows go into files of their own, cut into the shards that transformers would make of them.
"""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils import CONFIG_NAME
from transformers.utils.logging import tqdm

from hf_exq.formats.index import DTYPE_NAMES, index_checkpoint
from hf_exq.formats.repository import embedded_settings
from hf_exq.loading.names import saved_names
from hf_exq.loading.tables import SCALE, is_table_key
from hf_exq.log import warn_once
from hf_exq.nn.mapped import MappedEmbedding, mapped_embeddings
from hf_exq.ops.layout import ceil_div
from hf_exq.saving.staging import old_config

FILE_BYTES = 4 << 30  # A reader may map a whole file, or even read it.
_HOLD_FP8 = ("fp8", "modelopt")  # Under other methods, transformers would cast an FP8 table and drop its scale.


class _Tensor(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Iterable[torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def without_fingerprints(model: Any, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns what transformers is to write of `state`. Raises if that has other tables than the model."""
    for name, module in mapped_embeddings(model).items():
        module.check_state(state, f"{name}.")
    own = tuple(f"{name}." for name in mapped_embeddings(model))
    return {key: value for key, value in state.items() if not (is_table_key(key) and key.startswith(own))}


@contextlib.contextmanager
def hashing_as_built(model: Any) -> Iterator[None]:
    """Within the block, the config's first end token is the one that n-grams are hashed with. Trainer changes it."""
    config = model.config.get_text_config()
    ends = [model.get_submodule(name.rpartition(".")[0]).eos_token_id for name in mapped_embeddings(model)]
    before = getattr(config, "eos_token_id", None)
    listed = before if isinstance(before, list) else [] if before is None else [before]
    if not ends or listed[:1] == ends[:1]:
        yield
        return
    config.eos_token_id = list(dict.fromkeys([ends[0], *listed]))
    try:
        yield
    finally:
        config.eos_token_id = before


def _tensors(name: str, module: MappedEmbedding, shards: int, holds_fp8: bool) -> Iterator[_Tensor]:
    """Yields the table's own bytes if the format can hold them, and else the values that the model computes with."""
    table = module.table
    is_fp8 = table.format == torch.float8_e4m3fn
    is_kept = holds_fp8 if is_fp8 else isinstance(table.format, torch.dtype) and table.scale == 1
    dtype: Any = table.format if is_kept else module.compute_dtype
    if not is_kept:
        warn_once(f"the n-gram table is saved as {dtype}, which is larger, since this format cannot hold it as it is.")
    length = ceil_div(table.rows, shards)
    for number, start in enumerate(range(0, table.rows, length)):
        pieces = table.pieces(start, end := min(start + length, table.rows))
        values = pieces if is_kept else (table.decode(piece, dtype) for piece in pieces)
        yield _Tensor(f"{name}.shard_{number}.weight", (end - start, table.width), dtype, values)
    if is_fp8 and is_kept:
        scale = torch.tensor([table.scale], dtype=torch.float32, device="cpu")
        scale = scale.bfloat16() if scale.bfloat16() == scale else scale
        yield _Tensor(f"{name}.{SCALE}", (1,), scale.dtype, [scale])


def _by_file(tensors: Iterable[_Tensor], most_bytes: int) -> list[list[_Tensor]]:
    files: list[list[_Tensor]] = []
    room = -1
    for tensor in tensors:
        if tensor.nbytes > room:
            files.append([])
            room = most_bytes
        files[-1].append(tensor)
        room -= tensor.nbytes
    return files


def _write(path: Path, tensors: list[_Tensor]) -> None:
    tensors = sorted(tensors, key=lambda each: -each.dtype.itemsize)  # That keeps each of them aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for each in tensors:
        offsets = [end, end := end + each.nbytes]
        header[each.key] = {"dtype": DTYPE_NAMES[each.dtype], "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in tensors:
            for piece in each.pieces:
                file.write(piece.view(torch.uint8).numpy().data)


def _undeclare_fp8(folder: Path) -> None:
    """Removes the setting by which vLLM knows that the table is in FP8."""
    config = old_config(folder)
    if "float8" in str((section := config.get("text_config") or config).get("ple_embedding_dtype")):
        del section["ple_embedding_dtype"]
        (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def add_tables(model: Any, folder: Path, variant: str | None, most_bytes: int, transforms: list[Any]) -> None:
    """Numbers the folder's weight files anew, with the tables' files after them, and writes the index of all."""
    mark = f".{variant}" if variant else ""
    single, listing = folder / f"model{mark}.safetensors", folder / f"model.safetensors.index{mark}.json"
    if not (modules := mapped_embeddings(model)) or not (listing.exists() or single.exists()):
        return  # Of several ranks, only one writes files.
    names = saved_names(modules, transforms)
    settings: Any = embedded_settings(old_config(folder)) or {}
    options = model.config.get_text_config().split_ngram_parts, settings.get("quant_method") in _HOLD_FP8
    tensors = [each for name, module in modules.items() for each in _tensors(names[name], module, *options)]
    if not any(each.dtype == torch.float8_e4m3fn for each in tensors):
        _undeclare_fp8(folder)
    added = _by_file(tensors, min(most_bytes, FILE_BYTES))

    index = index_checkpoint(listing if listing.exists() else single)
    written = sorted({info.file for info in index.values()})
    count = len(written) + len(added)
    paths = [single.with_stem(f"{single.stem}-{number:05}-of-{count:05}") for number in range(1, count + 1)]
    renamed = {old: old.rename(new) for old, new in zip(written, paths, strict=False)}
    places = {key: renamed[info.file].name for key, info in index.items()}
    for path, own in zip(paths[len(written) :], tqdm(added, desc="Writing the n-gram table"), strict=True):
        _write(path, own)
        places |= dict.fromkeys((each.key for each in own), path.name)
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in index.values())
    size += sum(each.nbytes for each in tensors)
    contents = {"metadata": {"total_parameters": model.num_parameters(), "total_size": size}, "weight_map": places}
    listing.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
