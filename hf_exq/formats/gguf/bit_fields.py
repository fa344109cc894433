"""Arrays of small integers inside a block of bytes. One description of an array both reads and writes it.

Blocks are uint8 [count, bytes], and an array's values are [count, values].
"""

import functools
import math
from typing import Protocol

import torch


class Field(Protocol):
    width: int  # bits in a value
    count: int  # values in a block

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        """Return the values, in uint8 if they fit. They may be a view of the blocks."""

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        """Store the low bits of the values in blocks whose own bits are still zero."""


class Bits:
    """Values of `width` bits. The first starts at `bit` of `byte`, and each axis is a count and a step in bits.

    Q4_0's codes are `Bits(2, 4, (2, 4), (16, 8))`: the low nibbles of 16 bytes, then their high nibbles.
    """

    def __init__(self, byte: int, width: int, *axes: tuple[int, int], bit: int = 0) -> None:
        self.byte, self.width, self.axes, self.bit = byte, width, axes, bit
        self.count = math.prod(count for count, _ in axes)
        # Steps of whole bytes become strides, and the others become shifts within a little-endian word.
        self._shifted = [axis for axis, (_, step) in enumerate(axes, 1) if step % 8]
        self._last_shift = bit + sum((count - 1) * step for count, step in axes if step % 8)
        self._word_bytes = -(-(self._last_shift + width) // 8)
        self._dtype = torch.uint8 if self._word_bytes == 1 else torch.int32

    def _bytes(self, blocks: torch.Tensor, index: int) -> torch.Tensor:
        """Return a view of one byte of every word."""
        shape = [1 if step % 8 else count for count, step in self.axes]
        strides = [step // 8 for _, step in self.axes]
        start = blocks.storage_offset() + self.byte + index
        return blocks.as_strided((len(blocks), *shape), (blocks.stride(0), *strides), start)

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        words = self._bytes(blocks, 0).to(self._dtype)
        for index in range(1, self._word_bytes):
            words |= self._bytes(blocks, index).to(self._dtype) << 8 * index
        if self.width != 8 * self._word_bytes:
            words = (words >> _shifts(self, blocks.device)).bitwise_and_((1 << self.width) - 1)
        return words.reshape(len(blocks), self.count).to(torch.uint8 if self.width <= 8 else torch.int32)

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        words = values.to(self._dtype).reshape(len(blocks), *(count for count, _ in self.axes))
        words = (words & (1 << self.width) - 1) << _shifts(self, blocks.device)
        for axis in self._shifted:
            words = functools.reduce(torch.bitwise_or, words.split(1, axis))
        for index in range(self._word_bytes):
            self._bytes(blocks, index).bitwise_or_((words >> 8 * index).to(torch.uint8))


@functools.cache
def _shifts(field: Bits, device: torch.device) -> torch.Tensor:
    shifts = torch.tensor(field.bit, device="cpu")
    for count, step in field.axes:
        shifts = shifts[..., None] + step * torch.arange(count if step % 8 else 1, device="cpu")
    return shifts.to(device, field._dtype)


def packed(byte: int, width: int, count: int) -> Bits:
    """Return a field of `count` values that follow each other without gaps."""
    return Bits(byte, width, (count * width // 8, 8), (8 // width, width))


class Joined:
    """Values whose bits are spread over several fields, from the lowest bits to the highest."""

    def __init__(self, *parts: Field) -> None:
        self.parts, self.width, self.count = parts, sum(part.width for part in parts), parts[0].count

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        values = self.parts[-1].read(blocks).to(torch.uint8 if self.width <= 8 else torch.int32)
        for part in reversed(self.parts[:-1]):
            values = torch.add(part.read(blocks), values, alpha=1 << part.width)
        return values

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        values = values.to(torch.uint8 if self.width <= 8 else torch.int32)
        for part in self.parts:
            part.write(blocks, values)
            values = values >> part.width


class Chained:
    """The values of one field, followed by those of another."""

    def __init__(self, first: Field, second: Field) -> None:
        self.first, self.second, self.width, self.count = first, second, first.width, first.count + second.count

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.first.read(blocks), self.second.read(blocks)], 1)

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        self.first.write(blocks, values[:, : self.first.count])
        self.second.write(blocks, values[:, self.first.count :])


class Biased:
    """Signed values, stored as the value plus `bias`. They are read as int8."""

    def __init__(self, stored: Field, bias: int = 0) -> None:
        self.stored, self.bias, self.width, self.count = stored, bias, stored.width, stored.count

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        return self.stored.read(blocks).view(torch.int8) - self.bias

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        self.stored.write(blocks, values.int() + self.bias)


class Half:
    """One fp16 number, in the two bytes at `where`, or in a field of 16 bits."""

    width, count = 16, 1

    def __init__(self, where: int | Field) -> None:
        self.where = where

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        if isinstance(self.where, int):
            pair = blocks[:, self.where : self.where + 2]
            return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)
        return self.where.read(blocks).to(torch.int16).view(torch.float16)

    def write(self, blocks: torch.Tensor, values: torch.Tensor) -> None:
        if isinstance(self.where, int):
            blocks[:, self.where : self.where + 2] = values.half().flatten().contiguous().view(torch.uint8).view(-1, 2)
        else:
            self.where.write(blocks, values.half().view(torch.int16).int())
