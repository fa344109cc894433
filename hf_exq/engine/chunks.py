"""An input's rows, cut into steps so that memory does not spike."""

from collections.abc import Iterator
from typing import NamedTuple

import torch


class Piece(NamedTuple):
    """Columns of one row of the input."""

    row: int
    columns: range


def cut(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """Steps of at most `size` tokens. Only a longer row is cut, so the others' results do not depend on their place."""
    chunk: list[Piece] = []
    room = size
    for row, columns in pieces:
        for first in range(0, len(columns), size):
            piece = Piece(row, columns[first : first + size])
            if len(piece.columns) > room:
                yield chunk
                chunk, room = [], size
            chunk.append(piece)
            room -= len(piece.columns)
    yield chunk


def gather(embedded: torch.Tensor, chunk: list[Piece]) -> torch.Tensor:
    rows = range(chunk[0].row, chunk[-1].row + 1)
    if sum(len(piece.columns) for piece in chunk) == len(rows) * embedded.shape[1]:
        return embedded[rows.start : rows.stop].flatten(0, 1)
    parts = [embedded[row, own.start : own.stop] for row, own in chunk]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
