"""Where kernels go and where their scratch memory comes from: the current stream, or a graph."""

import ctypes
import weakref
from typing import Any

import torch

from hf_exq.ops import abi
from hf_exq.ops.library import Library


class Queue:
    """Launches at once. Scratch is a fresh tensor each time, so torch's allocator keeps streams, threads and
    captured graphs apart, and `torch.cuda.empty_cache()` releases it."""

    __slots__ = ("_target", "library")

    def __init__(self, library: Library, overlap: bool = False) -> None:
        self.library = library
        self._target = abi.Queue(library.stream_handle(), None, overlap)

    def run(self, kernel: str, arguments: Any) -> None:
        self.library.call(kernel, self._target, arguments)

    def empty(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that is the caller's until the next one of this role is asked for."""
        return torch.empty(shape, dtype=dtype, device=self.library.device)

    def counters(self, role: str, count: int) -> torch.Tensor:
        """Zeros that the kernel leaves as zeros."""
        return torch.zeros(count, dtype=torch.int32, device=self.library.device)


class Graph(Queue):
    """Records kernels, each overlapping the last, to replay them. It owns its scratch, but nothing else they use."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._handle = ctypes.c_void_p()
        library.call("exq_graph_create", ctypes.byref(self._handle))
        weakref.finalize(self, library.functions.exq_graph_destroy, self._handle).atexit = False
        self._target = abi.Queue(None, self._handle, True)
        self._scratch: dict[tuple[Any, ...], torch.Tensor] = {}
        self._tagged: list[torch.Tensor] = []

    def empty(self, role: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        key = (role, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = super().empty(role, shape, dtype)
        return self._scratch[key]

    def counters(self, role: str, count: int) -> torch.Tensor:
        key = (role, count)
        if key not in self._scratch:
            self._scratch[key] = super().counters(role, count)
        return self._scratch[key]

    def constant(self, data: bytes) -> torch.Tensor:
        """A copy on the device, which lives as long as the graph."""
        copy = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.library.device, copy=True)
        return self._scratch.setdefault((data,), copy)

    def tagged_words(self, count: int) -> tuple[torch.Tensor, int]:
        """64-bit words, and a tag that none of them holds when the next kernel starts."""
        words = self.empty("tagged", (count,), torch.int64)
        self._tagged.append(words)
        return words, len(self._tagged)

    def replay(self, stream: torch.cuda.Stream, after: torch.cuda.Stream) -> None:
        """`after` is the current stream."""
        if self._tagged:
            torch._foreach_zero_(list(set(self._tagged)))
        stream.wait_stream(after)
        self.library.call("exq_graph_launch", self._handle, stream.cuda_stream)
