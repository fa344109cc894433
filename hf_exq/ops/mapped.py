"""Looks up rows of a `MappedTable` within a step. The host reads them in the device's order, so Python never waits."""

import ctypes
import weakref
from typing import Any

import torch

from hf_exq.formats.table import MappedTable, RowFormat, TableShape
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.graph import Graph
from hf_exq.ops.launch.library import Library
from hf_exq.ops.launch.queue import Queue

STREAM_MAILBOX_BYTES = 8 << 20  # This takes a prompt of 2,048 tokens at once.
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
        self.handle, self.rows = ctypes.c_void_p(), rows
        sizes = len(shards), table.row_bytes, rows
        kernels.call("exq_mailbox_create", ctypes.byref(self.handle), shards, *sizes, ctypes.byref(table.failure))
        weakref.finalize(self, _destroy, kernels, self.handle, shards, table.files, table.failure).atexit = False


def _destroy(kernels: Library, handle: ctypes.c_void_p, *in_use_until_now: Any) -> None:
    kernels.call("exq_mailbox_destroy", handle)


# A table has a mailbox for each stream. A graph may be replayed on any stream, so each of its lookups has its own.
_of_streams: weakref.WeakKeyDictionary[MappedTable, dict[Any, _Mailbox]] = weakref.WeakKeyDictionary()
_of_graphs: weakref.WeakKeyDictionary[Graph, list[_Mailbox]] = weakref.WeakKeyDictionary()


def _mailbox(queue: Queue, table: MappedTable, count: int) -> _Mailbox:
    kernels = queue.library
    if isinstance(queue, Graph):
        _of_graphs.setdefault(queue, []).append(mailbox := _Mailbox(kernels, table, count))
        return mailbox
    own, key = _of_streams.setdefault(table, {}), (kernels, kernels.stream_handle())
    return own.get(key) or own.setdefault(key, _Mailbox(kernels, table, STREAM_MAILBOX_BYTES // table.row_bytes))


class Lookup:
    """The rows for contiguous int64 `ids` on the device, which are read beside the queue's next kernels."""

    _mailbox: _Mailbox | None = None  # until the queue has been told to wait

    def __init__(self, queue: Queue, table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> None:
        if ids.dtype != torch.int64 or ids.ndim != 1 or not ids.is_contiguous() or not can_look_up(table):
            raise ValueError(f"The kernels cannot look up {ids.dtype} ids of shape {list(ids.shape)} in {table}.")
        table.check()
        self._queue, self._ids, self._out = queue, ids, queue.empty((len(ids), table.width), dtype)
        if not len(ids):
            return
        mailbox = _mailbox(queue, table, len(ids))
        form = table.width, _format_code(table.format), abi.DTYPE_CODES[dtype], table.scale
        for first in range(0, len(ids), mailbox.rows):
            addresses, count = (
                (ids[first:].data_ptr(), self._out[first:].data_ptr()),
                min(mailbox.rows, len(ids) - first),
            )
            queue.run("exq_start_lookup", abi.Lookup(mailbox.handle, *addresses, count, *form))
            self._mailbox = mailbox

    def rows(self) -> torch.Tensor:
        """Returns [len(ids), width], and makes the queue's next kernel wait for it. A negative id gives zeros."""
        self._await()
        return self._out

    def _await(self) -> None:
        mailbox, self._mailbox = self._mailbox, None
        if mailbox:
            self._queue.run("exq_await_lookup", abi.Lookup(mailbox.handle))

    __del__ = _await  # If a step fails, its tensors must not be reused while the lookup still runs.


def lookup(queue: Queue, table: MappedTable, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `Lookup`, with nothing to do meanwhile."""
    return Lookup(queue, table, ids, dtype).rows()
