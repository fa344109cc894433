"""The quantized matmul and embedding on the CPU kernels of csrc/cpu/, and on torch's own threads."""

import ctypes
import functools
import os
import struct
from pathlib import Path

import torch

from hf_exq.build import cpu_build
from hf_exq.build.toolchain import BuildError
from hf_exq.log import warn_once
from hf_exq.ops.launch.abi import DTYPE_CODES
from hf_exq.ops.layout import KernelWeight, Layout

# The structs of exq_cpu.h. Packing them costs a fraction of what ctypes takes to convert as many arguments.
_LAYOUT = struct.Struct("15q")
_MATMUL = struct.Struct(f"{_LAYOUT.size}s6P3q")


class CpuLibrary:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self._matmul, self._embed = library.exq_cpu_matmul, library.exq_cpu_embed
        self._matmul.restype, self._embed.restype = ctypes.c_int64, None
        # A library's handle also finds what its dependencies export, so this is the runtime that torch uses.
        parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
        self._parallel = ctypes.cast(parallel, ctypes.c_void_p).value or 0

    def linear(self, x: torch.Tensor, weight: KernelWeight, bias: torch.Tensor | None) -> torch.Tensor:
        """Returns x @ weight.T + bias for checked arguments. The bias is contiguous and in the dtype of x."""
        x, layout = x.contiguous(), weight.layout
        out = x.new_empty(*x.shape[:-1], layout.out_features)
        rows = x.numel() // layout.in_features
        if rows and (missing := self._matmul(self._arguments(weight, bias, x, out, rows))):
            raise MemoryError(f"A QuantLinear could not allocate {missing} bytes of scratch on the CPU.")
        return out

    def embed(self, weight: KernelWeight, ids: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Returns weight[ids] for checked ids, which are a contiguous vector of int64. None stands for all rows."""
        inputs, outputs = weight.layout[:2]
        out = weight.records.new_empty(outputs if ids is None else len(ids), inputs, dtype=dtype)
        self._embed(self._arguments(weight, None, ids, out, len(out)))
        return out

    def _arguments(
        self, weight: KernelWeight, bias: torch.Tensor | None, x: torch.Tensor | None, out: torch.Tensor, rows: int
    ) -> bytes:
        records, order, layout = weight
        return _MATMUL.pack(
            _describe(layout),
            records.data_ptr(),
            0 if order is None else order.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if x is None else x.data_ptr(),
            out.data_ptr(),
            self._parallel,
            self._threads(),
            rows,
            DTYPE_CODES[out.dtype],
        )

    def _threads(self) -> int:
        threads = torch.get_num_threads()
        if threads > 1 and (_is_forked or not self._parallel):
            reason = 'this process was forked. Start it with "spawn"' if _is_forked else "this torch has no OpenMP"
            warn_once(f"layers on the CPU use one thread, as {reason}.")
            return 1
        return threads


@functools.cache
def _describe(layout: Layout) -> bytes:
    sizes = (layout.in_features, layout.out_features, layout.columns, layout.bits, layout.span)
    scale_rows = (layout.scale_type, layout.has_zeros, layout.scale_row_bytes)
    blocks = (layout.super_bytes, layout.traits.has_table, layout.traits.zero, layout.traits.offset_sign)
    return _LAYOUT.pack(*sizes, *scale_rows, layout.code_bytes, layout.tile_bytes, layout.encoding, *blocks)


@functools.cache
def find() -> CpuLibrary | None:
    """Returns the kernels for this processor, built at their first use. If that fails, logs why and returns None."""
    try:
        return CpuLibrary(cpu_build.library_path(cpu_build.host_target()))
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
