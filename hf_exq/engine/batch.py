"""A step as the bytes that kernels read: its tokens, tiles of queries, mix of adapters and page table."""

import functools
from array import array
from collections.abc import Sequence as Items
from typing import NamedTuple

from hf_exq.engine.pages import PageFormat, Sequence
from hf_exq.ops import lora
from hf_exq.ops.attention import Tokens
from hf_exq.ops.launch_shapes import MOST_SPLITS

FEWEST_SPLIT_KEYS = 256
TOKEN_BYTES, TILE_BYTES = 16, 40  # abi.Token and abi.QueryTile
_HEADER_BYTES = 16  # the count of tiles
_FILLER = array("i", (0, -1, 0, 0))


class Span(NamedTuple):
    """A sequence's new tokens in a step. They take its last slots."""

    sequence: Sequence  # already grown
    positions: Items[int]  # for RoPE, one a token
    first: int  # slots outside [first, end) are padding: they are stored, but nothing attends to them
    end: int
    adapters: tuple[int, ...] = ()  # slots of the adapter table

    @property
    def past(self) -> int:
        return self.sequence.length - len(self.positions)

    @property
    def decodes(self) -> bool:
        return len(self.positions) == 1 and self.first < self.sequence.length <= self.end


class LongRun(NamedTuple):
    """Tokens of one span that torch's kernels attend for."""

    rows: slice
    past: range  # the slots before them that are not padding


class Offsets(NamedTuple):
    """Where the sections of a batch start. They depend only on its capacities, so a graph can rely on them."""

    tiles: int
    mix: int
    table: int

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(rows: int, tiles: int, mix_slices: int) -> "Offsets":
        first_tile = _HEADER_BYTES + rows * TOKEN_BYTES
        mix = first_tile + tiles * TILE_BYTES
        return Offsets(first_tile, mix, mix + (lora.mix_bytes(rows, mix_slices) if mix_slices else 0))

    def tokens(self, address: int, frequencies: int, rope_scale: float) -> Tokens:
        return Tokens(address + _HEADER_BYTES, frequencies, rope_scale, address, address + self.tiles)


class Batch:
    def __init__(self, spans: Items[Span], format: PageFormat) -> None:
        self.spans, self._format = spans, format
        self.rows, self._tokens, self._tables = 0, array("i"), []
        table, groups = 0, len(format.windows)
        for sequence, positions, first, _, _ in spans:
            count = len(positions)
            if count == 1:
                self._tokens.extend((table, sequence.length - 1, first, positions[0]))
            else:
                tokens = array("i", (table, 0, first, 0)) * count
                tokens[1::4] = array("i", range(sequence.length - count, sequence.length))
                tokens[3::4] = array("i", positions)
                self._tokens += tokens
            self._tables.append(table)
            self.rows, table = self.rows + count, table + len(sequence.pages) // groups
        self.long_runs: list[LongRun] = []
        self._tiles = array("i")

    def adapter_runs(self, last_only: bool = False) -> lora.Runs:
        """Among all rows, or among the spans' last ones."""
        runs, row = [], 0
        for span in self.spans:
            rows = range(row, row := row + (1 if last_only else len(span.positions)))
            runs += [(slot, rows) for slot in span.adapters]
        return lora.joined(runs)

    @property
    def tile_count(self) -> int:
        return len(self._tiles) * self._tiles.itemsize // TILE_BYTES

    def cut(self, tile_tokens: int, blocks: int, long_tokens: float) -> None:
        """Into long runs and tiles. Tiles are split by their share of the keys, into at most `blocks` places."""
        reach = max(window or 1 << 31 for window in self._format.windows)
        tiles, row = [], 0
        for span, table in zip(self.spans, self._tables, strict=True):
            past, length, first, end = span.past, span.sequence.length, span.first, span.end
            shift, real, rest = row - past, range(max(past, first), min(length, end)), [range(past, length)]
            if len(real) >= long_tokens:
                self.long_runs.append(LongRun(slice(real.start + shift, real.stop + shift), range(first, real.start)))
                rest = [range(past, real.start), range(real.stop, length)]
            for slots in rest:
                for slot in slots[::tile_tokens]:
                    tokens = min(tile_tokens, slots.stop - slot)
                    keys = max(0, min(reach, min(end, slot + tokens) - first))
                    tiles.append((keys, (slot + shift, tokens, slot, table, first, end, past)))
            row += length - past
        all_keys, place = max(1, sum(keys for keys, _ in tiles)), 0
        for keys, tile in sorted(tiles, reverse=True):  # the longest start first
            splits = max(1, min(keys * blocks // all_keys, keys // FEWEST_SPLIT_KEYS, MOST_SPLITS))
            for split in range(splits):
                self._tiles.extend((*tile, split, splits, place))
            place += splits if splits > 1 else 0

    def pack(self, offsets: Offsets, mix: bytes = b"") -> bytes:
        """Rows that only fill the capacity get no slot."""
        filler = _FILLER * ((offsets.tiles - _HEADER_BYTES) // TOKEN_BYTES - self.rows)
        spare_tiles = bytes(offsets.mix - offsets.tiles - self.tile_count * TILE_BYTES)
        header = array("i", (self.tile_count, 0, 0, 0))
        tables = (span.sequence.addresses for span in self.spans)
        return b"".join([header, self._tokens, filler, self._tiles, spare_tiles, mix, *tables])
