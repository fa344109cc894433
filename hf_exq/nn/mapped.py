"""The embedding whose rows stay in the checkpoint's files."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from hf_exq.formats.table import MappedTable
from hf_exq.nn.state import LAYOUT_KEY
from hf_exq.nn.weight import ReadOnlyWeight

MOST_JOINED_BYTES = 1 << 30


class MappedEmbedding(nn.Module):
    """A frozen embedding that has no tensors, so nothing that moves, casts, shards or copies a model touches its rows.

    Its state dict has only the table's fingerprint. `save_pretrained` writes the rows.
    """

    _is_hf_initialized = True  # transformers leaves such a module out of weight initialisation.

    def __init__(self, table: MappedTable, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.compute_dtype = table, dtype
        self.num_embeddings, self.embedding_dim = table.rows, table.width

    @classmethod
    def from_dense(cls, embedding: nn.Embedding) -> Self:
        """Returns a stand-in for an embedding in memory, whose rows it writes to a temporary file."""
        return cls(MappedTable.of_tensor(embedding.weight), embedding.weight.dtype).train(embedding.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Returns the rows on the ids' device. It waits for that device, which the engine's own lookup does not."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_rows)(self.table, input, self.compute_dtype)
        return _rows(self.table, input, self.compute_dtype)

    @property
    def weight(self) -> torch.Tensor:
        """The read-only table, which counts as on the CPU. A range of its rows is read alone."""
        table, dtype = self.table, self.compute_dtype
        read = functools.partial(_joined, table, dtype)
        weight = ReadOnlyWeight(
            functools.partial(read, 0, table.rows), (table.rows, table.width), dtype, torch.device("cpu")
        )
        weight.read_rows = read
        return weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.table.fingerprint), dtype=torch.int32)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Does nothing, since `check_state` has found it to be this table's."""

    _extra_state = property(get_extra_state, set_extra_state)  # accelerate reads each state key as an attribute.

    def check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """Raises if `state` has rows for this table, or comes from a model with another table."""
        stored = state.get(prefix + LAYOUT_KEY)
        if f"{prefix}weight" in state or f"{prefix}shard_0.weight" in state:
            problem = f"has rows for {prefix}weight"
        elif isinstance(stored, torch.Tensor) and not stored.is_meta and not stored.cpu().equal(self._extra_state):
            problem = f"comes from a model with another {prefix}weight, or was cast"
        else:
            return
        raise ValueError(
            f"state_dict {problem}. That table stays in the checkpoint's files and cannot be replaced. Load the other "
            "checkpoint with from_pretrained."
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.check_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def mapped_embeddings(model: nn.Module) -> dict[str, MappedEmbedding]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MappedEmbedding)}


def _rows(table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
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
