"""A table that is too large for memory, such as Qwen4's n-gram embedding, as rows that stay in their files.

It holds the files open, so they may be deleted or replaced by a rename. The page cache keeps the rows that are in use.
"""

import bisect
import ctypes
import hashlib
import itertools
import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf import blocks

RowFormat = torch.dtype | GGMLQuantizationType

PIECE_BYTES = 8 << 20
_SAMPLED_ROWS, _FINGERPRINT_BYTES = 64, 16
_serials = itertools.count()


class Shard(NamedTuple):
    """A run of adjacent rows in a file."""

    path: Path
    offset: int
    rows: int


class _OpenFile:
    """A file that is read at given offsets, and is closed once nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.stamp = self.current_stamp()
        self.advise(0, 0, "RANDOM")

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def is_at_its_path(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self.descriptor))

    def advise(self, offset: int, size: int, advice: str) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))

    def read_into(self, memory: memoryview, offset: int) -> None:
        while memory:  # A network file system may return fewer bytes than asked.
            if not (count := os.preadv(self.descriptor, [memory], offset)):
                raise self.changed()
            memory, offset = memory[count:], offset + count

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} was overwritten while a model read its table from it. Load the model again."
        )


class TableShape:
    """A table's size and format. It stands in for the table while a load is planned from the headers."""

    fingerprint = bytes(_FINGERPRINT_BYTES)

    def __init__(self, rows: int, width: int, format: RowFormat) -> None:
        self.rows, self.width, self.format = rows, width, format
        block, block_bytes = (1, format.itemsize) if isinstance(format, torch.dtype) else GGML_QUANT_SIZES[format]
        self.row_bytes = width // block * block_bytes
        self.nbytes = rows * self.row_bytes


class MappedTable(TableShape):
    """The rows of `shards`, one after another. A value is what `format` decodes to, times `scale`. It never changes."""

    def __init__(self, shards: Iterable[Shard], width: int, format: RowFormat, scale: float = 1.0) -> None:
        self.shards = tuple(each._replace(path=each.path.absolute()) for each in shards if each.rows)
        self.ends = list(itertools.accumulate(each.rows for each in self.shards))
        super().__init__(self.ends[-1], width, format)
        self.scale = scale
        self.failure = ctypes.c_int()  # A step's lookup cannot raise, so it leaves its errno here.
        self.files = {path: _OpenFile(path) for path in dict.fromkeys(each.path for each in self.shards)}
        self._serial = next(_serials)
        self.fingerprint = self._sample()

    @classmethod
    def of_tensors(cls, parts: Iterable[torch.Tensor], scale: float = 1.0) -> Self:
        """Returns a table of runs of rows that are in memory, which it writes to a temporary file."""
        with tempfile.NamedTemporaryFile() as file:
            rows = 0
            for part in parts:
                file.write(part.detach().cpu().contiguous().view(torch.uint8).numpy().data)
                rows += len(part)
            file.flush()
            return cls([Shard(Path(file.name), 0, rows)], part.shape[1], part.dtype, scale)

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the stored bytes of these rows, as uint8 [len(ids), row_bytes]. The ids are int64 on the CPU."""
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.rows:
            raise IndexError(f"A table of {self.rows} rows got ids from {int(ids.min())} to {int(ids.max())}.")
        places = list(map(self._place, ids.tolist()))
        for file, offset in places:  # The disk then works on all of them at once.
            file.advise(offset, self.row_bytes, "WILLNEED")
        return self._read_runs(places, 1)

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[torch.Tensor]:
        """Yields the stored bytes of a range of rows, a few megabytes at a time."""
        self.check()
        end, most = self.rows if end is None else end, max(1, PIECE_BYTES // self.row_bytes)
        for shard_end in self.ends:
            while start < min(end, shard_end):
                count = min(most, end - start, shard_end - start)
                file, _ = place = self._place(start)
                file.advise(0, 0, "SEQUENTIAL")  # That is three times as fast for long reads.
                piece = self._read_runs([place], count)
                file.advise(0, 0, "RANDOM")
                yield piece
                start += count

    def decode(self, data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns the values of stored rows, rounded once to `dtype`."""
        if not len(data):
            return data.new_empty((0, self.width), dtype=dtype)
        if isinstance(self.format, torch.dtype):
            values = data.view(self.format)
        else:
            values = blocks.decode(data, self.format).dequantize()
        return (values if self.scale == 1 else values.float() * self.scale).to(dtype)

    def check(self) -> None:
        """Raises if a file has been written to since it was opened, or if a step's lookup has failed."""
        for file in self.files.values():
            if (stamp := file.current_stamp()) != file.stamp:
                if stamp[0] != file.stamp[0] or self._sample() != self.fingerprint:  # It may only have been touched.
                    raise file.changed()
                file.stamp = stamp
        if code := self.failure.value:
            self.failure.value = 0
            reason = os.strerror(code) if code > 0 else "it lies past the end"
            raise CheckpointError(
                f"An earlier step could not read a row of the table in {self.shards[0].path.parent} ({reason}), so "
                "its results were NaN. Check the disk, and load the model again."
            )

    def _sample(self) -> bytes:
        """Returns a digest of a few rows, which tells one trained table from another however it is cut into shards."""
        digest, data = hashlib.sha256(f"{self.rows} {self.width} {self.scale}".encode()), bytearray(self.row_bytes)
        for row in (at * (self.rows - 1) // (_SAMPLED_ROWS - 1) for at in range(_SAMPLED_ROWS)):
            file, offset = self._place(row)
            file.read_into(memoryview(data), offset)
            digest.update(data)
        return digest.digest()[:_FINGERPRINT_BYTES]

    def _place(self, row: int) -> tuple[_OpenFile, int]:
        shard = self.shards[number := bisect.bisect(self.ends, row)]
        return self.files[shard.path], shard.offset + (row - self.ends[number] + shard.rows) * self.row_bytes

    def _read_runs(self, places: list[tuple[_OpenFile, int]], rows: int) -> torch.Tensor:
        """Reads `rows` rows from each place."""
        data = torch.empty((len(places) * rows, self.row_bytes), dtype=torch.uint8, device="cpu")
        size = rows * self.row_bytes
        memory = data.view(-1).numpy().data
        for at, (file, offset) in enumerate(places):
            file.read_into(memory[at * size : (at + 1) * size], offset)
        return data

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        """A pickle names the files, and does not hold the rows."""
        for path, file in self.files.items():
            if not file.is_at_its_path():
                raise ValueError(
                    f"A pickle would name {path} as the home of the model's table, and that file has been deleted or "
                    "replaced. Use save_pretrained, which writes the table."
                )
        return _reopened, (self.shards, self.width, self.format, self.scale, self.fingerprint)

    def __repr__(self) -> str:
        kind = getattr(self.format, "name", self.format)
        return f"MappedTable(#{self._serial}, {self.rows} x {self.width}, {kind}, {math.ceil(self.nbytes / 2**20)} MiB)"


def _reopened(shards: Iterable[Shard], width: int, format: RowFormat, scale: float, fingerprint: bytes) -> MappedTable:
    remedy = "Restore the checkpoint that the model was loaded from. Only save_pretrained writes a copy of the table."
    try:
        table = MappedTable(shards, width, format, scale)
    except FileNotFoundError as error:
        raise CheckpointError(f"{error.filename}, which has this pickle's table, is missing. {remedy}") from error
    if table.fingerprint != fingerprint:
        raise CheckpointError(f"{table.shards[0].path} no longer has this pickle's table. {remedy}")
    return table
