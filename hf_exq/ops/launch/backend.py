"""The interface between the engine and a device. cuda.py and cpu.py implement it, on one C ABI."""

import abc
import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.shapes import DeviceLimits


class Library(abc.ABC):
    """The built kernels for one device. The core library is opened at once, and each other at its first call."""

    limits: DeviceLimits
    dtypes: tuple[torch.dtype, ...]  # those that activations may have
    alignment: int  # what a weight's address must be a multiple of
    # The row counts that graphs are built for. A step is padded to the next one, and a larger step has no graph.
    decode_buckets: tuple[int, ...]
    prompt_buckets: tuple[int, ...]

    def __init__(self, device: torch.device, build: Callable[[str], Path], homes: dict[str, str]) -> None:
        """`build` returns a library's file, and `homes` names each function's library."""
        self.device, self._build, self._homes = device, build, homes
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._bound: dict[str, Callable[..., int]] = {}
        self.functions = self.require("core")
        self.functions.exq_graph_launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
        self.functions.exq_error_text.restype = ctypes.c_char_p

    def require(self, library: str) -> ctypes.CDLL:
        """Returns a library of the manifest, and builds and opens it if this is its first use."""
        if library not in self._libraries:
            self._libraries[library] = ctypes.CDLL(str(self._build(library)))
        return self._libraries[library]

    def call(self, name: str, *arguments: Any) -> None:
        if name not in self._bound:
            self._bound[name] = self._bind(name)
        if error := self._on_device(self._bound[name], arguments):
            text = self.functions.exq_error_text(error).decode()
            kind = torch.OutOfMemoryError if text == "out of memory" else RuntimeError
            raise kind(f"{self.device.type.upper()} error in {name} on {self.device}: {text}")

    def _bind(self, name: str) -> Callable[..., int]:
        return self._function(name, abi.KERNELS.get(name))

    def _function(self, name: str, arguments: Any = None) -> Any:
        """Returns an exported function. A kernel takes a queue and a struct of `arguments`."""
        function = getattr(self.require(self._homes[name]), name)
        if arguments is not None:
            function.argtypes = [ctypes.POINTER(abi.Queue), ctypes.POINTER(arguments)]
        return function

    def _on_device(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
        return function(*arguments)

    def between_steps(self) -> AbstractContextManager[None]:
        """Returns the context for torch's small operators between two steps, such as those on logits."""
        return nullcontext()

    @abc.abstractmethod
    def upload(self, data: bytes, to: torch.Tensor | None = None, stream: Any = None) -> torch.Tensor:
        """Copies bytes into the start of `to`, or into a new tensor."""

    @abc.abstractmethod
    def free_bytes(self) -> int: ...

    @abc.abstractmethod
    def launch_handle(self, stream: Any = None) -> int | None:
        """Returns the ABI's `stream` for kernels on this stream, or on the current one."""

    @abc.abstractmethod
    def stream_handle(self) -> int | None:
        """Identifies the current stream. Memory that one stream frees, only that stream may use again at once."""

    @abc.abstractmethod
    def current_stream(self) -> Any: ...

    @abc.abstractmethod
    def new_stream(self) -> Any: ...

    @abc.abstractmethod
    def new_event(self) -> Any: ...
