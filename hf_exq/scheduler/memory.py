"""How much memory the scheduler's sequences hold, and how much they may."""

import bisect
import weakref

from hf_exq.engine.model.decoder import Decoder
from hf_exq.engine.step.pages import Page, PageFormat, Sequence
from hf_exq.ops.launch import lending
from hf_exq.ops.layout import ceil_div

FREE_SHARE = 0.85  # The KV cache's default share of free memory. The rest is for activations, logits and generate().
SPARE_BYTES = 1 << 30
MOST_TOKENS = 1 << 30


def free_bytes(decoder: Decoder) -> int:
    """Returns the free memory of the fullest device, as if it had to hold every page. Lent memory is free."""
    rooms = [(kernels, lending.room(kernels.device, decoder.expert_caches)) for kernels in decoder.partition_kernels]
    return min(kernels.free_bytes() if room is None else room for kernels, room in rooms)


def default_budget(decoder: Decoder) -> int:
    free = free_bytes(decoder)
    if decoder.kernels.limits.is_cpu:
        return free // 4  # Finished sequences fill any budget, and other programs need the host's memory too.
    if decoder.expert_caches:
        return free // 2  # Finished sequences fill any budget, and would leave no room for the experts' cache.
    return int(max(free * FREE_SHARE - SPARE_BYTES, free / 2))


class KvBudget:
    """Counts the KV cache's memory. A page counts once while anything refers to it, however many share it."""

    def __init__(self, format: PageFormat, step_tokens: int) -> None:
        self._format, self._step_tokens = format, step_tokens
        self._pages: list[weakref.WeakSet[Page]] = [weakref.WeakSet() for _ in format.windows]
        self.page_bytes = sum(format.page_bytes)  # one page of every group
        self.state_bytes = format.state_bytes

    @property
    def used(self) -> int:
        """The bytes of the pages in use, without recurrent states."""
        return sum(len(pages) * size for pages, size in zip(self._pages, self._format.page_bytes, strict=True))

    def cost(self, length: int, count: int) -> int:
        """Returns the bytes of the new pages that `count` more tokens need."""
        size = self._format.page_tokens
        return (ceil_div(length + count, size) - ceil_div(length, size)) * self.page_bytes

    def peak(self, length: int, computed: int = 0) -> int:
        """Returns the most memory that a sequence adds while it grows from `computed` tokens to `length`."""
        format, total = self._format, 2 * self.state_bytes  # A step reads one state and writes another.
        for window, page_bytes in zip(format.windows, format.page_bytes, strict=True):
            held = min(length - computed, (window or length) + self._step_tokens)
            total += (ceil_div(held, format.page_tokens) + 1) * page_bytes
        return total

    def longest(self, budget: int) -> int:
        return max(0, bisect.bisect_right(range(MOST_TOKENS), budget, key=self.peak) - 1)

    def grown(self, sequence: Sequence, count: int, are_drafts: bool = False) -> Sequence:
        longer = sequence.grown(self._format, count, states_from=sequence.length + (1 if are_drafts else count))
        if longer.pages is not sequence.pages:
            groups = len(self._pages)
            for at in range(sequence.length // self._format.page_tokens * groups, len(longer.pages)):
                if page := longer.pages[at]:
                    self._pages[at % groups].add(page)
        return longer

    def can_be_cut(self, length: int) -> bool:
        """Whether a sequence of that length still holds everything that a prefix of it needs."""
        return not self.state_bytes and max(self._format.window_starts(length), default=0) < self._format.page_tokens
