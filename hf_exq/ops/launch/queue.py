"""Where kernels go and where their scratch memory comes from. graph.py has the other kind of queue."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from hf_exq.ops.launch import abi, lending
from hf_exq.ops.launch.backend import Library


class Queue:
    """Launches each kernel at once, on the current stream.

    Scratch is a fresh tensor each time, so torch's allocator keeps streams, threads and captured graphs apart, and
    `torch.cuda.empty_cache()` releases it.
    """

    __slots__ = ("_target", "is_settling", "library")

    def __init__(self, library: Library, overlap: bool = False) -> None:
        self.library = library
        # Set it to ask that later kernels start only once all earlier ones are complete. A narrow matmul can see to
        # that at no cost, and then clears it.
        self.is_settling = False
        self._target = abi.Queue(library.launch_handle(), None, overlap)

    def run(self, kernel: str, arguments: Any) -> None:
        self.library.call(kernel, self._target, arguments)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns scratch that is the caller's for as long as the caller holds it, or a view of it."""
        return torch.empty(size=shape, dtype=dtype, device=self.library.device)  # The keyword is parsed faster.

    def counters(self, count: int) -> torch.Tensor:
        """Returns int32 zeros, which a kernel must leave as zeros."""
        return torch.zeros(count, dtype=torch.int32, device=self.library.device)

    def make_room(self, size: int) -> None:
        """Takes back lent memory for that much scratch."""
        lending.make_room(self.library.device, size)

    def turn_with(self, borrower: lending.Loan, part: int) -> AbstractContextManager[None]:
        """Orders the kernels within the block after all others, on any stream, that use the borrower's memory."""
        if (recorded := lending.recorded.get()) is not None:
            recorded.add(borrower)
            return nullcontext()
        return borrower.turn(self.library.current_stream(), part)


class SideStream:
    """A stream that takes turns with the caller's. One event serves every turn, as making one is slow."""

    def __init__(self, library: Library) -> None:
        self.stream, self._event = library.new_stream(), library.new_event()
        self.caller = library.current_stream()

    def wait_for_caller(self) -> None:
        self._event.record(self.caller)
        self._event.wait(self.stream)

    def make_caller_wait(self) -> None:
        self._event.record(self.stream)
        self._event.wait(self.caller)
