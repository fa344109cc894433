"""The CUDA backend."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hf_exq.build import cuda_build
from hf_exq.build.cache import Sources, read_sources
from hf_exq.build.manifest import Manifest
from hf_exq.ops.launch import memory
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.shapes import DeviceLimits
from hf_exq.ops.launch.uploads import PendingUploads

TURING_SHARED_BYTES = 64 << 10


class CudaLibrary(Library):
    """Besides the engine's kernels, it has those of training, of calibration and of pinned weights.

    Each library links its own CUDA runtime. They can still add to the core's graphs and use torch's streams, because
    graphs, streams and the current device belong to the driver.
    """

    alignment = 16
    # The host keeps ahead of larger steps.
    decode_buckets = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
    prompt_buckets = (8, 16, 32, 64, 128, 192, 256, 384, 512)

    def __init__(
        self, build: Callable[[str, Sources], Path], device: torch.device, multiprocessors: int, shared_bytes: int
    ) -> None:
        # Read once, so that a library that is built later fits the core even if the package is upgraded meanwhile.
        sources = read_sources(cuda_build.SOURCES)
        super().__init__(device, lambda name: build(name, sources), Manifest(sources).function_homes())
        self._index = device.index
        self._uploads: dict[int, PendingUploads] = {}  # by stream
        self.functions.exq_upload.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p]

        # What counts is what the library was built for, which may be older than the card.
        architecture = self.functions.exq_architecture()
        self.dtypes = (torch.float16, torch.bfloat16) if architecture >= 80 else (torch.float16,)
        if architecture < 80:
            shared_bytes = min(shared_bytes, TURING_SHARED_BYTES)
        self.limits = DeviceLimits(
            multiprocessors, shared_bytes, architecture, hasattr(self.functions, "exq_matmul_hopper")
        )

    @classmethod
    def open(cls, device: torch.device) -> "CudaLibrary":
        card: Any = torch.cuda.get_device_properties(device)
        build = functools.partial(cuda_build.library_path, cuda_build.target_for((card.major, card.minor)))
        return cls(build, device, card.multi_processor_count, card.shared_memory_per_block_optin)

    def upload(
        self, data: bytes, to: torch.Tensor | None = None, stream: torch.cuda.Stream | None = None
    ) -> torch.Tensor:
        """Copies bytes into the start of `to`, or into a new tensor. Up to 64 kB, the host waits for nothing."""
        to = torch.empty(len(data), dtype=torch.uint8, device=self.device) if to is None else to
        handle = self.launch_handle(stream)
        self.call("exq_upload", to.data_ptr(), data, len(data), handle)
        if handle not in self._uploads:
            self._uploads.setdefault(handle, PendingUploads(stream or self.current_stream(), self.new_event))
        self._uploads[handle].hold(data)
        return to

    def free_bytes(self) -> int:
        return memory.free_bytes(self.device)

    def alias(self, owner: Any) -> torch.Tensor:
        """Returns a tensor on the memory of `owner.__cuda_array_interface__`, which keeps `owner` alive."""
        with torch.cuda.device(self.device):
            return torch.as_tensor(owner)

    def _on_device(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
        # The public equivalents of these calls cost more than a small matmul's launch.
        if torch._C._cuda_getDevice() == self._index:
            return function(*arguments)
        previous = torch.cuda._exchange_device(self._index)
        try:
            return function(*arguments)
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def launch_handle(self, stream: torch.cuda.Stream | None = None) -> int:
        return self.stream_handle() if stream is None else stream.cuda_stream

    def stream_handle(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def new_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def new_event(self) -> torch.cuda.Event:
        return torch.cuda.Event()
