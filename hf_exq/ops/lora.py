"""LoRA's low-rank term, on the adapters' own tensors: by kernels in a graph, and by cuBLAS otherwise."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops import abi
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.queue import Graph
from hf_exq.ops.rowwise import Norm

SLICE_RANKS = 4
PIECE_COLUMNS = 512
IN_MATMUL_ROWS = 4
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


class LowRank:
    """The parts' terms as the kernels read them, and room for A's products with x, which has one row a sequence."""

    def __init__(self, graph: Graph, x: torch.Tensor, parts: Sequence[Adapters], in_matmul: bool) -> None:
        """The narrow matmul multiplies by A itself if `in_matmul`; otherwise call `shrink` before it."""
        self._graph, self._parts = graph, parts
        slices = [[bytes(each) for term in part.terms for each in _slices(term)] for part in parts]
        self._counts = [len(of_part) for of_part in slices]
        pieces = ceil_div(x.shape[1], PIECE_COLUMNS) if in_matmul else 1
        values, tag = graph.tagged_words(len(x) * sum(self._counts) * SLICE_RANKS * pieces)
        self._struct = abi.LowRank(
            slices=graph.constant(b"".join(itertools.chain(*slices))).data_ptr(),
            values=values.data_ptr(),
            slice_count=sum(self._counts),
            pieces=pieces,
            shrinking_blocks=graph.library.limits.multiprocessors if in_matmul else 0,
            tag=tag,
        )

    def shrink(self, x: torch.Tensor, norm: Norm | None) -> None:
        rows, inputs = x.shape
        arguments = abi.Shrink(
            low_rank=self._struct,
            x=x.data_ptr(),
            x_stride=x.stride(0),
            rows=rows,
            most_rows=max(sum(term.sequences or [rows]) for part in self._parts for term in part.terms),
            inputs=inputs,
            dtype=abi.DTYPE_CODES[x.dtype],
        )
        if norm is not None:
            arguments.norm, arguments.norm_eps = norm.weight.data_ptr(), norm.eps
        self._graph.run("exq_lora_shrink", arguments)

    def add_to(self, matmul: Any) -> None:
        matmul.low_rank = self._struct
        # As many blocks as start at once.
        matmul.low_rank.shrinking_blocks = min(self._struct.shrinking_blocks * (32 // matmul.warps), matmul.blocks)
        for index, part in enumerate(matmul.low_rank.parts):
            part.first_slice = sum(self._counts[:index])
        for part, count, (terms, output_scale) in zip(matmul.low_rank.parts, self._counts, self._parts, strict=False):
            part.slices, part.output_scale = count, abi.address(output_scale)
            if len(terms) == 1 and terms[0].bias is None:
                part.whole = next(_slices(terms[0]))
                part.whole.ranks = len(terms[0].a)


def _slices(term: Term) -> Iterator[Any]:
    (rank, inputs), size, dtype = term.a.shape, term.a.itemsize, abi.DTYPE_CODES[term.a.dtype]
    rows = sum(used << row for row, used in enumerate(term.sequences or [True] * MAX_MIXED_SEQUENCES))
    a, b = term.a.data_ptr(), term.b.data_ptr()
    for first in range(0, rank, SLICE_RANKS):
        ranks = min(SLICE_RANKS, rank - first)
        yield abi.Slice(a + first * inputs * size, b + first * size, rows, rank, first, ranks, dtype, term.scale)
    if term.bias is not None:
        yield abi.Slice(None, term.bias.data_ptr(), rows, 1, 0, 1, dtype, term.scale)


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
