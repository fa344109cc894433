"""The cached past of a batch whose rows have equal length, as in transformers' caches."""

import functools
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hf_exq.engine.step.pages import LayerPlace, PageFormat, Sequence, StatePlace
from hf_exq.ops.attention import paged
from hf_exq.ops.launch.queue import Queue

Pair = tuple[torch.Tensor, torch.Tensor]
Tensors = tuple[torch.Tensor, ...]


class History:
    """An immutable batch of sequences. Column n of the batch is slot n of each sequence."""

    def __init__(
        self, format: PageFormat, sequences: Iterable[Sequence], starts: tuple[int, ...] | None = None
    ) -> None:
        self.format, self.sequences = format, tuple(sequences)
        self.starts = starts or (0,) * len(format.windows)  # the first column that each group still holds
        self.length = self.sequences[0].length
        self._derived: tuple[Any, Any, History] | None = None

    @classmethod
    def of_tensors(cls, format: PageFormat, length: int, layers: list[Tensors]) -> "History":
        """Builds a history from each layer's last keys and values, or from a recurrent mixer's `states`."""
        places = zip(format.layers, layers, strict=False)
        held = {place.group: keys.shape[2] for place, (keys, *_) in places if isinstance(place, LayerPlace)}
        starts = tuple(length - held[group] for group in range(len(format.windows)))
        history = cls(format, [Sequence().grown(format, length, starts) for _ in range(len(layers[0][0]))], starts)
        tables = history.upload_tables()
        for layer, own in enumerate(layers):
            if isinstance(format.layers[layer], StatePlace):
                for row, views in enumerate(history._state_views(layer, length)):
                    for view, tensor in zip(views, own, strict=True):
                        view.copy_(tensor[row].detach())
                continue
            keys, values = own
            if keys.stride() != values.stride() or keys.stride(3) != 1 or (keys.data_ptr() | values.data_ptr()) % 4:
                keys, values = torch.stack([keys, values]).contiguous()
            history._transfer(paged.TO_PAGES, tables, layer, length - keys.shape[2], keys, values)
        return history

    def has_states(self, length: int) -> bool:
        return all(sequence.has_state(length) for sequence in self.sequences)

    def _state_views(self, layer: int, length: int) -> list[list[torch.Tensor]]:
        offset, shape, partition = self.format.layers[layer]
        pages = [dict(each.states)[length][partition] for each in self.sequences]
        return [shape.views(page.memory[offset:], self.format.dtype) for page in pages]

    def states(self, layer: int, length: int) -> Tensors:
        """Returns a mixer's convolution inputs and any matrices after `length` columns, as transformers does."""
        return tuple(map(torch.stack, zip(*self._state_views(layer, length), strict=True)))

    def tensors(self, layer: int, first: int, tables: torch.Tensor | None = None) -> Pair:
        """Returns a layer's keys and values from column `first` on, with zeros where none are held."""
        format, place = self.format, self.format.layers[layer]
        size, dtype = place.head_size, format.dtype
        if format.bits != paged.UNQUANTIZED:
            size, dtype = paged.entry_bytes(size, format.bits), torch.uint8
        shape = (len(self.sequences), place.kv_heads, self.length - first, size)
        keys, values = (torch.empty(shape, dtype=dtype, device=format.home_of(layer).device) for _ in range(2))
        self._transfer(paged.FROM_PAGES, self.upload_tables() if tables is None else tables, layer, first, keys, values)
        return keys, values

    def upload_tables(self) -> torch.Tensor:
        """Uploads an abi.Token for each group and sequence, followed by the page table."""
        words, groups = array("i"), len(self.starts)
        for start in self.starts:
            table = 0
            for sequence in self.sequences:
                words.extend((table, 0, max(start, sequence.start), 0))
                table += len(sequence.pages) // groups
        return self.format.partitions[0].upload(b"".join([words, *(sequence.addresses for sequence in self.sequences)]))

    def _transfer(self, direction: int, tables: torch.Tensor, layer: int, first: int, *both: torch.Tensor) -> None:
        kernels = self.format.home_of(layer)
        tables = tables.to(kernels.device)
        group_bytes, address = 16 * len(self.sequences), tables.data_ptr()
        pages = self.format.describe(layer, address + group_bytes * len(self.starts))
        sequences = address + group_bytes * self.format.layers[layer].group
        paged.transfer(Queue(kernels), direction, pages, sequences, first, *both)

    def starts_at(self, length: int, sliding: tuple[bool, ...]) -> tuple[int, ...]:
        """Returns `starts` for that length, where the groups that are `sliding` keep only their window."""
        if not any(sliding):
            return self.starts
        groups = zip(self.starts, self.format.windows, sliding, strict=True)
        return tuple(
            [max(start, length + 1 - window) if window and slides else start for start, window, slides in groups]
        )

    def cropped(self, count: int, sliding: tuple[bool, ...]) -> "History":
        format, length = self.format, self.length - count
        starts = self.starts_at(length, sliding)
        return History(
            format, [each.truncated(format, length).trimmed(format, starts) for each in self.sequences], starts
        )

    def selected(self, rows: Iterable[int]) -> "History":
        return History(self.format, [self.sequences[row] for row in rows], self.starts)

    def derive(self, operation: Any, argument: Any, make: Callable[[], "History"]) -> "History":
        """Remembers the result of `make`, because a cache applies one change to each layer and all must share it.

        `operation` is compared by value, and `argument` by identity.
        """
        if self._derived is None or self._derived[0] != operation or self._derived[1] is not argument:
            self._derived = operation, argument, make()
        return self._derived[2]


class Reordered(History):
    """A history whose rows are chosen by a tensor on the device. The host waits for it only when the rows are read."""

    def __init__(self, history: History, rows: torch.Tensor) -> None:
        self.format, self.starts, self.length, self._derived = history.format, history.starts, history.length, None
        self._choice: list[Any] = [history.sequences, rows.clone()]

    @functools.cached_property
    def sequences(self) -> tuple[Sequence, ...]:  # type: ignore[override]
        sequences, rows = self._choice
        chosen = tuple([sequences[row] for row in rows.tolist()])
        self._choice.clear()  # This frees the other rows' pages.
        return chosen
