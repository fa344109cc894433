"""Sequences that were computed before, found by their tokens.

They are sorted by their tokens' bytes, so the one that shares the most with a prompt is next to it, and no hash can
collide. Entries share pages by reference, so a common prefix lives until the last of them is evicted.
"""

import bisect
from array import array
from typing import NamedTuple

import numpy as np

from hf_exq.engine.pages import PageFormat, Sequence

MAX_ENTRIES = 4096
_TOKEN_BYTES = 4


def key_of(adapter: int, tokens: array) -> bytes:
    """The adapter is its first word, so no two adapters share anything."""
    return adapter.to_bytes(_TOKEN_BYTES) + tokens.tobytes()


def shared_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // _TOKEN_BYTES
    differs = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return max(0, (int(differs.argmax()) if differs.any() else count) - 1)


class _Entry(NamedTuple):
    sequence: Sequence
    can_be_cut: bool  # not with a recurrent state, or once a window has dropped pages


class Match(NamedTuple):
    sequence: Sequence
    shared: int  # with any entry, which is more if that one cannot be cut


class PrefixCache:
    def __init__(self, format: PageFormat) -> None:
        self._format = format
        self._entries: dict[bytes, _Entry] = {}  # the most recently used last
        self._sorted: list[bytes] = []

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: bytes) -> Match:
        """The longest sequence at hand that starts the key's tokens."""
        best, length, most_shared = None, 0, 0
        while len(key) > _TOKEN_BYTES * (1 + length):
            place, shared = bisect.bisect_right(self._sorted, key), 0
            for neighbour in reversed(self._sorted[max(0, place - 1) : place + 1]):
                entry, shared = self._entries[neighbour], shared_tokens(neighbour, key)
                most_shared = max(most_shared, shared)
                if shared > length and (entry.can_be_cut or shared == entry.sequence.length):
                    best, length = neighbour, shared
            # Any other entry that is a prefix of the key is one of the entry before it too.
            key = key[: _TOKEN_BYTES * (1 + shared)] if place and len(key) > _TOKEN_BYTES * (1 + shared) else b""
        if best is None:
            return Match(Sequence(), most_shared)
        sequence, _ = self._entries[best] = self._entries.pop(best)
        return Match(sequence if sequence.length == length else sequence.truncated(self._format, length), most_shared)

    def add(self, key: bytes, sequence: Sequence, can_be_cut: bool) -> None:
        """The key may have more tokens than the sequence."""
        key = key[: _TOKEN_BYTES * (1 + sequence.length)]
        place = bisect.bisect_right(self._sorted, key)
        if place and (key == (before := self._sorted[place - 1]) or (can_be_cut and key.startswith(before))):
            self._remove(before)
        bisect.insort(self._sorted, key)
        self._entries[key] = _Entry(sequence, can_be_cut)
        if len(self._entries) > MAX_ENTRIES:
            self.evict()

    def evict(self) -> bool:
        """Drops the entry that was used longest ago, if there is any."""
        if not self._entries:
            return False
        self._remove(next(iter(self._entries)))
        return True

    def clear(self) -> None:
        self._entries.clear()
        self._sorted.clear()

    def _remove(self, key: bytes) -> None:
        del self._entries[key], self._sorted[bisect.bisect_left(self._sorted, key)]
