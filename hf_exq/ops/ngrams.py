"""The kernels of Qwen4's n-gram layer, before and after its table and projections."""

from typing import NamedTuple

import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.recurrence import States, Window
from hf_exq.ops.rowwise import Norm


class Hashes(NamedTuple):
    """How a token and those before it choose rows of the table. Each length of n-gram has its own heads."""

    multipliers: torch.Tensor  # int64, one for each token of the longest n-gram
    moduli: torch.Tensor  # int64, each head's number of rows
    firsts: torch.Tensor  # int64, each head's first row
    end_token: int  # It hides the tokens before it, and stands in for those that a text lacks.

    @property
    def window(self) -> Window:
        return Window(0, len(self.multipliers) - 1)


class NgramGate(NamedTuple):
    key_norm: Norm
    query_norm: Norm
    output_norm: Norm
    filters: torch.Tensor  # [channels, 1, taps]
    dilation: int

    @property
    def window(self) -> Window:
        return Window(len(self.filters), (self.filters.shape[2] - 1) * self.dilation)


def find_rows(queue: Queue, ids: torch.Tensor, hashes: Hashes, states: States, offset: int) -> torch.Tensor:
    """Returns the table's rows for each token, [tokens, heads]. Each row of `ids` starts with the bytes of an int64."""
    size, out = len(hashes.multipliers), queue.empty((len(ids), len(hashes.moduli)), torch.int64)
    addresses = map(abi.address, (ids, hashes.multipliers, hashes.moduli, hashes.firsts, out))
    sizes = ids.stride(0) * ids.itemsize // 8, offset, hashes.end_token, len(ids), size, out.shape[1] // (size - 1)
    queue.run("exq_ngram_rows", abi.NgramRows(states.tokens, *addresses, *sizes))
    return out


def add(
    queue: Queue, streams: torch.Tensor, projected: torch.Tensor, gate: NgramGate, states: States, offset: int
) -> torch.Tensor:
    """Returns the streams with the n-grams added. ExqNgrams describes the tensors."""
    inputs, out = (queue.empty(streams.shape, streams.dtype) for _ in range(2))
    width, norms = projected.shape[1] - streams.shape[1], (norm.weight for norm in gate[:3])
    addresses = map(abi.address, (streams, projected, *norms, gate.filters, inputs, out))
    sizes = streams.stride(0), offset, len(out), out.shape[1] // width, width, gate.filters.shape[2], gate.dilation
    arguments = abi.Ngrams(states.tokens, *addresses, *sizes, abi.DTYPE_CODES[out.dtype], gate.key_norm.eps)
    queue.run("exq_add_ngrams", arguments)
    return out
