"""Brings adapters from a folder to the device, while the steps of other jobs go on.

A thread reads one adapter at a time into host memory. The model's thread then uploads a slice of it after each step,
so that all device memory is allocated, written and freed in the order of one stream.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Protocol

import torch

from hf_exq.log import logger
from hf_exq.ops.launch import lending
from hf_exq.ops.linear.lora import Term
from hf_exq.scheduler.adapters.resident import ResidentAdapters
from hf_exq.scheduler.adapters.slots import Linear
from hf_exq.scheduler.jobs import End, Job, StoredAdapter, Update

UPLOAD_BYTES = 16 << 20  # between two steps, which takes a few milliseconds from pageable memory
IDLE_SECONDS = 0.005  # how long a model with no other work waits for the reader before it looks for new jobs


class Factors(NamedTuple):
    """An adapter as it was read."""

    adapter: StoredAdapter  # It is newer than the one asked for if the files have changed meanwhile.
    terms: list[Term | None]  # one for each linear, in host memory
    why_left_out: str | None = None  # the reason why rows cannot choose it, so that PEFT must run it
    changes_tower: bool = False  # whether it also has factors for the parts that read images


class AdapterStore(Protocol):
    """Opens stored adapters. Both methods raise ValueError if the files are at fault."""

    def read(self, adapter: StoredAdapter, linears: Sequence[Linear]) -> Factors:
        """Reads an adapter without changing the model. Any thread may call it."""

    def load(self, adapter: StoredAdapter) -> tuple[Any, str, StoredAdapter]:
        """Loads an adapter with PEFT in place of the last. Returns the PeftModel, its name there and its version."""


def _bytes_of(term: Term | None) -> int:
    return sum(tensor.nbytes for tensor in term[:3] if tensor is not None) if term else 0


class AdapterLoader:
    def __init__(
        self,
        store: AdapterStore,
        resident: ResidentAdapters,
        linears: Sequence[Linear],
        make_room: Callable[[], None],
        start: Callable[[Job, Factors], None],
        end: Callable[[Update], None],
    ) -> None:
        """Each job is passed on to `start` once its adapter is ready, or else is given an `end`.

        `make_room` must bring the cache's memory back within its budget, of which an adapter has just taken some.
        """
        self._store, self._resident, self._linears = store, resident, linears
        self._make_room, self._start, self._end = make_room, start, end
        self.waiting: dict[StoredAdapter, list[Job]] = collections.defaultdict(list)  # the first is being loaded
        self._known: dict[str, Factors] = {}  # the last version that was read under each name, without its terms
        self._reader = futures.ThreadPoolExecutor(1, "hf-exq adapters")
        self._reading: futures.Future[Factors] | None = None
        self._loading: Iterator[bool] | None = None
        self._lacks_room = False

    def close(self) -> None:
        self._reader.shutdown()

    def add(self, job: Job, adapter: StoredAdapter) -> None:
        # While a load waits for room, new jobs must not keep the adapters busy that would make it.
        if not self._lacks_room and (known := self._ready(adapter)):
            self._start(job, known)
        else:
            self.waiting[adapter].append(job)

    def drop_cancelled(self) -> None:
        for jobs in self.waiting.values():
            jobs[:] = [job for job in jobs if not job.is_cancelled]

    def _ready(self, adapter: StoredAdapter) -> Factors | None:
        known = self._known.get(adapter.name)
        if known and known.adapter == adapter and (known.why_left_out or adapter in self._resident):
            return known
        return None

    def advance(self, is_idle: bool) -> None:
        """Does a few milliseconds of work for the first adapter that jobs wait for."""
        adapter, jobs = next(iter(self.waiting.items()))
        if is_idle and self._reading:
            futures.wait([self._reading], IDLE_SECONDS)
        self._loading = self._loading or self._load(adapter, jobs)
        try:
            if next(self._loading, False):
                return
        except Exception as error:
            if not isinstance(error, ValueError | torch.OutOfMemoryError):
                logger.exception("hf-exq: the adapter %r failed to load.", adapter.name)
            for job in jobs:
                self._end(job.ended(End.REFUSED if isinstance(error, ValueError) else End.FAILED, error))
        del self.waiting[adapter]
        self._loading, self._reading, self._lacks_room = None, None, False

    def _load(self, adapter: StoredAdapter, jobs: list[Job]) -> Iterator[bool]:
        """Yields whenever a step may run."""
        if not jobs:
            return
        if (known := self._ready(adapter)) is None:
            self._reading = self._reader.submit(self._store.read, adapter, self._linears)
            while not self._reading.done():
                yield True
            factors, self._reading = self._reading.result(), None
            try:
                if not (factors.why_left_out or factors.adapter in self._resident):
                    yield from self._upload(factors)
            finally:
                self._reader.submit(factors.terms.clear)  # Unmapping a large file takes longer than a step.
            known = self._known[adapter.name] = factors._replace(terms=[])
            self._resident.supersede(known.adapter)
        for job in jobs:
            job.adapter = known.adapter
            self._start(job, known)

    def _upload(self, factors: Factors) -> Iterator[bool]:
        while not self._resident.reserve(factors.adapter, sum(map(_bytes_of, factors.terms))):
            self._lacks_room = True
            yield True
        self._lacks_room, uploaded, room = False, list[Term | None](), UPLOAD_BYTES
        try:
            self._make_room()
            for term, linear in zip(factors.terms, self._linears, strict=True):
                if term:
                    lending.make_room(linear.device, _bytes_of(term))
                    a, b, bias = (None if each is None else each.to(linear.device, copy=True) for each in term[:3])
                    term = term._replace(a=a, b=b, bias=bias)  # type: ignore[arg-type]
                uploaded.append(term)
                if (room := room - _bytes_of(term)) <= 0:
                    room = UPLOAD_BYTES
                    yield True
            self._resident.fill(factors.adapter, uploaded)
        except Exception:
            self._resident.drop(factors.adapter)
            raise
