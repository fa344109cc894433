"""LoRA's low-rank term, on the adapters' own tensors: by kernels in a graph, and by cuBLAS otherwise."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops import abi
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import Norm

SLICE_RANKS = 4
MAX_MIXED_SEQUENCES = 64  # in a graph


class Term(NamedTuple):
    """scale * (b @ a @ x + bias). The tensors are contiguous and of one dtype, and `a` is aligned."""

    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    sequences: tuple[bool, ...] | None = None  # of the batch, those it applies to; None for all


class Adapters(NamedTuple):
    """y = output_scale * (weight @ x + terms) + bias"""

    terms: tuple[Term, ...] = ()
    output_scale: torch.Tensor | None = None  # fp32; DoRA's magnitude over its norm


class LowRank(NamedTuple):
    adapters: Sequence[Adapters]
    counts: list[int]  # of slices, for each part
    slices: torch.Tensor
    values: torch.Tensor

    def describe(self, matmul: Any) -> None:
        matmul.slices, matmul.slice_count = self.slices.data_ptr(), sum(self.counts)
        matmul.low_rank = self.values.data_ptr()
        for index, adapters in enumerate(self.adapters):
            part = matmul.weights.parts[index]
            part.first_slice, part.slices = sum(self.counts[:index]), self.counts[index]
            part.output_scale = abi.address(adapters.output_scale)


def shrink(graph: Graph, x: torch.Tensor, norm: Norm | None, adapters: Sequence[Adapters]) -> LowRank:
    """Multiplies by every A. x has one row a sequence."""
    per_part = [[bytes(piece) for term in part.terms for piece in _slices(term)] for part in adapters]
    counts = [len(pieces) for pieces in per_part]
    slices = graph.constant(b"".join(itertools.chain(*per_part)))
    values = graph.empty("low rank", (len(x), sum(counts), SLICE_RANKS), torch.float32)
    arguments = abi.Shrink(
        slices=slices.data_ptr(),
        x=x.data_ptr(),
        low_rank=values.data_ptr(),
        x_stride=x.stride(0),
        rows=len(x),
        slice_count=sum(counts),
        inputs=x.shape[1],
        dtype=abi.DTYPE_CODES[x.dtype],
    )
    if norm is not None:
        arguments.norm, arguments.norm_eps = norm.weight.data_ptr(), norm.eps
    graph.run("exq_lora_shrink", arguments)
    return LowRank(adapters, counts, slices, values)


def _slices(term: Term) -> Iterator[Any]:
    (rank, inputs), size, dtype = term.a.shape, term.a.itemsize, abi.DTYPE_CODES[term.a.dtype]
    rows = sum(used << row for row, used in enumerate(term.sequences or [True] * MAX_MIXED_SEQUENCES))
    a, b = term.a.data_ptr(), term.b.data_ptr()
    for first in range(0, rank, SLICE_RANKS):
        ranks = min(SLICE_RANKS, rank - first)
        yield abi.Slice(a + first * inputs * size, b + first * size, rows, rank, ranks, dtype, term.scale)
    if term.bias is not None:
        yield abi.Slice(None, term.bias.data_ptr(), rows, 1, 1, dtype, term.scale)


def finish(product: torch.Tensor, x: torch.Tensor, adapters: Adapters, bias: torch.Tensor | None) -> None:
    """Turns product = weight @ x into the adapted layer's output, in place. A sequence's rows are adjacent."""
    for term in adapters.terms:
        a, b = term.a.to(x.dtype).T, term.b.to(x.dtype).T
        for rows in _row_ranges(term.sequences, len(x)):
            product[rows].addmm_(x[rows] @ a, b, alpha=term.scale)
            if term.bias is not None:
                product[rows].add_(term.bias, alpha=term.scale)
    if adapters.output_scale is not None:
        product.mul_(adapters.output_scale)
    if bias is not None:
        product.add_(bias)


def _row_ranges(sequences: tuple[bool, ...] | None, rows: int) -> Iterator[slice]:
    sequences = sequences or (True,)
    length, first = rows // len(sequences), 0
    for used, run in itertools.groupby(sequences):
        end = first + length * len(list(run))
        if used:
            yield slice(first, end)
        first = end
