"""Keys, values and recurrent states in pages, and the sequences that hold them.

A `Sequence` is a value: growing or truncating it gives a new one and leaves it as it was. So a fork is a second
reference, a step that fails changes nothing, and a page is free once no sequence refers to it.
"""

import collections
import functools
import sys
import threading
import weakref
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi, lending
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.recurrence import StateShape

PAGE_TOKENS = 32  # It must be a power of two, and at least 16.
SLAB_BYTES = 64 << 20
SLAB_PAGES = 16

_claiming = threading.Lock()


class LayerPlace(NamedTuple):
    group: int
    offset: int  # in bytes, within the group's pages
    shape: Any  # a TokenShape
    partition: int


class StatePlace(NamedTuple):
    offset: int  # in bytes, within the partition's state page
    shape: StateShape
    partition: int


class PageFormat(NamedTuple):
    """The layout of a model's pages. A partition's layers with the same window form a group, and share pages."""

    partitions: tuple[Library, ...]
    dtype: torch.dtype
    bits: int
    page_tokens: int
    windows: tuple[int | None, ...]  # This and the next two fields have one entry for each group.
    page_bytes: tuple[int, ...]
    homes: tuple[Library, ...]
    layers: tuple[Any, ...]  # for each layer a LayerPlace, a StatePlace, or None if it keeps nothing
    partition_state_bytes: tuple[int, ...]
    state_bytes: int

    @classmethod
    def of(cls, dtype: torch.dtype, bits: int, *partitions: tuple[Library, list[Any]]) -> "PageFormat":
        """Lays out layers, given what each keeps: a `TokenShape`, a `StateShape` or None."""
        layers = [(partition, shape) for partition, (_, own) in enumerate(partitions) for shape in own]
        attending = [(partition, shape) for partition, shape in layers if not isinstance(shape, StateShape | None)]
        groups = list(dict.fromkeys((partition, shape.window) for partition, shape in attending))
        sizes, states = [0] * len(groups), [0] * len(partitions)
        places: list[LayerPlace | StatePlace | None] = []
        last: dict[int, int] = {}  # the offset of each group's last storing layer
        for partition, shape in layers:
            if shape is None:
                places.append(None)
            elif isinstance(shape, StateShape):
                shape = shape.holding(dtype)
                places.append(StatePlace(states[partition], shape, partition))
                states[partition] += shape.nbytes
            else:
                group = groups.index((partition, shape.window))
                if not shape.is_shared:
                    last[group] = sizes[group]
                    sizes[group] += shape.page_bytes(PAGE_TOKENS, bits, dtype)
                places.append(LayerPlace(group, last[group], shape, partition))
        kernels = tuple(own for own, _ in partitions)
        by_group = (
            tuple(window for _, window in groups),
            tuple(sizes),
            tuple(kernels[partition] for partition, _ in groups),
        )
        return cls(kernels, dtype, bits, PAGE_TOKENS, *by_group, tuple(places), tuple(states), sum(states))

    def window_starts(self, length: int) -> tuple[int, ...]:
        """Returns, for each group, the first token that the one after `length` others attends to."""
        return tuple([max(0, length - window + 1) if window else 0 for window in self.windows])

    @property
    def storing_layers(self) -> list[int]:
        places = enumerate(self.layers)
        return [index for index, place in places if place and not getattr(place.shape, "is_shared", False)]

    def home_of(self, layer: int) -> Library:
        return self.partitions[self.layers[layer].partition]

    def describe(self, layer: int, table: int) -> Any:
        """Returns a layer's `abi.Pages`. `table` points to the sequences' `addresses`, one after another."""
        group, offset = self.layers[layer][:2]
        return abi.Pages(table + 8 * group, offset, len(self.windows), self.page_tokens.bit_length() - 1, self.bits)


class _Slab:
    """One allocation of several pages. torch's allocator would waste up to half of a block of a few megabytes.

    A pool's first slabs are small, so that a short text takes little memory.
    """

    def __init__(self, pool: "_Pool") -> None:
        count = max(1, min(SLAB_PAGES, SLAB_BYTES // pool.page_bytes, len(pool.slabs) ** 2))
        lending.make_room(pool.device, count * pool.page_bytes)
        with torch.inference_mode(False):  # A later call may be outside inference mode.
            self.memory = torch.empty((count, pool.page_bytes), dtype=torch.uint8, device=pool.device)
        self.address = self.memory.data_ptr()
        pool.slabs.add(self)


class Page:
    __slots__ = ("__weakref__", "_index", "_pool", "_slab", "address", "claimed")

    def __init__(self, pool: "_Pool", slab: _Slab, index: int, claimed: int) -> None:
        self._pool, self._slab, self._index = pool, slab, index
        self.address = slab.address + index * pool.page_bytes
        self.claimed = claimed  # the length of the longest sequence that has written to it

    def claim(self, length: int, new_length: int) -> "Page | None":
        """Returns the page if a sequence of that length may append to it, or None if a fork already has."""
        if self.claimed != length:
            return None
        self.claimed = new_length
        return self

    @property
    def memory(self) -> torch.Tensor:
        return self._slab.memory[self._index]

    def __del__(self, ref: Any = weakref.ref) -> None:  # `ref` is bound early, as modules are gone at exit.
        self._pool.free.append((ref(self._slab), self._index))


class _Pool:
    """Hands out pages of one size. It holds slabs weakly, so a slab goes back to torch with its last page."""

    def __init__(self, device: torch.device, page_bytes: int) -> None:
        self.device, self.page_bytes = device, page_bytes
        self.free: collections.deque[tuple[weakref.ref[_Slab], int]] = collections.deque()
        self.slabs: weakref.WeakSet[_Slab] = weakref.WeakSet()

    def take(self, claimed: int) -> Page:
        while self.free:
            reference, index = self.free.pop()
            if slab := reference():
                return Page(self, slab, index, claimed)
        slab = _Slab(self)
        self.free.extend((weakref.ref(slab), index) for index in range(len(slab.memory) - 1, 0, -1))
        return Page(self, slab, 0, claimed)


@functools.cache
def _pool(device: torch.device, stream: int | None, page_bytes: int) -> _Pool:
    """Each stream has its own pool, because a page may be freed while kernels that read it are still queued."""
    return _Pool(device, page_bytes)


def _pools(homes: Iterable[Library], sizes: Iterable[int]) -> list[_Pool]:
    return [_pool(kernels.device, kernels.stream_handle(), size) for kernels, size in zip(homes, sizes, strict=True)]


class Sequence(NamedTuple):
    """One sequence's pages. Slots [start, length) hold tokens. Earlier ones were padding, and were never computed."""

    start: int = 0
    length: int = 0
    pages: tuple[Page | None, ...] = ()  # indexed by [page number, group]; None where no token is needed
    addresses: bytes = b""
    # Recurrent mixers' states, newest last. Each has a length, and a page for each partition.
    states: tuple[tuple[int, tuple[Page, ...]], ...] = ()

    def grown(
        self, format: PageFormat, count: int, starts: tuple[int, ...] | None = None, states_from: int = sys.maxsize
    ) -> "Sequence":
        """Returns the sequence with `count` more slots for the caller to fill. Slots before `starts` get no pages.

        Forks share their last page: the first to grow appends to it, and the others get a copy. Recurrent states are
        never overwritten. The new length gets a new one, and so does each length from `states_from` on.
        """
        groups, size, length = len(format.windows), format.page_tokens, self.length + count
        first, end, states = self.length // size * groups, ceil_div(length, size) * groups, self.states
        with _claiming:
            if format.state_bytes:
                lengths = range(max(self.length + 1, min(states_from, length)), length + 1)
                pools = _pools(format.partitions, [max(1, each) for each in format.partition_state_bytes])
                states += tuple([(each, tuple([pool.take(each) for pool in pools])) for each in lengths])
            tail = [page and page.claim(self.length, length) for page in self.pages[first:]]
            if len(self.pages) == end and None not in tail:
                return Sequence(self.start, length, self.pages, self.addresses, states)
            tail += [None] * (end - first - len(tail))
            pools = _pools(format.homes, format.page_bytes)
            for at in range(first, end):
                if tail[at - first] is None and (starts is None or (at // groups + 1) * size > starts[at % groups]):
                    page = tail[at - first] = pools[at % groups].take(length)
                    if at < len(self.pages) and (shared := self.pages[at]):
                        page.memory.copy_(shared.memory)
        head = self.pages[:first]
        pages = (*head, *[None] * (first - len(head)), *tail)
        return Sequence(self.start, length, pages, _addresses(pages), states)

    def truncated(self, format: PageFormat, length: int) -> "Sequence":
        """Returns the first `length` slots. With recurrent mixers, they can grow again only if `has_state(length)`."""
        end = ceil_div(length, format.page_tokens) * len(format.windows)
        states = tuple([each for each in self.states if each[0] <= length])
        return Sequence(min(self.start, length), length, self.pages[:end], self.addresses[: 8 * end], states)

    def has_state(self, length: int) -> bool:
        return length in dict(self.states)

    def trimmed(self, format: PageFormat, starts: tuple[int, ...], keeps_states: bool = False) -> "Sequence":
        """Returns the sequence without the pages that lie wholly before each group's start, or its older states."""
        groups, pages = len(starts), None
        for group, start in enumerate(starts):
            at = (start // format.page_tokens - 1) * groups + group
            while 0 <= at < len(self.pages) and self.pages[at]:
                pages = pages or list(self.pages)
                pages[at], at = None, at - groups
        states = self.states if keeps_states else self.states[-1:]
        if pages is not None:
            return Sequence(self.start, self.length, tuple(pages), _addresses(pages), states)
        return self if len(states) == len(self.states) else self._replace(states=states)


def _addresses(pages: Iterable[Page | None]) -> bytes:
    return array("Q", [page.address if page else 0 for page in pages]).tobytes()
