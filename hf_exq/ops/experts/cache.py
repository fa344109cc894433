"""Keeps the pinned experts that were last used in the device's spare memory. csrc/experts/cache.cu manages the slots.

The host only hands out memory and empties slots. A graph bakes in the directory's address and no slot's, so the cache
can grow and shrink between replays. Streams take turns with it, as one's kernels could replace what another's read.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi, lending, memory, pinned
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import NARROW_ROWS
from hf_exq.ops.layout import KernelWeight

PARTS = abi.CONSTANTS["CACHED_PARTS"]
SLAB_BYTES, FEWEST_SLABS = 64 << 20, 64  # Memory comes and goes in slabs, which are smaller under a small limit.
SLOT_ALIGNMENT = 256
LONG_EVICTIONS = 2  # the most experts of a layer that a prompt or a large batch replaces
STAGED_ROWS = 4  # With more rows than this for the average expert, the matmul would read many experts twice.
_MARK = "_exq_cached"

Records = Callable[[], Sequence[torch.Tensor]]  # returns a layer's stacks as they are now, or none if it is gone


class CacheStatistics(NamedTuple):
    """The totals since a model was loaded. An expert counts once in a step, however many tokens choose it."""

    hits: int = 0
    misses: int = 0
    bus_bytes: int = 0  # the experts' bytes that the GPU has read from the host
    held_bytes: int = 0  # the cache's size now


class Home(NamedTuple):
    """Where a stack's experts are cached. The stack's storage holds this, so the cache dies with the weights."""

    cache: "ExpertCache"
    layer: int
    part: int

    def adopt(self, records: torch.Tensor) -> None:
        """Caches these records from now on, in place of any earlier ones."""
        if pinned.holds(records):
            setattr(records.untyped_storage(), _MARK, self)
        self.cache.forget(self.layer)


def home_of(records: torch.Tensor) -> Home | None:
    return getattr(records.untyped_storage(), _MARK, None)


def caches_of(tensors: Iterable[torch.Tensor]) -> "set[ExpertCache]":
    homes = (home_of(each) for each in tensors if type(each) is torch.nn.Parameter) if pinned.allocations else ()
    return {home.cache for home in homes if home}


def _expert_bytes(records: torch.Tensor) -> int:
    return records.nbytes // len(records)


class _Slab(NamedTuple):
    memory: torch.Tensor
    slots: list[tuple[int, int, int]]  # each one's layer, number and offset


class ExpertCache(lending.Loan):
    """One model's cache. Slots are dealt to the layers in turn, so that all have about as many at any size."""

    def __init__(self, kernels: Library, terms: lending.Terms, layers: Sequence[Records]) -> None:
        self._layers, self._event = layers, kernels.new_event()
        self._counts = [len(read()[0]) for read in layers]
        self._stamps: list[Any] = [None] * len(layers)
        self._slot_bytes = [0] * len(layers)
        self._slabs: list[_Slab] = []
        self._undealt: list[list[tuple[int, int, int]]] = []  # the slots of the slabs to come, the next one last
        with torch.inference_mode(False):
            table = functools.partial(torch.zeros, len(layers), device=kernels.device)
            self._slots, self._sources, self._totals = (
                table(width, dtype=torch.int64) for width in (max(self._counts), PARTS, 3)
            )
            self._ages, self._experts, self._arrivals = (
                table(width, dtype=torch.int32) for width in (max(self._counts), max(self._counts), 1)
            )
        tables = (self._slots, self._sources, self._ages, self._experts, self._totals, self._arrivals)
        self._directories = [abi.CacheDirectory(*map(abi.address, rows)) for rows in zip(*tables, strict=True)]
        super().__init__(kernels, terms)
        with self._editing():
            self._ages.fill_(-1)
        for layer, read in enumerate(layers):
            for part, records in enumerate(read()):
                Home(self, layer, part).adopt(records)

    def statistics(self) -> CacheStatistics:
        """The host waits for the device."""
        with self._editing():
            return CacheStatistics(*self._totals.sum(0).tolist(), self.held)  # type: ignore[call-arg]

    def forget(self, layer: int) -> None:
        """Empties a layer's slots before their next use."""
        self._stamps[layer] = None

    def release(self) -> None:
        super().release()
        self._stamps = [None] * len(self._layers)

    @contextlib.contextmanager
    def _ordered(self, stream: Any) -> Iterator[None]:
        with lending.lock:
            self._event.wait(stream)
            try:
                yield
            finally:
                self._event.record(stream)

    def _editing(self) -> contextlib.AbstractContextManager[None]:
        return self._ordered(self.kernels.current_stream())

    @contextlib.contextmanager
    def turn(self, stream: Any, part: int | None = None) -> Iterator[None]:
        """A part is a layer."""
        with lending.lock:
            self._notice_changes(range(len(self._layers)) if part is None else (part,))
            with self._ordered(stream):
                yield

    def _stamp(self, layer: int) -> list[tuple[int, int]]:
        return [(each.data_ptr(), each.is_inference() or each._version) for each in self._layers[layer]()]

    def _notice_changes(self, layers: Iterable[int]) -> None:
        """Empties the slots of layers whose weights were written or replaced, and deals anew if their sizes differ."""
        if all(self._stamp(layer) == self._stamps[layer] for layer in layers):
            return
        sizes = list(self._slot_bytes)
        with self._editing():
            for layer, read in enumerate(self._layers):
                if (stamp := self._stamp(layer)) == self._stamps[layer]:
                    continue
                self._stamps[layer], stacks = stamp, read()
                if any(each.is_inference() or home_of(each) != (self, layer, at) for at, each in enumerate(stacks)):
                    stacks = ()  # Writes to these could go unseen.
                sizes[layer] = -(-sum(map(_expert_bytes, stacks)) // SLOT_ALIGNMENT) * SLOT_ALIGNMENT
                addresses = [each.data_ptr() for each in stacks] + [0] * (PARTS - len(stacks))
                self._sources[layer].copy_(torch.tensor(addresses, device="cpu"))
                self._ages[layer].fill_(-1)
        if sizes != self._slot_bytes:
            held = self.held
            self._fit(0)
            self._slot_bytes = sizes
            self._deal()
            self._fit(held)

    def _deal(self) -> None:
        most, size = min(SLAB_BYTES, self.terms.limit // FEWEST_SLABS), 0
        slabs: list[list[tuple[int, int, int]]] = []
        for number in range(max(self._counts)):
            for layer, (count, each) in enumerate(zip(self._counts, self._slot_bytes, strict=True)):
                if each and number < count:
                    if not slabs or size + each > most:
                        slabs.append([])
                        size = 0
                    slabs[-1].append((layer, number, size))
                    size += each
        self._undealt = slabs[::-1]

    def resize(self, size: int) -> None:
        if size > self.held:
            self._notice_changes(range(len(self._layers)))
        self._fit(size)

    def _slab_bytes(self, slots: list[tuple[int, int, int]]) -> int:
        return memory.with_padding(slots[-1][2] + self._slot_bytes[slots[-1][0]])

    def _fit(self, size: int) -> None:
        def has_room() -> bool:
            return bool(self._undealt) and self.held + self._slab_bytes(self._undealt[-1]) <= size

        if self.held <= size and not has_room():
            return
        self._event.synchronize()  # Kernels on any stream may still read the slabs.
        while self.held > size:
            self._undealt.append(self._slabs.pop().slots)
            self.held -= self._slab_bytes(self._undealt[-1])
        # Activations do not fit in a freed slab, and a slab that was cut from their block would keep all of it.
        memory.return_unused(self.kernels.device)
        try:
            with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(False):
                while has_room():
                    before = memory.held_bytes(device := self.kernels.device)[1]
                    slab = torch.empty(self._slab_bytes(self._undealt[-1]), dtype=torch.uint8, device=device)
                    size -= max(0, memory.held_bytes(device)[1] - before - len(slab))  # torch may give a larger block.
                    self._slabs.append(_Slab(slab, self._undealt.pop()))
                    self.held += len(slab)
        finally:
            self._publish_slots()

    def _publish_slots(self) -> None:
        addresses = torch.zeros(self._slots.shape, dtype=torch.int64, device="cpu")
        entries = addresses.numpy()
        for slab, slots in self._slabs:
            first = slab.data_ptr()
            for layer, number, offset in slots:
                entries[layer, number] = first + offset
        with self._editing():
            self._slots.copy_(addresses)
            self._ages.masked_fill_(self._slots == 0, -1)

    def stacks_of(self, layer: int) -> Sequence[torch.Tensor]:
        return self._layers[layer]()

    def visit(
        self, queue: Queue, home: Home, choices: Any, tokens: int, parts: Sequence[Any], places: torch.Tensor | None
    ) -> None:
        """Launches a layer's lookup. Each part is its records and their copy, if any.

        A layer that is staged is visited for each of its projections, and only the visit for the first one is a use.
        """
        is_use, is_brief = home.part == 0, tokens <= NARROW_ROWS
        arguments = abi.CacheVisit(
            choices,
            self._directories[home.layer],
            tuple([(records.data_ptr(), abi.address(copy), _expert_bytes(records)) for records, copy in parts]),
            abi.address(places),
            evictions=is_use * (choices.expert_count if is_brief else LONG_EVICTIONS),
            is_brief=is_use and is_brief,
            counts=is_use,
        )
        queue.run("exq_visit_cache", arguments)


def _home(queue: Queue, weights: Sequence[KernelWeight]) -> Home | None:
    """Returns the first weight's home, if these are consecutive parts of one cached layer."""
    if not pinned.allocations or (first := home_of(weights[0].records)) is None:
        return None
    homes = [first._replace(part=first.part + at) for at in range(len(weights))]
    is_bypassed = lending.recorded.get() is None and lending.is_captured(queue.library.device)
    return None if is_bypassed or homes != [home_of(each.records) for each in weights] else first


class Places(NamedTuple):
    """Where the narrow matmul finds a layer's experts."""

    slots: torch.Tensor  # ExqExpertMatmul's `places`
    offsets: dict[int, int]  # by the address of a stack's records


@contextlib.contextmanager
def in_place(queue: Queue, weights: Sequence[KernelWeight], choices: Any, tokens: int) -> Iterator[Places | None]:
    """Brings a few chosen experts into the cache, given all of a layer's stacks. Within the block, they stay there.

    Yields None if the layer is not cached, or if there are so many choices that it should be `staged`.
    """
    if (home := _home(queue, weights)) is None or choices.count > STAGED_ROWS * choices.expert_count:
        yield None
        return
    stacks, slots = [each.records for each in weights], queue.empty((choices.expert_count,), torch.int64)
    offsets = itertools.accumulate(map(_expert_bytes, stacks), initial=0)
    with queue.turn_with(home.cache, home.layer):
        home.cache.visit(queue, home, choices, tokens, [(each, None) for each in stacks], slots)
        yield Places(slots, {each.data_ptr(): offset for each, offset in zip(stacks, offsets, strict=False)})


def staged(queue: Queue, weights: Sequence[KernelWeight], choices: Any, tokens: int) -> list[KernelWeight] | None:
    """Returns copies of a projection's cached stacks, with only the chosen experts filled in. None if not cached."""
    if (home := _home(queue, weights)) is None:
        return None
    parts: list[Any] = [(records, None) for records in home.cache.stacks_of(home.layer)]
    if not parts or not all(pinned.holds(records) for records, _ in parts):
        return None
    queue.make_room(sum(each.records.nbytes for each in weights))
    copies = [each._replace(records=queue.empty(each.records.shape, each.records.dtype)) for each in weights]
    for at, (weight, copy) in enumerate(zip(weights, copies, strict=True)):
        parts[home.part + at] = weight.records, copy.records
    with queue.turn_with(home.cache, home.layer):
        home.cache.visit(queue, home, choices, tokens, parts, None)
    return copies
