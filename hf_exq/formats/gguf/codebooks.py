"""IQ1 to IQ3 as 4-bit codes. A block holds indices into a codebook of short vectors, and signs.

The vectors of one type are made of at most 8 numbers. A widened code is a number's rank, plus 8 if its sign is set.
"""

import functools
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from hf_exq.formats.gguf.bit_fields import Field

_BLOCK, _GROUP = 256, 16
_UNITS = {Type.IQ2_XXS: 1 / 8, Type.IQ2_XS: 1 / 8, Type.IQ2_S: 1 / 8, Type.IQ3_XXS: 1 / 4, Type.IQ3_S: 1}
_IQ1_SHIFT = 1 / 8  # IQ1's sign is that of a shift which is added to -1, 0 or 1.


class Codebook(NamedTuple):
    levels: torch.Tensor  # fp32 [16]
    ranks: torch.Tensor  # uint8 [entries, vector length]
    sorted_keys: torch.Tensor  # int64 [entries]
    entries: torch.Tensor  # the entry of each sorted key


def _keys(ranks: torch.Tensor) -> torch.Tensor:
    """Return one integer for each vector of ranks, made of its bytes."""
    return ranks.contiguous().view(torch.int64 if ranks.shape[-1] == 8 else torch.int32)[..., 0].long()


@functools.cache
def _codebook(type: Type, device: torch.device) -> Codebook:
    source = getattr(quants, type.name)
    source.init_grid()
    numbers, ranks = torch.from_numpy(source.grid[0, 0]).unique(return_inverse=True)
    levels = numbers.new_zeros(2, 8)
    if type in _UNITS:
        levels[:, : len(numbers)] = torch.stack([numbers, -numbers]) * _UNITS[type]
    else:
        levels[:, : len(numbers)] = torch.stack([numbers + _IQ1_SHIFT, numbers - _IQ1_SHIFT])
    ranks = ranks.to(torch.uint8)
    return Codebook(*(each.to(device) for each in (levels.flatten(), ranks, *_keys(ranks).sort())))


class CodebookCodes:
    """A block's widened codes. Codes that the type cannot hold are written as others, so read them back to check."""

    width, count = 4, _BLOCK

    def __init__(self, type: Type, entries: Field, signs: Field) -> None:
        self.type, self.entries, self.signs = type, entries, signs

    def levels(self, device: torch.device) -> torch.Tensor:
        return _codebook(self.type, device).levels

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        ranks = _codebook(self.type, blocks.device).ranks[self.entries.read(blocks).int()].flatten(1)
        signs = self.signs.read(blocks)
        if self.signs.width == 7:  # The eighth sign makes the number of set signs even.
            signs = signs[..., None] >> torch.arange(8, dtype=torch.uint8, device=blocks.device) & 1
            signs[..., 7] = signs.sum(-1, dtype=torch.uint8) & 1
            signs = signs.flatten(1)
        return torch.add(ranks.unflatten(1, (signs.shape[1], -1)), signs[..., None], alpha=8).flatten(1)

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        book = _codebook(self.type, blocks.device)
        found = torch.searchsorted(book.sorted_keys, _keys((values & 7).unflatten(1, (self.entries.count, -1))))
        self.entries.write(blocks, book.entries[found.clamp_(max=len(book.entries) - 1)])
        signs = (values >> 3).unflatten(1, (self.signs.count, -1))[..., : self.signs.width]
        places = torch.arange(self.signs.width, dtype=torch.uint8, device=blocks.device)
        self.signs.write(blocks, (signs << places).sum(-1, dtype=torch.uint8))


class OddScales:
    """The scale 2s + 1 of every 16 weights, as int8. Some types store one s for every 32."""

    count = _BLOCK // _GROUP

    def __init__(self, stored: Field) -> None:
        self.stored, self.width, self._repeats = stored, stored.width + 1, self.count // stored.count

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        return (2 * self.stored.read(blocks).view(torch.int8) + 1).repeat_interleave(self._repeats, 1)

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        self.stored.write(blocks, values[:, :: self._repeats].int() >> 1)
