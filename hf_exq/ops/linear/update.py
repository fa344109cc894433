"""A low-rank product that a matmul adds to its own."""

from typing import NamedTuple

import torch


class Matrix(NamedTuple):
    """A factor within a flat tensor: [ranks, columns], or that for each expert. Its rows are aligned."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def columns(self, first: int, count: int) -> "Matrix":
        return Matrix(self.offset + first, (*self.shape[:-1], count), self.strides)


class Update(NamedTuple):
    """Stands for low @ factor. The factor is a view only where torch needs one, as making that is slow."""

    low: torch.Tensor  # contiguous
    packed: torch.Tensor
    matrix: Matrix

    @property
    def factor(self) -> torch.Tensor:
        offset, shape, strides = self.matrix
        return self.packed.as_strided(shape, strides, offset)

    def described(self) -> tuple[int, ...]:
        """Returns the fields of an ExqUpdate."""
        offset, shape, strides = self.matrix
        return self.low.data_ptr(), self.packed.data_ptr() + 2 * offset, shape[-2], strides[-2], strides[0]
