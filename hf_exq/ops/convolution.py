"""LFM2's gated short convolution."""

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.recurrence import States

MAX_TAPS = abi.CONSTANTS["MAX_SHORT_TAPS"]


def run(queue: Queue, projected: torch.Tensor, taps: torch.Tensor, states: States, offset: int) -> torch.Tensor:
    """Runs a layer whose state is at byte `offset`. ExqShortConvolution describes the tensors."""
    (channels, _, count), rows = taps.shape, len(projected)
    out = queue.empty((rows, channels), projected.dtype)
    addresses = projected.data_ptr(), taps.data_ptr(), states.tokens, out.data_ptr()
    sizes = offset, rows, channels, count, abi.DTYPE_CODES[out.dtype]
    queue.run("exq_short_convolution", abi.ShortConvolution(*addresses, *sizes))
    return out
