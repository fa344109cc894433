"""Packs all LoRA factors of a projection into two matrices, each [ranks, columns], or that for every expert.

The ranks are those of all the projection's terms. B is block-diagonal, with each term's scale in it. Gradients are not
packed: the kernels write each in its parameter's own layout.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hf_exq.ops.experts.lora import ExpertTerm
from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.linear.update import Matrix

AT_ONCE = abi.CONSTANTS["FACTORS_AT_ONCE"]
MAX_SLICES = abi.CONSTANTS["SLICES_AT_ONCE"]
_GATED_RANKS = abi.CONSTANTS["GATED_RANKS"]
_DROPOUT_STEPS = abi.CONSTANTS["DROPOUT_STEPS"]


class Span(NamedTuple):
    """Some of a projection's outputs, and where they are among a term's."""

    first: int
    outputs: int
    first_in_term: int = 0
    step: int = 1


class TrainedTerm(NamedTuple):
    term: ExpertTerm  # A linear has one expert.
    spans: tuple[Span, ...]  # adjacent, and in order
    dropout: float = 0.0
    stream: int = 0  # Terms with the same number have the same masks.


class PackedPair(NamedTuple):
    """A projection's two matrices, and the launches of its products, as ExqThinProducts without the pointers."""

    a: Matrix
    b: Matrix
    drops: bool
    shrinks_input: list[bytes]
    shrinks_grad: list[bytes]
    outers: list[bytes]  # Side 0 is the input, and side 1 the output's gradient.
    outers_by_side: tuple[list[bytes], ...]
    follows_gate: bool  # whether ExqGatedOuter takes side 0
    precedes_gate: bool  # whether it takes side 1


def _slice(matrix: Matrix, first_rank: int, ranks: int, first: int, end: int, **more: Any) -> Any:
    """Returns the ExqRankSlice of these ranks and columns. It may start at earlier columns, which hold zeros."""
    first, stride = first - first % 8, matrix.strides[-2]
    strides = {"expert_stride": matrix.shape[-2] * stride, "rank_stride": stride, "column_stride": 1}
    offset = matrix.offset + first_rank * stride + first
    return abi.RankSlice(offset, 0, first, end - first, first_rank, ranks, **strides, **{"scale": 1} | more)


def _dropout(each: TrainedTerm) -> dict[str, Any]:
    rate = round(each.dropout * _DROPOUT_STEPS)
    return {"stream": each.stream, "rate": rate, "scale": _DROPOUT_STEPS / max(1, _DROPOUT_STEPS - rate)}


def _joined(slices: list[Any]) -> list[Any]:
    """Joins neighbours that differ only in their ranks, so that their columns are read once."""
    same = ("side", "first_column", "columns", "expert_stride", "rank_stride", "column_stride", "scale")
    joined = slices[:1]
    for each in slices[1:]:
        last = joined[-1]
        is_alike = all(getattr(last, name) == getattr(each, name) for name in same) and not (last.rate or each.rate)
        following = last.first_rank + last.ranks, last.factor_offset + last.ranks * last.rank_stride
        if is_alike and following == (each.first_rank, each.factor_offset):
            last.ranks += each.ranks
        else:
            joined.append(each)
    return joined


class Factors:
    """Lays out the packed matrices of several projections in one flat tensor, and their gradients in another."""

    def __init__(
        self, projections: Mapping[Hashable, tuple[int, int, Sequence[TrainedTerm]]], dtype: torch.dtype
    ) -> None:
        """`projections` has each one's inputs, outputs and terms, whose tensors are in `dtype` or fp32."""
        self.dtype, self.size, self.grads_size = dtype, 0, 0
        self.trained: list[torch.Tensor] = []
        self._terms = [each[2] for each in projections.values()]  # They keep the tensors alive.
        self._blocks: list[Any] = []
        self.pairs = {key: self._place(*each) for key, each in projections.items() if each[2]}
        self._grads_dtype = dtype if all(each.dtype == dtype for each in self.trained) else torch.float32
        runs = [tuple(self._blocks[first : first + AT_ONCE]) for first in range(0, len(self._blocks), AT_ONCE)]
        self._packing = [bytes(abi.Factors(None, len(run), abi.DTYPE_CODES[dtype], run)) for run in runs]

    def _matrix(self, experts: int, ranks: int, columns: int) -> Matrix:
        stride, skipped = 8 * ceil_div(columns, 8), int(experts == 1)
        matrix = Matrix(self.size, (experts, ranks, columns)[skipped:], (ranks * stride, stride, 1)[skipped:])
        self.size += experts * ranks * stride
        return matrix

    def _place(self, inputs: int, outputs: int, terms: Sequence[TrainedTerm]) -> PackedPair:
        firsts = [0]
        for each in terms:
            firsts.append(firsts[-1] + 2 * ceil_div(each.term.rank, 2))
        ranks = firsts[-1] = 8 * ceil_div(firsts[-1], 8)
        a, b = (self._matrix(terms[0].term.experts, ranks, columns) for columns in (inputs, outputs))
        of_input, of_grad, outers = [], [], []
        for each, first, end in zip(terms, firsts, firsts[1:], strict=False):
            of_input.append(_slice(a, first, end - first, 0, inputs, **_dropout(each)))
            of_grad.append(_slice(b, first, end - first, each.spans[0].first, sum(each.spans[-1][:2])))
            outers += self._add_factor(each, 0, a, first, [Span(0, inputs)])
        for each, first in zip(terms, firsts, strict=False):
            outers += self._add_factor(each, 1, b, first, each.spans)

        def launches(slices: list[Any]) -> list[bytes]:
            runs = [tuple(slices[first : first + MAX_SLICES]) for first in range(0, len(slices), MAX_SLICES)]
            code = abi.DTYPE_CODES[self.dtype]
            return [bytes(abi.ThinProducts(ranks=ranks, count=len(run), dtype=code, slices=run)) for run in runs]

        drops = any(each.dropout for each in terms)
        of_input, of_grad, outers = map(_joined, (of_input, of_grad, outers))
        sides = [[each for each in outers if each.side == side] for side in (0, 1)]
        columns = [[(each.first_column, each.columns, each.ranks <= _GATED_RANKS) for each in own] for own in sides]
        follows_gate = columns[0] == [(0, inputs, True)] and not drops
        precedes_gate = columns[1] == [(first, outputs // 2, True) for first in (0, outputs // 2)]
        products = launches(of_input), launches(of_grad), launches(outers), tuple(map(launches, sides))
        return PackedPair(a, b, drops, *products, follows_gate, precedes_gate)

    def _add_factor(
        self, each: TrainedTerm, side: int, matrix: Matrix, first_rank: int, spans: Sequence[Span]
    ) -> list[Any]:
        """Adds a term's A or B to what is packed, and returns the slices that write its gradient."""
        term, slices = each.term, []
        weight, scale = (term.b, term.scale) if side else (term.a, 1.0)
        by_expert, by_rank, by_column = [term.b_strides[at] for at in (0, 2, 1)] if side else term.a_strides
        for span in spans:
            start, strides = span.first_in_term * by_column, (by_expert, by_rank, span.step * by_column)
            address = weight.data_ptr() + start * weight.element_size()
            place = matrix.offset + first_rank * matrix.strides[-2] + span.first
            packed = matrix.shape[-2], matrix.strides[-2], abi.DTYPE_CODES[weight.dtype], scale
            self._blocks.append(abi.Factor(address, place, term.experts, term.rank, span.outputs, *strides, *packed))
            skipped, more = span.first % 8, {"scale": scale} if side else _dropout(each)
            sizes = span.first - skipped, span.outputs + skipped, first_rank, term.rank
            offset = self.grads_size + start - skipped * strides[2]
            slices.append(abi.RankSlice(offset, side, *sizes, *strides, skipped=skipped, **more))
        if not weight.requires_grad:
            return []
        self.trained.append(weight)
        self.grads_size += weight.numel()
        return slices

    def pack(self, queue: Queue) -> torch.Tensor:
        packed = torch.zeros(self.size, dtype=self.dtype, device=queue.library.device)
        for template in self._packing:
            arguments = abi.Factors.from_buffer_copy(template)
            arguments.packed = packed.data_ptr()
            queue.run("exq_pack_factors", arguments)
        return packed

    def split(self, grads: torch.Tensor) -> Sequence[torch.Tensor]:
        """Returns the gradient of each of `trained`, given all of them in one fp32 tensor."""
        return torch._C._nn.unflatten_dense_tensors(grads.to(self._grads_dtype), self.trained)  # This is one call.
