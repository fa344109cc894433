"""What a recurrent mixer keeps of each sequence. The caches know a mixer by this alone."""

import math
from typing import NamedTuple

import torch


class StateShape(NamedTuple):
    """A layer's state: any fp32 matrices, and then each channel's last inputs to a convolution, oldest first."""

    channels: int
    taps: int
    matrices: tuple[int, ...] = ()  # their shape in transformers' cache; the kernels keep each one transposed

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of one row of transformers' `conv_states`, and of its `recurrent_states` if it has any."""
        return [(self.channels, self.taps), *([self.matrices] if self.matrices else ())]

    @property
    def matrix_bytes(self) -> int:
        return 4 * math.prod(self.matrices) if self.matrices else 0

    @property
    def nbytes(self) -> int:
        return self.matrix_bytes + 2 * self.channels * self.taps

    def views(self, state: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
        """Views the bytes of a state in `shapes`."""
        views = [state[self.matrix_bytes : self.nbytes].view(dtype).view(self.channels, self.taps)]
        if self.matrices:
            *heads, keys, values = self.matrices
            views.append(state[: self.matrix_bytes].view(torch.float32).view(*heads, values, keys).mT)
        return views


class States(NamedTuple):
    """The device addresses of a step's rows and segments, for the kernels of recurrent mixers."""

    tokens: int  # an abi.StateToken for each row
    segments: int
