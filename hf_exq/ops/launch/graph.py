"""A queue that collects kernels, each overlapping the last, to replay them in one call."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hf_exq.ops.launch import abi, lending
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue, SideStream

ROUNDED_BYTES = 16 << 20
_AT_ONCE = contextlib.nullcontext()


class _NoTorchKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} was called while a graph was built. It would run now, and never again.")
        return func(*args, **(kwargs or {}))


class Graph(Queue):
    """Keeps its own scratch alive, but no other tensor that its kernels use.

    Graphs that never run at once may share an `arena`, the blocks that scratch is cut from. A graph's scratch is then
    valid only from just before its replay until the next replay of any of them.
    """

    def __init__(self, library: Library, arena: list[torch.UntypedStorage] | None = None) -> None:
        self.library, self.is_settling = library, False
        self._handle = ctypes.c_void_p()
        library.call("exq_graph_create", ctypes.byref(self._handle))
        weakref.finalize(self, library.functions.exq_graph_destroy, self._handle).atexit = False
        self._target = abi.Queue(None, self._handle, True)
        self._arena = [] if arena is None else arena
        self._holders: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by block
        self._owned: dict[Any, torch.Tensor] = {}
        self._tagged: dict[int, torch.Tensor] = {}
        self._last_tag = 0
        self._borrowers: set[lending.Loan] = set()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes any torch operator that computes something an error, as the graph would not replay it."""
        with torch.inference_mode(False), torch.no_grad(), _NoTorchKernels():
            yield

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns scratch from the arena. Kernels run in order, so a block is reused once its tensor is dropped."""
        size = math.prod(shape) * dtype.itemsize
        free = [(block.nbytes(), index) for index, block in enumerate(self._arena) if index not in self._holders]
        with _allocating():
            index = min((each for each in free if each[0] >= size), default=(0, len(self._arena)))[1]
            if index == len(self._arena):
                super().make_room(_block_bytes(size))
                self._arena.append(super().empty((_block_bytes(size),), torch.uint8).untyped_storage())
            # The tensor is not a view, so views of it keep it alive.
            tensor = self._holders[index] = super().empty((0,), dtype).set_(self._arena[index], 0, shape)  # type: ignore[call-overload]
        return tensor

    def counters(self, count: int) -> torch.Tensor:
        if count not in self._owned:
            with _allocating():
                self._owned[count] = super().counters(count)
        return self._owned[count]

    def make_room(self, size: int) -> None:
        """Does nothing, as the arena may have the scratch already, and makes room when it grows."""

    def turn_with(self, borrower: lending.Loan, part: int) -> contextlib.AbstractContextManager[None]:
        """Makes each replay take a turn with the borrower."""
        self._borrowers.add(borrower)
        return _AT_ONCE

    def constant(self, data: bytes) -> torch.Tensor:
        """Returns a copy of `data` on the device, which lives as long as the graph."""
        with _allocating():
            return self._owned.setdefault(data, self.library.upload(data))

    def tagged_words(self, count: int) -> tuple[torch.Tensor, int]:
        """Returns `count` 64-bit words, and a tag that none of them holds when the next kernel starts."""
        if count not in self._tagged:
            with _allocating():
                self._tagged[count] = super().empty((count,), torch.int64)
        self._last_tag += 1
        return self._tagged[count], self._last_tag

    def replay(self, side: SideStream | None = None) -> None:
        """Launches the graph on the current stream, or on a side stream that first waits for the current one."""
        if self._tagged:
            torch._foreach_zero_(list(self._tagged.values()))
        if side is not None:
            side.wait_for_caller()
        handle = self.library.launch_handle(side and side.stream)
        with lending.taking_turns(self._borrowers, side and side.stream) if self._borrowers else _AT_ONCE:
            self.library.call("exq_graph_launch", self._handle, handle)


def _block_bytes(size: int) -> int:
    """Rounds up to a power of two, so that other graphs can use the block, but wastes little on a large one."""
    return min(1 << (size - 1).bit_length(), -(-size // ROUNDED_BYTES) * ROUNDED_BYTES)


@contextlib.contextmanager
def _allocating() -> Iterator[None]:
    with _disable_current_modes(), torch.inference_mode(False):  # A later call may be outside inference mode.
        yield
