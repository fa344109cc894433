"""The cached past of a batch whose rows have equal length, as in transformers' caches."""

import contextlib
import functools
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops.launch.queue import Queue


class History:
    """An immutable batch of sequences. Column n of the batch is slot n of each sequence."""

    # A cache notes these two when it is given the history.
    real: tuple[range, ...] = ()  # each row's columns that are not padding; a range may go on past the last
    loaded = 0  # how many columns were copied in from transformers' tensors

    def __init__(
        self, format: PageFormat, sequences: Iterable[Sequence], starts: tuple[int, ...] | None = None
    ) -> None:
        self.format, self.sequences = format, tuple(sequences)
        self.starts = starts or (0,) * len(format.windows)  # the first column that each group still holds
        self.length = self.sequences[0].length
        self._derived: tuple[Any, Any, History] | None = None

    @classmethod
    def unfilled(cls, format: PageFormat, rows: int, length: int, starts: tuple[int, ...]) -> "History":
        """Returns a history with pages for its columns from `starts` on, for the caller to fill."""
        return cls(format, [Sequence().grown(format, length, starts) for _ in range(rows)], starts)

    def start_of(self, layer: int) -> int:
        return self.starts[self.format.layers[layer].group]

    def has_states(self, length: int) -> bool:
        return all(sequence.has_state(length) for sequence in self.sequences)

    def upload_tables(self) -> torch.Tensor:
        """Uploads an abi.Token for each group and sequence, followed by the page table."""
        words, groups = array("i"), len(self.starts)
        for start in self.starts:
            table = 0
            for sequence in self.sequences:
                words.extend((table, 0, max(start, sequence.start), 0))
                table += len(sequence.pages) // groups
        return self.format.partitions[0].upload(b"".join([words, *(sequence.addresses for sequence in self.sequences)]))

    @contextlib.contextmanager
    def pages_of(self, layer: int, tables: torch.Tensor | None = None) -> Iterator[tuple[Queue, Any, int]]:
        """Gives a kernel a queue, the layer's `abi.Pages`, and the address of an abi.Token for each sequence."""
        kernels = self.format.home_of(layer)
        tables = (self.upload_tables() if tables is None else tables).to(kernels.device)
        group_bytes, address = 16 * len(self.sequences), tables.data_ptr()
        pages = self.format.describe(layer, address + group_bytes * len(self.starts))
        yield Queue(kernels), pages, address + group_bytes * self.format.layers[layer].group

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
        sequences = [each.truncated(format, length).trimmed(format, starts) for each in self.sequences]
        return History(format, sequences, starts).noting(self.real, min(self.loaded, length))

    def selected(self, rows: Collection[int]) -> "History":
        history = History(self.format, [self.sequences[row] for row in rows], self.starts)
        return history.noting(self.real and tuple([self.real[row] for row in rows]), self.loaded)

    def noting(self, real: tuple[range, ...], loaded: int) -> "History":
        self.real, self.loaded = real, loaded
        return self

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
        self.loaded = history.loaded
        self._choice: list[Any] = [History(self.format, history.sequences).noting(history.real, 0), rows.clone()]

    @functools.cached_property
    def _chosen(self) -> History:
        history, rows = self._choice
        self._choice.clear()  # This frees the other rows' pages.
        return history.selected(rows.tolist())

    @functools.cached_property
    def sequences(self) -> tuple[Sequence, ...]:  # type: ignore[override]
        return self._chosen.sequences

    @functools.cached_property
    def real(self) -> tuple[range, ...]:  # type: ignore[override]
        return self._chosen.real
