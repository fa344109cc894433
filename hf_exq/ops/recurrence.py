"""What a recurrent layer keeps of each sequence. The caches know such a layer by this alone."""

import itertools
import math
from typing import NamedTuple

import torch

from hf_exq.ops.layout import ceil_div


class Window(NamedTuple):
    """The last inputs of a convolution, oldest first."""

    channels: int  # 0 if the inputs are token ids, which are kept as int64
    taps: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, self.taps) if self.channels else (self.taps,)

    def nbytes(self, input_bytes: int) -> int:
        return 16 * ceil_div((input_bytes * self.channels or 8) * self.taps, 16)


class StateShape(NamedTuple):
    """A layer's state: any fp32 matrices, and then its windows."""

    windows: tuple[Window, ...]
    matrices: tuple[int, ...] = ()  # their shape in transformers' cache
    transposed: bool = False  # whether the kernels keep each matrix transposed
    input_bytes: int = 2  # the size of a value in a window

    def holding(self, dtype: torch.dtype) -> "StateShape":
        """Returns the shape for a model whose activations have that dtype."""
        return self._replace(input_bytes=dtype.itemsize)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of one row of transformers' `conv_states`, and then of its `recurrent_states` if it has any."""
        return [*(window.shape for window in self.windows), *([self.matrices] if self.matrices else ())]

    @property
    def starts(self) -> list[int]:
        """The byte at which each window starts, and then the state's size."""
        matrix_bytes = 4 * math.prod(self.matrices) if self.matrices else 0
        sizes = (window.nbytes(self.input_bytes) for window in self.windows)
        return list(itertools.accumulate(sizes, initial=matrix_bytes))

    @property
    def nbytes(self) -> int:
        return self.starts[-1]

    def views(self, state: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
        """Views the bytes of a state in `shapes`."""

        def view(start: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return state[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

        places = zip(self.starts, self.windows, strict=False)
        views = [view(start, dtype if window.channels else torch.int64, *window.shape) for start, window in places]
        if self.matrices and self.transposed:
            *heads, rows, columns = self.matrices
            return [*views, view(0, torch.float32, *heads, columns, rows).mT]
        return [*views, view(0, torch.float32, *self.matrices)] if self.matrices else views


class States(NamedTuple):
    """The device addresses of a step's rows and segments, for the kernels of recurrent mixers."""

    tokens: int  # an abi.StateToken for each row
    segments: int
