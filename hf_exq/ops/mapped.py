"""Looks up rows of a `MappedTable` within a step. The host reads them in the device's order, so Python never waits."""

import ctypes
import weakref
from typing import Any

import torch

from hf_exq.formats.table import MappedTable, RowFormat, TableShape
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.queue import Queue

LEAST_STREAM_ROWS = 32768  # This takes a prompt of 2,048 tokens. Pinning memory is slow, so it should be rare.
_FLOAT_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float8_e4m3fn: "FP8"}


def _format_code(format: RowFormat) -> int | None:
    return abi.CONSTANTS.get(f"ROW_{_FLOAT_NAMES.get(format) if isinstance(format, torch.dtype) else format.name}")


def can_look_up(table: TableShape) -> bool:
    """Whether the kernels can decode the table's rows."""
    return _format_code(table.format) is not None and table.row_bytes <= abi.CONSTANTS["MAX_ROW_BYTES"]


class _Mailbox:
    """Pinned memory for one lookup at a time. It keeps the files open, as a queued read may outlive the table."""

    def __init__(self, kernels: Library, table: MappedTable, rows: int) -> None:
        places = ((each.offset, table.files[each.path].descriptor) for each in table.shards)
        shards = (abi.Shard * len(table.shards))(*((end, *at) for end, at in zip(table.ends, places, strict=True)))
        self.handle = ctypes.c_void_p()
        sizes = len(shards), table.row_bytes, rows
        kernels.call("exq_mailbox_create", ctypes.byref(self.handle), shards, *sizes, ctypes.byref(table.failure))
        weakref.finalize(self, _destroy, kernels, self.handle, shards, table.files, table.failure).atexit = False


def _destroy(kernels: Library, handle: ctypes.c_void_p, *in_use_until_now: Any) -> None:
    kernels.call("exq_mailbox_destroy", handle)


# A table has idle mailboxes for each stream. A graph may be replayed on any stream, so each lookup in it has its own.
_of_streams: weakref.WeakKeyDictionary[MappedTable, dict[Any, list[_Mailbox]]] = weakref.WeakKeyDictionary()
_of_graphs: weakref.WeakKeyDictionary[Graph, list[_Mailbox]] = weakref.WeakKeyDictionary()


def _mailbox(queue: Queue, table: MappedTable, count: int) -> tuple[_Mailbox, list[_Mailbox]]:
    """Returns a mailbox that no other lookup has, and the list to put it in once the rows have been taken."""
    kernels = queue.library
    if isinstance(queue, Graph):
        _of_graphs.setdefault(queue, []).append(mailbox := _Mailbox(kernels, table, count))
        return mailbox, []
    rows = max(LEAST_STREAM_ROWS, 1 << (count - 1).bit_length())
    idle = _of_streams.setdefault(table, {}).setdefault((kernels, kernels.stream_handle(), rows), [])
    try:
        return idle.pop(), idle
    except IndexError:
        return _Mailbox(kernels, table, rows), idle


class Lookup:
    """The rows for contiguous int64 `ids` on the device, which the host reads while the queue's next kernels run."""

    def __init__(self, queue: Queue, table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> None:
        if ids.dtype != torch.int64 or ids.ndim != 1 or not ids.is_contiguous() or not can_look_up(table):
            raise ValueError(f"The kernels cannot look up {ids.dtype} ids of shape {list(ids.shape)} in {table}.")
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():  # The host would not know of a replay.
            raise RuntimeError(
                "A lookup in an n-gram table cannot be captured. Run the model outside torch.cuda.graph."
            )
        table.check()
        self._queue, self._ids, self._dtype = queue, ids, dtype
        self._mailbox, self._idle = _mailbox(queue, table, len(ids))
        form = table.width, _format_code(table.format), abi.DTYPE_CODES[dtype], table.scale
        self._arguments = abi.Lookup(self._mailbox.handle, ids.data_ptr(), None, len(ids), *form)
        if len(ids):
            queue.run("exq_post_ids", self._arguments)

    def rows(self) -> torch.Tensor:
        """Returns [len(ids), width], with zeros for a negative id. Call it once."""
        mailbox = vars(self).pop("_mailbox")
        out = self._queue.empty((len(self._ids), self._arguments.width), self._dtype)
        if len(out):
            self._arguments.out = out.data_ptr()
            self._queue.run("exq_take_rows", self._arguments)
        self._idle.append(mailbox)
        return out


def lookup(queue: Queue, table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `Lookup`, with nothing to do meanwhile."""
    return Lookup(queue, table, ids, dtype).rows()
