"""Packs a step into the bytes that kernels read: tokens, query tiles, recurrent states, adapters and page table."""

import functools
import itertools
from array import array
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from typing import NamedTuple

from hf_exq.engine.step.pages import LayerPlace, PageFormat, Sequence
from hf_exq.ops.attention.paged import TOKEN_BYTES, Tokens
from hf_exq.ops.launch.shapes import MOST_SPLITS
from hf_exq.ops.linear import lora
from hf_exq.ops.recurrence import States

FEWEST_SPLIT_KEYS = 128
TILE_BYTES, STATE_BYTES = 48, 24  # the sizes of abi.QueryTile and abi.StateToken
_HEADER_BYTES = 16  # The header holds the number of query tiles.
_FILLER = array("i", (0, -1, 0, 0))
_PADDING, _NO_INDEX = 1 << 32, (1 << 32) - 1  # flags in the last word of an abi.StateToken


class Segment(NamedTuple):
    """A sequence's new tokens in a step. They take its last slots."""

    sequence: Sequence  # It already has room for the new tokens.
    positions: Items[int]  # each token's position for RoPE
    first: int  # Slots outside [first, end) are padding. They are stored, but nothing attends to them.
    end: int
    adapters: tuple[int, ...] = ()  # indices into the adapter table
    spatial: Items[Items[int]] = ()  # each token's height and width for RoPE; empty if both equal its position
    images: Items[range] = ()  # sorted ranges of slots whose tokens attend to each other

    @property
    def past(self) -> int:
        return self.sequence.length - len(self.positions)

    @property
    def decodes(self) -> bool:
        return len(self.positions) == 1 and not self.spatial and self.first < self.sequence.length <= self.end


class LongRun(NamedTuple):
    """Tokens of one segment that are numerous enough to go to torch's attention kernels."""

    rows: slice
    past: range  # the slots before them that are not padding


def rows_outside(runs: Iterable[LongRun], count: int) -> list[slice]:
    """Returns the stretches of a step's `count` rows that lie before, between and after the runs."""
    edges = [0, *(edge for run in runs for edge in (run.rows.start, run.rows.stop)), count]
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


class Offsets(NamedTuple):
    """The byte offsets of a packed batch's sections. They depend only on capacities, so a graph can bake them in."""

    tiles: int
    spatial: int
    states: int
    segments: int
    mix: int
    table: int

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(rows: int, tiles: int, mix_bands: int, is_spatial: bool = False, has_states: bool = False) -> "Offsets":
        sizes = (
            _HEADER_BYTES + rows * TOKEN_BYTES,
            tiles * TILE_BYTES,
            is_spatial * rows * 8,
            has_states * rows * STATE_BYTES,
            has_states * (rows + 1) * 8,
            lora.mix_bytes(rows, mix_bands) if mix_bands else 0,
        )
        return Offsets(*itertools.accumulate(sizes))

    def tokens(self, address: int, frequencies: int, rope_scale: float) -> Tokens:
        spatial = address + self.spatial if self.spatial < self.states else 0
        return Tokens(address + _HEADER_BYTES, frequencies, rope_scale, address, address + self.tiles, spatial)

    def states_at(self, address: int) -> States:
        return States(address + self.states, address + self.segments)


class Batch:
    def __init__(self, segments: Items[Segment], format: PageFormat, partition: int = 0) -> None:
        self.segments, self._format, self.partition = segments, format, partition
        self.rows, self._tokens, self._tables = 0, array("i"), []
        table, groups = 0, len(format.windows)
        for sequence, positions, first, _, _, _, _ in segments:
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
        self.is_spatial = any(segment.spatial for segment in segments)
        self.long_runs: list[LongRun] = []
        self._tiles = array("i")

    def adapter_runs(self, last_only: bool = False) -> lora.Runs:
        """Returns the ranges of rows that use each adapter. With `last_only`, each segment counts as one row."""
        runs, row = [], 0
        for segment in self.segments:
            rows = range(row, row := row + (1 if last_only else len(segment.positions)))
            runs += [(adapter, rows) for adapter in segment.adapters]
        return lora.joined(runs)

    @property
    def tile_count(self) -> int:
        return len(self._tiles) * self._tiles.itemsize // TILE_BYTES

    def cut(self, tile_tokens: int, places: int, long_tokens: float) -> None:
        """Cuts the queries into long runs and tiles. Tiles with many keys are split, into `places` parts in all."""
        reach = max(window or 1 << 31 for window in self._format.windows)
        tiles, row = [], 0
        for segment, table in zip(self.segments, self._tables, strict=True):
            past, length, first, end = segment.past, segment.sequence.length, segment.first, segment.end
            shift, real = row - past, range(max(past, first), min(length, end))
            runs = list(_around_images(range(past, length), segment.images))
            if len(real) >= long_tokens:  # Tiles then redo the images, which torch's causal kernels get wrong.
                self.long_runs.append(LongRun(slice(real.start + shift, real.stop + shift), range(first, real.start)))
                runs = [(range(past, real.start), 0), (range(real.stop, length), 0), *(run for run in runs if run[1])]
            for slots, image_end in runs:
                for slot in slots[::tile_tokens]:
                    tokens = min(tile_tokens, slots.stop - slot)
                    keys = max(0, min(reach, min(end, max(image_end, slot + tokens)) - first))
                    tiles.append((keys, (slot + shift, tokens, slot, table, first, end, past), image_end))
            row += length - past
        shape = next(place.shape for place in self._format.layers if isinstance(place, LayerPlace))
        own_rule = getattr(shape, "split_count", None)  # A `TokenShape` may have one.
        all_keys, place = max(1, sum(keys for keys, _, _ in tiles)), 0
        for keys, tile, image_end in sorted(tiles, reverse=True):  # The tiles with the most keys start first.
            if own_rule:
                splits = own_rule(keys, tile[1], keys / all_keys, places)
            else:
                splits = max(1, min(keys * places // all_keys, keys // FEWEST_SPLIT_KEYS, MOST_SPLITS))
            words = array("i", (*tile, 0, splits, place, image_end, 0))
            if splits > 1:
                words *= splits
                words[len(tile) :: TILE_BYTES // 4] = array("i", range(splits))
                place += splits
            self._tiles += words

    def offsets(self, rows: int, tiles: int, mix_bands: int = 0) -> Offsets:
        return Offsets.of(rows, tiles, mix_bands, self.is_spatial, self._format.state_bytes > 0)

    def pack(self, offsets: Offsets, mix: bytes = b"") -> bytes:
        """Returns the batch's bytes. Rows that only pad it to the capacity get slot -1."""
        spare_rows = (offsets.tiles - _HEADER_BYTES) // TOKEN_BYTES - self.rows
        spare_tiles = bytes(offsets.spatial - offsets.tiles - self.tile_count * TILE_BYTES)
        sections = [array("i", (self.tile_count, 0, 0, 0)), self._tokens, _FILLER * spare_rows, self._tiles]
        more = [spare_tiles, *([self._pack_spatial(), bytes(8 * spare_rows)] if self.is_spatial else ())]
        if self._format.state_bytes:
            more += [self._pack_states(spare_rows), self._pack_segments().ljust(offsets.mix - offsets.segments, b"\0")]
        return b"".join([*sections, *more, mix, *(segment.sequence.addresses for segment in self.segments)])

    def _pack_spatial(self) -> bytes:
        pairs = (segment.spatial or zip(segment.positions, segment.positions, strict=True) for segment in self.segments)
        return array("i", itertools.chain.from_iterable(itertools.chain.from_iterable(pairs))).tobytes()

    def _pack_states(self, spare_rows: int) -> bytes:
        words = array("Q")
        for segment in self.segments:
            sequence, past, count = segment.sequence, segment.past, len(segment.positions)
            earlier = dict(sequence.states)[past][self.partition].address if past > sequence.start else 0
            own = array("Q", (earlier, 0, 0)) * count
            own[2::3] = array("Q", range(count))
            for length, pages in sequence.states:
                if length > past:
                    own[3 * (length - past) - 2] = pages[self.partition].address
            for index in (*range(min(count, segment.first - past)), *range(max(0, segment.end - past), count)):
                own[3 * index + 2] |= _PADDING
            words += own
        return (words + array("Q", (0, 0, _NO_INDEX)) * spare_rows).tobytes()

    def _pack_segments(self) -> bytes:
        words, row = array("i", (len(self.segments),)), 0
        for segment in self.segments:
            words.extend((row, len(segment.positions)))
            row += len(segment.positions)
        return words.tobytes()


def _around_images(slots: range, images: Items[range]) -> Iterator[tuple[range, int]]:
    """Splits the slots at each image. Yields each range with its image's end, or with 0 for text."""
    start = slots.start
    for image in images:
        yield range(start, image.start), 0
        yield image, (start := image.stop)
    yield range(start, slots.stop), 0
