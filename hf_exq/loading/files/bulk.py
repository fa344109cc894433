"""Reads many tensors at once, on several threads, and through pinned memory if they go to a GPU.

safetensors reads a tensor on one thread, into fresh pages, which CUDA then copies once more. For a mixture's tens of
thousands of tensors, that would be most of a load.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.file import GgufTensor
from hf_exq.formats.index import tensor_ranges
from hf_exq.formats.module import TensorInfo

IS_AVAILABLE = hasattr(os, "preadv")
THREADS = 8
CHUNK_BYTES = 1 << 20  # what a thread reads at a time
STAGED_CHUNKS = 16


class _Extent(NamedTuple):
    file: Any
    offset: int
    size: int


class BulkReader(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._threads = self.enter_context(ThreadPoolExecutor(THREADS))
        self._files: dict[Path, Any] = {}
        self._ranges: dict[Path, dict[str, range]] = {}

    def stack(self, tensors: Sequence[tuple[str, TensorInfo]], device: Any) -> torch.Tensor:
        """Read safetensors tensors of one shape and dtype into one stacked tensor on `device`."""
        like = tensors[0][1]
        size = math.prod(like.shape) * like.dtype.itemsize
        extents = [self._extent(key, info.file, size) for key, info in tensors]
        return self._gather(extents, (len(tensors), *like.shape), like.dtype, device)

    def mapped(self, key: str, info: TensorInfo) -> torch.Tensor:
        """Map one tensor. safetensors would map its whole file, which fails if that is larger than the memory."""
        file, offset, size = self._extent(key, info.file, math.prod(info.shape) * info.dtype.itemsize)
        return torch.from_numpy(np.memmap(file, np.uint8, "c", offset, size)).view(info.dtype).view(info.shape)

    def fetch(self, tensor: GgufTensor, device: Any) -> torch.Tensor:
        """Read a GGUF tensor's bytes to `device`."""
        extent = _Extent(self._open(tensor.path), tensor.offset, tensor.nbytes)
        return self._gather([extent], tensor.byte_shape, torch.uint8, device)

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            self._files[path] = self.enter_context(path.open("rb"))
        return self._files[path]

    def _extent(self, key: str, path: Path, size: int) -> _Extent:
        file = self._open(path)
        if path not in self._ranges:
            self._ranges[path] = tensor_ranges(file)
        if len(found := self._ranges[path].get(key, range(0))) != size:
            raise _changed(file)
        return _Extent(file, found.start, size)

    def _gather(self, extents: list[_Extent], shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
        is_staged = torch.device(device).type == "cuda"
        out = torch.empty(shape, dtype=dtype, device=device if is_staged else "cpu")
        chunks = list(_chunks(extents))
        for wave, to in enumerate(out.view(-1).view(torch.uint8).split(STAGED_CHUNKS * CHUNK_BYTES)):
            host = torch.empty_like(to, device="cpu", pin_memory=True) if is_staged else to
            own, memory = chunks[wave * STAGED_CHUNKS : (wave + 1) * STAGED_CHUNKS], host.numpy().data
            parts = [memory[at : at + CHUNK_BYTES] for at in range(0, len(memory), CHUNK_BYTES)]
            list((self._threads.map if len(own) > 1 else map)(_read, own, parts))
            if is_staged:
                to.copy_(host)
        return out.to(device)


def _chunks(extents: Iterable[_Extent]) -> Iterator[list[_Extent]]:
    """Yield, for each `CHUNK_BYTES` of the result, the extents of the files that fill it."""
    chunk, room = [], CHUNK_BYTES
    for file, offset, size in extents:
        left = range(offset, offset + size)
        while left:
            chunk.append(_Extent(file, left.start, taken := min(room, len(left))))
            left, room = left[taken:], room - taken
            if not room:
                yield chunk
                chunk, room = [], CHUNK_BYTES
    if chunk:
        yield chunk


def _read(extents: list[_Extent], memory: memoryview) -> None:
    for (file, offset, size), end in zip(extents, itertools.accumulate(each.size for each in extents), strict=True):
        while size:  # A network file system may return fewer bytes than asked.
            if not (count := os.preadv(file.fileno(), [memory[end - size : end]], offset)):
                raise _changed(file)
            offset, size = offset + count, size - count


def _changed(file: Any) -> CheckpointError:
    return CheckpointError(f"{file.name} changed while it was being read. Load it again.")
