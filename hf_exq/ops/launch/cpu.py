"""The CPU backend. Its kernels have ended when their call returns, and run on torch's own threads."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from hf_exq.build import cpu_build
from hf_exq.build.toolchain import BuildError
from hf_exq.formats.encodings import TRAITS
from hf_exq.log import warn_once
from hf_exq.ops.launch import abi, container
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.shapes import DeviceLimits
from hf_exq.ops.layout import DTYPES

_SUFFIXES = sorted({traits.kernels for traits in TRAITS.values()}, key=len, reverse=True)
_READING_WEIGHTS = (abi.Matmul, abi.Dequantize, abi.ExpertMatmul, abi.Fold, abi.Unfold)


class _Threads(ctypes.Structure):  # ExqThreads
    _fields_ = (("parallel", ctypes.c_void_p), ("count", ctypes.c_int32))


class FinishedStream:
    """A stream whose work is always finished. It also serves as an event."""

    cuda_stream = None

    def wait(self, stream: Any) -> None: ...

    def record(self, stream: Any) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True


class CpuLibrary(Library):
    # A padding row would cost as much as a real one, and a larger step takes far longer than its launches.
    decode_buckets = tuple(range(1, 33))
    prompt_buckets = tuple(range(1, 9))
    alignment = 1  # Tensors lie anywhere in a mapped checkpoint.
    dtypes = DTYPES
    limits = DeviceLimits.of_cpu()

    def __init__(self, target: str) -> None:
        sources = cpu_build.CpuSources()
        super().__init__(torch.device("cpu"), lambda name: cpu_build.library_path(target, name, sources), sources.homes)
        self._served_by = sources.served_by
        # A library's handle also finds what its dependencies export, so this is the runtime that torch uses.
        self._openmp = ctypes.CDLL(torch._C.__file__)
        self._parallel = ctypes.cast(getattr(self._openmp, "GOMP_parallel", 0), ctypes.c_void_p).value
        self._threads: dict[int, _Threads] = {}

    def _bind(self, name: str) -> Callable[..., int]:
        """A kernel that reads weights is one function for all formats, and is given the format's own."""
        job = name.removesuffix(suffix := next(filter(name.endswith, _SUFFIXES)))
        if (arguments := abi.KERNELS.get(name) or abi.KERNELS.get(job)) not in _READING_WEIGHTS:
            return self._function(self._served_by.get(name, name), arguments)
        kernel, format = self._function(self._served_by.get(job, job), arguments), self._function(f"exq_format{suffix}")
        return lambda queue, described: kernel(queue, described, format)

    def between_steps(self) -> AbstractContextManager[None]:
        """While other processes compete for the cores, torch's operators would wait for a thread that has none."""
        return self._alone() if self.functions.exq_is_crowded() else super().between_steps()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        self._openmp.omp_set_num_threads(1)  # Unlike torch's function, it changes only this thread's setting.
        try:
            yield
        finally:
            self._openmp.omp_set_num_threads(threads)

    def upload(self, data: bytes, to: torch.Tensor | None = None, stream: Any = None) -> torch.Tensor:
        to = torch.empty(len(data), dtype=torch.uint8, device=self.device) if to is None else to
        ctypes.memmove(to.data_ptr(), data, len(data))
        return to

    def free_bytes(self) -> int:
        return container.free_bytes()

    def launch_handle(self, stream: Any = None) -> int:
        if (count := self.thread_count()) not in self._threads:
            self._threads.setdefault(count, _Threads(self._parallel, count))
        return ctypes.addressof(self._threads[count])

    def thread_count(self) -> int:
        threads = torch.get_num_threads()
        if threads > 1 and (_is_forked or not self._parallel):
            reason = 'this process was forked. Start it with "spawn"' if _is_forked else "this torch has no OpenMP"
            warn_once(f"layers on the CPU use one thread, as {reason}.")
            return 1
        if threads > (cores := container.core_quota()):
            warn_once(f"layers on the CPU use {cores} of torch's {threads} threads, as that is the container's quota.")
        return min(threads, cores)

    def stream_handle(self) -> None:
        return None

    def current_stream(self) -> FinishedStream:
        return FinishedStream()

    new_stream = new_event = current_stream


@functools.cache
def find() -> CpuLibrary | None:
    """Returns the kernels for this processor, built at their first use. If that fails, logs why and returns None."""
    try:
        return CpuLibrary(cpu_build.host_target())
    except BuildError as error:
        reason = str(error)
    except OSError as error:
        reason = f"The CPU kernels do not load: {error}. Delete that file, or set HF_EXQ_CACHE to another folder."
    warn_once(f"layers on the CPU run on a slow PyTorch path. {reason}")
    return None


_is_forked = False


def _note_fork() -> None:
    """Keeps a forked child to one thread. OpenMP would wait for ever for its parent's threads, which it lacks."""
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
