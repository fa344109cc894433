"""Sparse attention's keys, values and index, between pages and transformers' cache layers.

transformers 5.17 keeps each token's key for the indexer, and all positions on the cache itself. Later releases keep
each finished group's pooled key, and as a tail the unfinished group's keys with their cosines and sines.
"""

import collections
from typing import Any

import torch
from transformers import cache_utils

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import PagedKeys
from hf_exq.engine.calls.layers.paged import require_tensor, serves, stock_attribute
from hf_exq.engine.step.pages import PageFormat
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import paged, sparse
from hf_exq.ops.attention.sparse import AXES, IndexedShape
from hf_exq.ops.layout import ceil_div

STREAM = "indexer"  # the name under which a layer keeps its pooled keys and its tail


class _Part:
    """A copy of one of the `IndexPlaces` of all of a history's pages. Slots are given as [rows, ...]."""

    def __init__(self, history: History, layer: int, name: str) -> None:
        format, self._history, self._layer = history.format, history, layer
        shape, self._tokens = format.layers[layer].shape, format.page_tokens
        places = shape.places(self._tokens, format.dtype)
        self._offset, end = places[places._fields.index(name) :][:2]
        self._group = shape.group if name in ("pooled", "angles") else 1
        dtype = torch.int32 if name == "positions" else format.dtype
        width = {"positions": AXES, "angles": 2 * shape.pairs}.get(name, shape.index_size)
        size = (len(history.sequences), ceil_div(history.length, self._tokens), end - self._offset)
        self._bytes = torch.zeros(size, dtype=torch.uint8, device=format.home_of(layer).device)
        used = self._bytes.view(dtype)[..., : ceil_div(self._tokens, self._group) * width]
        self._entries = used.unflatten(2, (-1, width))

    def _transfer(self, direction: int) -> None:
        with self._history.pages_of(self._layer) as (queue, pages, sequences):
            sparse.transfer(queue, direction, pages, sequences, self._offset, self._bytes)

    def _places(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = torch.arange(len(slots), device=slots.device).view(-1, *[1] * (slots.ndim - 1)).expand_as(slots)
        return rows, slots // self._tokens, slots % self._tokens // self._group

    def read(self, slots: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        """Returns the slots' entries, with zeros for those that are not `present`."""
        self._transfer(paged.FROM_PAGES)
        return self._entries[self._places(slots * present)].masked_fill_(~present[..., None], 0)

    def read_columns(self) -> torch.Tensor:
        """Returns each token's entry, with zeros for padding that was never computed."""
        self._transfer(paged.FROM_PAGES)
        columns = self._entries.flatten(1, 2)[:, : self._history.length]
        for row, sequence in enumerate(self._history.sequences):
            if sequence.start:
                columns[row, : sequence.start] = 0
        return columns

    def write(self, slots: torch.Tensor, present: torch.Tensor, entries: torch.Tensor) -> None:
        """Stores the entries that are `present`, and zeros in all other places."""
        self._entries[tuple(each[present] for each in self._places(slots))] = entries.detach()[present]
        self._transfer(paged.TO_PAGES)


def _counts(history: History, layer: int, lengths: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's first real column, [rows, 1], and how many real tokens it has at each of the `lengths`."""
    device = history.format.home_of(layer).device
    firsts, ends = torch.tensor([(real.start, real.stop) for real in history.real], device=device).split(1, dim=1)
    return firsts, (torch.arange(lengths.start, lengths.stop, device=device).minimum(ends) - firsts).clamp(min=0)


def _stock(name: str) -> list[type]:
    return [getattr(cache_utils, name)] if hasattr(cache_utils, name) else []


@serves(IndexedShape, *_stock("DynamicCompressedLayer"))
class PagedGroups(PagedKeys):
    compressed_states, compression_tails = stock_attribute("compressed_states"), stock_attribute("compression_tails")
    compression_history = stock_attribute("compression_history")
    reads_padding = True
    record_past: bool

    @classmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> int:
        columns, shape = super().check(layer, format, index, rows, length), format.layers[index].shape
        if any(layer.compression_history.values()):
            raise Unsupported("the cache has recorded tokens that have not been cropped yet")
        require_tensor(
            layer.compressed_states.get(STREAM), (rows, ceil_div(length, shape.group), shape.index_size), format, index
        )
        require_tensor(
            layer.compression_tails.get(STREAM), (rows, shape.group, shape.index_size + 4 * shape.pairs), format, index
        )
        return columns

    @classmethod
    def load(cls, layer: Any, history: History, index: int, tables: torch.Tensor) -> None:
        pooled, tail = layer.compressed_states[STREAM], layer.compression_tails[STREAM]
        super().load(layer, history, index, tables)
        shape = history.format.layers[index].shape
        firsts, counts = _counts(history, index, range(history.length, history.length + 1))
        ends = shape.group * torch.arange(1, pooled.shape[1] + 1, device=counts.device)
        _Part(history, index, "pooled").write(firsts + ends - 1, ends <= counts, pooled)
        tokens = counts - counts % shape.group + torch.arange(shape.group, device=counts.device)
        slots, present = firsts + tokens, tokens < counts
        keys, cosines, _, sines, _ = tail.split([shape.index_size, *[shape.pairs] * 4], dim=2)
        _Part(history, index, "keys").write(slots, present, keys)
        _Part(history, index, "angles").write(slots[:, :1], present[:, :1], torch.cat([cosines, sines], dim=2)[:, :1])

    def attributes(self, shape: Any) -> dict[str, Any]:
        own = dict.fromkeys(("compressed_states", "compression_tails", "compression_history"))
        return super().attributes(shape) | own

    def tensors(self) -> dict[str, Any]:
        """A recording stock layer also keeps the groups that a crop could reopen. Only a group's first angles count."""
        history, index, length = self.history, self.index, self.history.length
        group = history.format.layers[index].shape.group
        firsts, counts = _counts(history, index, range(history.loaded if self.record_past else length, length + 1))
        count, device = counts[:, -1:], counts.device
        ends = group * torch.arange(1, ceil_div(length, group) + 1, device=device)
        pooled = _Part(history, index, "pooled").read(firsts + ends - 1, ends <= count)

        oldest = counts[:, :1] // group
        tokens = group * oldest + torch.arange(group * (1 + ceil_div(counts.shape[1] - 1, group)), device=device)
        keys = _Part(history, index, "keys").read(firsts + tokens, tokens < count)
        angles = _Part(history, index, "angles").read(firsts + tokens - tokens % group, tokens < count)
        cosines, sines = angles.chunk(2, dim=2)
        groups = torch.cat([keys, cosines, cosines, sines, sines], dim=2).unflatten(1, (-1, group))
        tail = groups[torch.arange(len(groups), device=device), (count // group - oldest)[:, 0]]
        recorded = collections.defaultdict(list, {STREAM: [(group, counts, groups)]} if counts.shape[1] > 1 else {})
        own = {"compressed_states": {STREAM: pooled}, "compression_tails": {STREAM: tail}}
        return super().tensors() | own | {"compression_history": recorded}

    def crop(self, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], int) and self.history.length + args[0] < self.history.loaded:
            return self.unpage().crop(*args, **kwargs)  # The single keys are gone, so transformers raises.
        return super().crop(*args, **kwargs)


@serves(IndexedShape, *_stock("DynamicIndexedLayer"))
class PagedIndexKeys(PagedKeys):
    indexer_keys = stock_attribute("indexer_keys")
    reads_padding = True

    @classmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> int:
        columns = super().check(layer, format, index, rows, length)
        require_tensor(layer.indexer_keys, (rows, length, format.layers[index].shape.index_size), format, index)
        return columns

    @classmethod
    def check_cache(cls, cache: Any, rows: int, length: int) -> None:
        positions = getattr(cache, "position_ids", None)
        if positions is None or positions.shape not in ((AXES, rows, length), (AXES, 1, length)):
            raise Unsupported("the cache's position_ids do not match its tokens")

    @classmethod
    def finish_loading(cls, cache: Any, history: History, indices: list[int], decoder: Any) -> None:
        positions, firsts = cache.position_ids.expand(-1, len(history.real), -1), [real.start for real in history.real]
        for index in indices:
            mixer, keys = decoder.blocks[index].mixer, cache.layers[index].indexer_keys.detach()
            rope = sparse.Rope(positions, *decoder.rotary.tables(keys.device)[mixer.heads.rope])
            with history.pages_of(index) as (queue, pages, _):
                sparse.store(queue, keys, mixer.indexer, mixer.heads, pages, firsts, rope)

    @classmethod
    def finish_writing(cls, cache: Any, history: History, indices: list[int]) -> None:
        """The stock model reads the positions before any layer's tensors, so they cannot wait for `unpage`."""
        positions = _Part(history, indices[0], "positions").read_columns().permute(2, 0, 1)
        with torch.inference_mode(False):  # A later crop may be outside inference mode.
            cache.position_ids = positions.to(history.format.partitions[0].device, torch.int64)
        for index in indices:
            cache.layers[index].positions_of_cache = cache.position_ids

    def attributes(self, shape: Any) -> dict[str, Any]:
        format = {"indexer_dtype": None, "indexer_device": None}
        return super().attributes(shape) | format | {"indexer_keys": None, "is_indexer_initialized": True}

    def tensors(self) -> dict[str, Any]:
        keys = _Part(self.history, self.index, "keys").read_columns()
        return super().tensors() | {"indexer_keys": keys, "indexer_dtype": keys.dtype, "indexer_device": keys.device}

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """A stock layer leaves the cache's positions too long, which then rotate later groups wrongly."""
        super().crop(*args, **kwargs)
        self.positions_of_cache.data = self.positions_of_cache[..., : self.get_seq_length()]
