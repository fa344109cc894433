"""The built kernels, opened for one device."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from hf_exq.build import cuda_build
from hf_exq.build.cache import Sources, read_sources
from hf_exq.build.manifest import Manifest
from hf_exq.ops.launch import abi, memory
from hf_exq.ops.launch.shapes import DeviceLimits
from hf_exq.ops.launch.uploads import PendingUploads

TURING_SHARED_BYTES = 64 << 10


class Library:
    """The CUDA libraries for one device. The core is opened at once, and each other at its first call.

    Each library links its own CUDA runtime. They can still add to the core's graphs and use torch's streams, because
    graphs, streams and the current device belong to the driver.
    """

    def __init__(
        self, build: Callable[[str, Sources], Path], device: torch.device, multiprocessors: int, shared_bytes: int
    ) -> None:
        # Read once, so that a library that is built later fits the core even if the package is upgraded meanwhile.
        self._build, self._sources = build, read_sources(cuda_build.SOURCES)
        self._homes = Manifest(self._sources).function_homes()
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._bound: dict[str, Callable[..., int]] = {}
        self._uploads: dict[int, PendingUploads] = {}  # by stream
        self.functions = self.require(cuda_build.CORE)
        self.device, self._index = device, device.index
        self.functions.exq_graph_launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self.functions.exq_upload.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p]
        self.functions.exq_error_text.restype = ctypes.c_char_p

        # What counts is what the library was built for, which may be older than the card.
        architecture = self.functions.exq_architecture()
        self.dtypes = (torch.float16, torch.bfloat16) if architecture >= 80 else (torch.float16,)
        if architecture < 80:
            shared_bytes = min(shared_bytes, TURING_SHARED_BYTES)
        self.limits = DeviceLimits(
            multiprocessors, shared_bytes, architecture, hasattr(self.functions, "exq_matmul_hopper")
        )

    def require(self, library: str) -> ctypes.CDLL:
        """Returns a library of csrc/libraries.toml, and builds and opens it if this is its first use."""
        if library not in self._libraries:
            opened = ctypes.CDLL(str(self._build(library, self._sources)))
            for name, arguments in abi.KERNELS.items():
                if kernel := getattr(opened, name, None):
                    kernel.argtypes = [ctypes.POINTER(abi.Queue), ctypes.POINTER(arguments)]
            self._libraries[library] = opened
        return self._libraries[library]

    def call(self, name: str, *arguments: Any) -> None:
        if name not in self._bound:
            self._bound[name] = getattr(self.require(self._homes[name]), name)
        if error := self._on_device(self._bound[name], arguments):
            text = self.functions.exq_error_text(error).decode()
            kind = torch.OutOfMemoryError if text == "out of memory" else RuntimeError
            raise kind(f"CUDA error in {name} on {self.device}: {text}")

    def upload(
        self, data: bytes, to: torch.Tensor | None = None, stream: torch.cuda.Stream | None = None
    ) -> torch.Tensor:
        """Copies bytes into the start of `to`, or into a new tensor. Up to 64 kB, the host waits for nothing."""
        to = torch.empty(len(data), dtype=torch.uint8, device=self.device) if to is None else to
        handle = self.stream_handle() if stream is None else stream.cuda_stream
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

    def stream_handle(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def new_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def new_event(self) -> torch.cuda.Event:
        return torch.cuda.Event()


_opened: dict[torch.device, Library] = {}


def load(device: torch.device) -> Library:
    """The kernels for a CUDA device, built now if this is their first use."""
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device not in _opened:
        card: Any = torch.cuda.get_device_properties(device)
        build = functools.partial(cuda_build.library_path, cuda_build.target_for((card.major, card.minor)))
        _opened[device] = Library(build, device, card.multi_processor_count, card.shared_memory_per_block_optin)
    return _opened[device]


def find(device: torch.device) -> Library | None:
    """The kernels for a device, or None if it is of a kind that they do not run on."""
    return _opened.get(device) or (load(device) if device.type == "cuda" and not torch.version.hip else None)
