"""LoRA on experts and routers as the kernels take it, and the copies that make it fast.

PEFT's B has the experts as its innermost dimension, so reading one expert's share moves 8 or 16 times its bytes. A call
that takes more than a few tokens first copies B, with each expert's share in one piece.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.log import warn_once
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import ceil_div

MAX_TERMS = abi.CONSTANTS["EXPERT_TERMS"]
FREE_SHARE = 0.25  # the share of the free memory that the copies may take
_ALIGNMENT = 64  # in values
_ADDRESS = struct.Struct("Q")


class ExpertTerm(NamedTuple):
    """A LoRA, in the activations' dtype or fp32. ExqExpertTerm explains the fields."""

    a: torch.Tensor
    b: torch.Tensor
    a_strides: tuple[int, ...]
    b_strides: tuple[int, ...]
    experts: int
    outputs: int
    rank: int
    scale: float
    copies: int | None = None
    copy_offset: int = 0  # in values of the activations' dtype

    @property
    def is_interleaved(self) -> bool:
        return self.b_strides == (1, self.rank * self.experts, self.experts)

    @property
    def key(self) -> tuple[Any, ...]:
        """Identifies the term's B, which several terms may share."""
        return self.b.data_ptr(), self.b_strides, self.outputs


def describe_terms(
    queue: Queue, terms: Sequence[ExpertTerm], rows: int, dtype: torch.dtype
) -> tuple[tuple[Any, ...], tuple[torch.Tensor, ...]]:
    """Returns the terms' structs, and the scratch for their products with x, which must outlive the launches."""
    lows = tuple([queue.empty((rows, 8 * ceil_div(term.rank, 8)), dtype) for term in terms])
    described = [
        abi.ExpertTerm(
            **term._asdict()
            | {"a": term.a.data_ptr(), "b": term.b.data_ptr(), "copy_offset": term.copy_offset * dtype.itemsize},
            low=low.data_ptr(),
            dtype=abi.DTYPE_CODES[term.a.dtype],
        )
        for term, low in zip(terms, lows, strict=True)
    ]
    return tuple(described), lows


class Copies(NamedTuple):
    """Tells the kernels where to find the copies of B."""

    address_at: int  # the device word that holds the copies' address, or 0 while there are none
    offsets: Mapping[Any, int]

    def attach(self, term: ExpertTerm) -> ExpertTerm:
        offset = self.offsets.get(term.key)
        return term if offset is None else term._replace(copies=self.address_at, copy_offset=offset)


class CopyPlan:
    """Lays out the copies of B for the terms on one device, and makes them for the length of a call."""

    def __init__(self, terms: Iterable[ExpertTerm]) -> None:
        self._terms = {term.key: term for term in terms if term.is_interleaved}
        self.offsets: dict[Any, int] = {}
        self._values = 0
        for key, term in self._terms.items():
            self.offsets[key] = self._values
            self._values += _ALIGNMENT * ceil_div(term.experts * term.outputs * term.rank, _ALIGNMENT)

    @contextlib.contextmanager
    def carried_out(self, kernels: Library, address_at: torch.Tensor, dtype: torch.dtype) -> Iterator[None]:
        """Holds the copies within the context. By its end, the current stream must wait for all their readers."""
        queue, memory, size = Queue(kernels), None, self._values * dtype.itemsize
        with contextlib.suppress(torch.OutOfMemoryError):
            if size <= FREE_SHARE * kernels.free_bytes():
                memory = queue.empty((size,), torch.uint8)
        if memory is None:
            warn_once(
                f"the adapters on the experts are read in place, which is slower, as {kernels.device} has too little "
                f"free memory for a copy of {size:,} bytes."
            )
            yield
            return
        for key, term in self._terms.items():
            pointers = term.b.data_ptr(), memory.data_ptr() + self.offsets[key] * dtype.itemsize
            dtypes = abi.DTYPE_CODES[dtype], abi.DTYPE_CODES[term.b.dtype]
            queue.run("exq_copy_factor", abi.FactorCopy(*pointers, term.outputs * term.rank, term.experts, *dtypes))
        kernels.upload(_ADDRESS.pack(memory.data_ptr()), address_at)
        try:
            yield
        finally:
            kernels.upload(_ADDRESS.pack(0), address_at)
