"""How one of a model's parameters is stored in a GGUF file, and the conversion both ways."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from gguf import GGUFValue, GGUFValueType

Order = Callable[[], torch.Tensor]  # built on demand, so that a file's sizes are checked before they allocate


class Kind(enum.Enum):
    LINEAR = "linear"  # an nn.Linear's weight, the head's included
    EMBEDDING = "embedding"
    TABLE = "table"  # an embedding that is too large to load, and stays mapped from the file
    EXPERTS = "experts"  # [experts, out, in] in the file
    MATRIX = "matrix"  # a router or a convolution, which llama.cpp wants in F32
    VECTOR = "vector"  # a norm, a scale or a bias, in F32. Experts' biases are [experts, out]


class Change(NamedTuple):
    """A change of values between transformers and the file."""

    read: Callable[[torch.Tensor], torch.Tensor]
    write: Callable[[torch.Tensor], torch.Tensor]


PLUS_ONE = Change(lambda stored: stored - 1, lambda own: own + 1)
NEGATIVE_EXP = Change(lambda stored: stored.neg().log(), lambda own: own.exp().neg())


@dataclasses.dataclass(frozen=True)
class Entry:
    """A parameter is its parts' rows joined, then taken in `row_order` and `input_order`.

    Only MATRIX and VECTOR entries change their values, so the others can be converted while they are packed.
    """

    parameter: str  # the key in the model's state dict
    kind: Kind
    parts: dict[str, tuple[int, ...]]  # each tensor's name in the file, and its shape in torch's order
    rows: Order | None = None
    inputs: Order | None = None
    change: Change | None = None
    transposed: bool = False  # the parameter is [experts, in, out]
    unit_axis: int | None = None  # the parameter has an axis of size 1 here, which the file leaves out
    is_by_rows: ClassVar[bool] = True  # The parameter's rows are rows of the parts, which can therefore stay packed.

    @property
    def shape(self) -> tuple[int, ...]:
        """The parameter's shape."""
        shape, rows = list(next(iter(self.parts.values()))), self.row_order
        shape[self.row_axis] = sum(each[self.row_axis] for each in self.parts.values()) if rows is None else len(rows)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        if self.unit_axis is not None:
            shape.insert(self.unit_axis % (len(shape) + 1), 1)
        return tuple(shape)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.parts)

    @property
    def row_axis(self) -> int:
        return -1 if self.kind is Kind.VECTOR else -2

    @property
    def row_order(self) -> torch.Tensor | None:
        """Our row i is row `row_order[i]` of the joined parts. Of a file's fused q, k and v it takes only some rows."""
        return self.rows() if self.rows else None

    @property
    def input_order(self) -> torch.Tensor | None:
        """Our input i is the file's input `input_order[i]`."""
        return self.inputs() if self.inputs else None

    def read(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the parameter, given the dense values of `names`. Values that change should come in fp32."""
        shapes = self.parts.values()  # A file may leave out outer axes of size 1.
        parts = [part[(None,) * (len(shape) - part.ndim)] for part, shape in zip(parts, shapes, strict=True)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, self.row_axis)
        values = _take(_take(values, self.row_axis, self.row_order), -1, self.input_order)
        if self.change:
            values = self.change.read(values.float())
        if self.transposed:
            values = values.mT.contiguous()
        return values if self.unit_axis is None else values.unsqueeze(self.unit_axis)

    def write(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the file's dense tensors for the parameter's values."""
        if self.unit_axis is not None:
            values = values.squeeze(self.unit_axis)
        if self.transposed:
            values = values.mT
        if self.change:
            values = self.change.write(values.float())
        values = _take(_take(values, self.row_axis, inverse(self.row_order)), -1, inverse(self.input_order))
        pieces = values.split([shape[self.row_axis] for shape in self.parts.values()], self.row_axis)
        return {name: piece.contiguous() for name, piece in zip(self.parts, pieces, strict=True)}


class Flattened(Entry):
    """A vector that the file holds as a matrix."""

    is_by_rows = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (math.prod(super().shape),)

    def read(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return super().read(parts).flatten()

    def write(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return super().write(values.view(super().shape))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InHeader(Entry):
    """A buffer of 64-bit integers, which the file holds as a key and not as a tensor."""

    key: str
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def keys(self, values: torch.Tensor) -> dict[str, GGUFValue]:
        return {self.key: GGUFValue(values.view(self.shape).tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)}


def inverse(order: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the order that takes our rows or inputs to the file's."""
    return None if order is None else order.argsort()


def _take(values: torch.Tensor, axis: int, order: torch.Tensor | None) -> torch.Tensor:
    return values if order is None else values.index_select(axis, order.to(values.device))
