"""Lends a device's spare memory to a cache, and takes it back for whatever needs it more.

torch's allocator cannot ask anyone for memory, so work announces what it is about to need.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import memory
from hf_exq.ops.launch.backend import Library

MARGIN_SHARE, MARGIN_BYTES = 1 / 16, 384 << 20  # The lesser of these stays free for work that is not announced.
SMALL_STEPS = 8  # Steps that fit the margin look at the memory only this often.
PATIENCE = 4  # Memory is lent again once that many looks in a row have found it spare.

lock = threading.RLock()  # It guards every loan, and whatever its borrower keeps in the memory.
recorded: ContextVar[set[Any] | None] = ContextVar("recorded", default=None)  # See `recording`.
_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()


class Terms(NamedTuple):
    """What a model may take of its device, and what its steps need. All are bytes."""

    limit: int
    weights: int  # those on the device
    token_bytes: int  # the most activations that a step has for each token
    wide_bytes: int = 0  # what a step needs besides, if it has more than `narrow_tokens`
    narrow_tokens: int = 0

    @property
    def margin(self) -> int:
        return min(int(MARGIN_SHARE * self.limit), MARGIN_BYTES)

    def step_bytes(self, tokens: int) -> int:
        return tokens * self.token_bytes + self.wide_bytes * (tokens > self.narrow_tokens)


class Loan:
    """A borrower's side of the lending. It starts with nothing, and first grows at a step."""

    def __init__(self, kernels: Library, terms: Terms) -> None:
        self.kernels, self.terms, self.held = kernels, terms, 0
        # What the process had allocated before the model does not count against the model's limit.
        self._others = max(0, memory.held_bytes(kernels.device)[1] - terms.weights)
        self._ceilings: collections.deque[int] = collections.deque(maxlen=PATIENCE)
        self._skipped, self._unchecked = SMALL_STEPS, 0  # the steps and the bytes since the last look
        with lock:
            _loans.add(self)

    def resize(self, size: int) -> None:
        """Holds at most that many bytes from now on, and as many of them as it can use."""
        raise NotImplementedError

    def turn(self, stream: Any, part: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Within the block, kernels on the stream may use one part of the memory, or all. The host does not wait."""
        raise NotImplementedError

    def room(self) -> int:
        """Returns the bytes that would be free, within the model's limit, if the borrower held none."""
        device, own = self.kernels.device, self.terms.weights + self.held
        allocated = memory.held_bytes(device)[1]
        self._others = min(self._others, max(0, allocated - own))
        free = min(self.kernels.free_bytes(), self.terms.limit - max(allocated - self._others, own))
        return self.held + memory.allowed_of(free, device)

    def _ceiling(self, need: int) -> int:
        self._unchecked = 0
        return max(0, self.room() - max(self.terms.margin, need + self.terms.margin // 2))

    def start_step(self, need: int) -> None:
        self._skipped += 1
        if (is_large := 2 * need > self.terms.margin) or self._skipped >= SMALL_STEPS:
            self._skipped = SMALL_STEPS if is_large else 0  # A large step may leave the driver no memory.
            memory.keep_driver_room(self.kernels.device, self.terms.margin // 4)
            self._ceilings.append(self._ceiling(need))
            self.resize(min(self._ceilings))

    def make_room(self, need: int) -> None:
        self._unchecked += need
        if self.held and 2 * self._unchecked > self.terms.margin:
            self.lower(self._ceiling(need))

    def lower(self, ceiling: int) -> None:
        self._ceilings.append(min(ceiling, self._ceilings.pop()) if self._ceilings else ceiling)
        if ceiling < self.held:
            self.resize(ceiling)

    def release(self) -> None:
        """Returns all of the memory, until the next step."""
        with lock:
            self.resize(0)
            self._ceilings.clear()
            self._skipped = SMALL_STEPS


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def recording() -> Iterator[set[Any]]:
    """Collects the borrowers that a capture within the block uses. Each replay must be `taking_turns` with them.

    In any other capture a borrower is bypassed, because nothing would order its replays.
    """
    borrowers: set[Any] = set()
    token = recorded.set(borrowers)
    try:
        yield borrowers
    finally:
        recorded.reset(token)


@contextlib.contextmanager
def taking_turns(borrowers: Iterable[Any], stream: Any = None) -> Iterator[None]:
    """Orders the block's kernels after all others that use these borrowers. The default stream is the current one."""
    with contextlib.ExitStack() as turns:
        for each in borrowers:
            turns.enter_context(each.turn(stream or each.kernels.current_stream()))
        yield


def _on(device: torch.device) -> Iterator[Loan]:
    """Yields the device's loans, while it holds the lock."""
    if _loans and recorded.get() is None and not is_captured(device):
        with lock:
            yield from [loan for loan in _loans if loan.kernels.device == device]


def start_step(device: torch.device, need: int, tokens: int = 0) -> None:
    """Makes room for `need` bytes, and for a step of inference on that many tokens. What is left is lent."""
    for loan in _on(device):
        loan.start_step(need + loan.terms.step_bytes(tokens))


def make_room(device: torch.device, need: int) -> None:
    """Takes back memory until that many bytes can be allocated."""
    for loan in _on(device):
        loan.make_room(need)


def release(device: torch.device) -> None:
    """Takes back all that is lent, until the next step."""
    for loan in _on(device):
        loan.release()


def recall(device: torch.device) -> bool:
    """Takes back half of what is lent, for work that has run out of memory. Returns whether there was any."""
    found = False
    for loan in _on(device):
        if loan.held:
            found = True
            loan.lower(loan.held // 2)
    return found


def room(device: torch.device, loans: Container[Loan]) -> int | None:
    """Returns the bytes that a model can have if it takes back its `loans`, or None if it has none on the device."""
    own = (loan for loan in _on(device) if loan in loans)
    return max((max(0, loan.room() - loan.terms.margin // 2) for loan in own), default=None)
