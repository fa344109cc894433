"""The embedding whose rows stay in the checkpoint's files."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from hf_exq import patching
from hf_exq.formats.table import MappedTable, TableShape
from hf_exq.nn.state import LAYOUT_KEY
from hf_exq.nn.weight import ReadOnlyWeight
from hf_exq.ops import mapped
from hf_exq.ops.launch import library
from hf_exq.ops.launch.queue import Queue

MOST_JOINED_BYTES = 1 << 30
_ROWS = re.compile(r"(?:shard_(\d+)\.)?weight")


class MappedEmbedding(nn.Module):
    """A frozen embedding that has no tensors, so nothing that moves, casts, shards or copies a model touches its rows.

    Its state dict has only the table's fingerprint. `save_pretrained` writes the rows.
    """

    table: MappedTable
    _is_hf_initialized = True  # transformers leaves such a module out of weight initialisation.

    def __init__(self, table: TableShape, dtype: torch.dtype) -> None:
        """The module cannot run until `table` is a `MappedTable`."""
        super().__init__()
        patching.prepare("saving")  # Otherwise a save would leave the rows out.
        self.table, self.compute_dtype = table, dtype  # type: ignore[assignment]
        self.num_embeddings, self.embedding_dim = table.rows, table.width

    @classmethod
    def from_dense(cls, embedding: nn.Embedding) -> Self:
        """Returns a stand-in for an embedding in memory, whose rows it writes to a temporary file."""
        return cls(MappedTable.of_tensors([embedding.weight]), embedding.weight.dtype).train(embedding.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Returns the rows on the ids' device."""
        rows = torch.compiler.disable(_rows) if torch.compiler.is_compiling() else _rows
        return rows(self.table, input, self.compute_dtype)

    @property
    def weight(self) -> torch.Tensor:
        """The read-only table. It counts as offloaded, so that callers leave their ids where they are."""
        table, dtype = self.table, self.compute_dtype
        read, shape = functools.partial(_joined, table, dtype), (table.rows, table.width)
        weight = ReadOnlyWeight(functools.partial(read, 0, table.rows), shape, dtype, torch.device("meta"))
        weight.read_rows = read
        return weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        patching.prepare("saving")
        super().__setstate__(state)

    def get_extra_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.table.fingerprint), dtype=torch.int32)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Does nothing, since `check_state` has found it to be this table's."""

    _extra_state = property(get_extra_state, set_extra_state)  # accelerate reads each state key as an attribute.

    def check_state(self, state: Mapping[str, Any], prefix: str) -> list[str]:
        """Raises if `state` has the fingerprint or the rows of another table. Returns the keys that have rows."""
        found = {key: _ROWS.fullmatch(key, len(prefix)) for key in state if key.startswith(prefix)}
        numbers = {key: int(match[1] or 0) for key, match in found.items() if match}
        stored = state.get(prefix + LAYOUT_KEY)
        if other := next((key for key, number in numbers.items() if not self._has(state[key], number)), None):
            problem = f"has other rows in {other} than the model"
        elif isinstance(stored, torch.Tensor) and not stored.is_meta and not stored.cpu().equal(self._extra_state):
            problem = f"comes from a model with another {prefix}weight, or was cast"
        else:
            return list(numbers)
        raise ValueError(
            f"state_dict {problem}. That table stays in the checkpoint's files and cannot be replaced. Load the other "
            "checkpoint with from_pretrained."
        )

    def _has(self, rows: torch.Tensor, number: int) -> bool:
        """Whether `rows` are this table's shard of that number. Only the last shard may be shorter than the others."""
        table = self.table

        def starts_at(start: int) -> bool:
            for piece in table.pieces(at := start, start + len(rows)):
                if not table.decode(piece, rows.dtype).equal(rows[at - start : (at := at + len(piece)) - start].cpu()):
                    return False
            return at == start + len(rows)

        fits = rows.shape[1:] == (table.width,) and len(rows) <= table.rows
        return fits and (starts_at(number * len(rows)) or starts_at(table.rows - len(rows)))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if keys := self.check_state(state_dict, prefix):
            state_dict = {key: value for key, value in state_dict.items() if key not in keys}
            state_dict[prefix + LAYOUT_KEY] = self._extra_state
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def mapped_embeddings(model: nn.Module) -> dict[str, MappedEmbedding]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MappedEmbedding)}


def _rows(table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    shape = (*ids.shape, table.width)
    if ids.is_meta:
        return ids.new_empty(shape, dtype=dtype)
    kernels = library.find(ids.device) if ids.is_cuda else None
    if kernels and mapped.can_look_up(table):
        native = dtype if dtype in kernels.dtypes else torch.float32
        return mapped.lookup(Queue(kernels), table, ids.reshape(-1).long().contiguous(), native).view(shape).to(dtype)
    table.check()
    distinct, places = ids.cpu().long().unique(return_inverse=True)
    return table.decode(table.read(distinct), dtype)[places].to(ids.device)


def _joined(table: MappedTable, dtype: torch.dtype, start: int, end: int) -> torch.Tensor:
    if (size := (end - start) * table.width * dtype.itemsize) > MOST_JOINED_BYTES:
        raise RuntimeError(
            f"This would read {size / 2**30:.0f} GiB of a table that stays in the checkpoint's files. Call the module "
            "with ids, or take a range of rows, as in weight[:1000]."
        )
    return torch.cat([table.decode(piece, dtype) for piece in table.pieces(start, end)])
