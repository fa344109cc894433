"""The launches of a weight's last matmul, kept to repeat them on the next input of that shape.

Decoding without a graph is bound by the host, where checking and planning a matmul cost twice as much as launching it.
"""

from typing import Any, NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue

_MOVING_FIELDS = ("x", "out", "partials")


class Launch(NamedTuple):
    kernel: str
    arguments: bytes
    pointers: tuple[tuple[str, int], ...]  # a field, and which of the input, the output and the scratch it points to


class Repeat(NamedTuple):
    key: tuple[Any, ...]  # all that the launches depend on
    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the output, then the scratch
    launches: tuple[Launch, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Its addresses hold only in this process, so it is pickled as None.

    def run(self, library: Library, x: torch.Tensor, overlap: bool) -> torch.Tensor:
        tensors, queue = [x], Queue(library, overlap)
        for shape, dtype in self.tensors:
            tensors.append(x.new_empty(shape, dtype=dtype))
        for kernel, template, pointers in self.launches:
            arguments = abi.KERNELS[kernel].from_buffer_copy(template)
            for field, index in pointers:
                setattr(arguments, field, tensors[index].data_ptr())
            queue.run(kernel, arguments)
        return tensors[1]


class LaunchLog(Queue):
    """A queue that also records its launches. The record is complete only if no torch operator took part."""

    def __init__(self, library: Library, x: torch.Tensor, out: torch.Tensor) -> None:
        super().__init__(library)
        self._tensors = [x, out]
        self._launches: list[Launch] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        self._tensors.append(super().empty(shape, dtype))
        return self._tensors[-1]

    def run(self, kernel: str, arguments: Any) -> None:
        super().run(kernel, arguments)
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        fields = [field for field in _MOVING_FIELDS if getattr(arguments, field, None)]
        pointers = tuple([(field, addresses.index(getattr(arguments, field))) for field in fields])
        self._launches.append(Launch(kernel, bytes(arguments), pointers))

    def finish(self, key: tuple[Any, ...]) -> Repeat:
        tensors = tuple([(tuple(tensor.shape), tensor.dtype) for tensor in self._tensors[1:]])
        return Repeat(key, tensors, tuple(self._launches))
