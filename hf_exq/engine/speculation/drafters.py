"""Drafters propose the next tokens, which one step then verifies together. They also judge how many drafts pay.

That is judged from the call's own text and the model's shape, never from timings, so results are repeatable.
"""

import abc
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Items
from typing import NamedTuple, Self

import numpy as np
import torch

from hf_exq.engine.runtime.runner import StepModel
from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops.launch.backend import Library

MAX_DRAFTS = 7  # With the token before them, they fill the narrowest matmul.
MOST_ROWS = 32  # Several sequences share these with their drafts. A step of 32 rows takes a tenth longer than of 16.
STATES_BYTES = 1 << 30  # A delta net keeps one state for each draft, up to this many bytes for a sequence.


class Costs(NamedTuple):
    """The extra cost of speculating, in units of one plain step, as measured on an H100 or on two cores."""

    check: float = 0.35  # Verifying needs other attention kernels, and makes the device wait for the host.
    draft: float = 0.01  # for each row of a step
    most: int = MAX_DRAFTS  # drafts for one sequence
    round: float = 0.0  # for a step of the drafter, which gives each sequence one more draft

    @classmethod
    def of(cls, model: StepModel, most: int = MAX_DRAFTS) -> "Costs":
        is_cpu = model.decoder.kernels.limits.is_cpu  # Its arithmetic soon takes longer than reading the weights.
        costs = cls(0.05, 0.2, most) if is_cpu else cls(most=most)
        if any(hasattr(block.feed_forward, "experts") for block in model.decoder.blocks):
            # Each token reads its own experts, and some of those may have to cross the bus.
            costs = costs._replace(draft=0.6 if is_cpu or model.decoder.expert_caches else 0.25)
        if state_bytes := model.format.state_bytes:
            costs = costs._replace(draft=costs.draft + 0.02, most=min(most, max(1, STATES_BYTES // state_bytes)))
        return costs

    def best_counts(self, chances: Items[Iterable[float]], rooms: Items[float]) -> list[int]:
        """Returns the drafts for each sequence that give the best rate. A chance assumes that earlier drafts hold."""
        offers, sequences = [], len(rooms)
        for index, own in enumerate(chances):
            if not own:
                continue
            reached = 1.0
            for count, chance in zip(range(1, int(min(self.most, rooms[index])) + 1), own, strict=False):
                if (reached := reached * chance) <= self.draft:
                    break
                offers.append((-reached, count, index))
        if not offers:
            return [0] * sequences
        offers.sort()
        plain = 1 + (sequences - 1) * self.draft
        best, best_rate, tokens, rounds = 0, sequences / plain, float(sequences), 0
        for taken, (loss, count, _) in enumerate(offers if sequences == 1 else offers[: MOST_ROWS - sequences], 1):
            tokens, rounds = tokens - loss, count if count > rounds else rounds
            if (rate := tokens / (plain + self.check + taken * self.draft + rounds * self.round)) > best_rate:
                best, best_rate = taken, rate
        counts = [0] * sequences
        for _, count, index in offers[:best]:
            counts[index] = count
        return counts


def reclaim(sequence: Sequence, format: PageFormat) -> None:
    """Lets a sequence append to its last page again, without a copy. Only its own wrong drafts may lie beyond it."""
    for page in sequence.pages[sequence.length // format.page_tokens * len(format.windows) :]:
        if page:
            page.claimed = sequence.length


class AcceptanceRate:
    """A moving average of how often drafts were right, which starts from a prior."""

    def __init__(self, chance: float, memory: int) -> None:
        self.chance, self._weight, self._memory = chance, 4, memory

    def count(self, came_true: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.chance += (came_true - self.chance) / self._weight


class Drafter(abc.ABC):
    """Proposes tokens for one sequence. A wrong draft costs only time."""

    reads_hidden = False

    def __init__(self, kernels: Library, costs: Costs, tokens: list[int]) -> None:
        self.kernels, self.costs = kernels, costs
        self.tokens: list[int] = np.maximum(np.array(tokens, np.int32), 0).tolist()  # The padding token may be -1.

    def observe(self, token: int) -> None:
        self.tokens.append(token)

    def catch_up(self, tokens: Items[int]) -> None:
        """Observes those of a sequence's tokens that are new."""
        for token in tokens[len(self.tokens) :]:
            self.observe(token)

    def observe_hidden(self, hidden: torch.Tensor) -> None:  # noqa: B027
        """Takes the model's final hidden states for its next tokens. Only a drafter that `reads_hidden` uses them."""

    @abc.abstractmethod
    def chances(self, has_unseen: bool) -> Iterable[float]:
        """Returns each draft's odds in turn. With `has_unseen`, they follow a token that is still on the device."""

    def is_due(self) -> bool:
        """Whether it should draft a token although that does not pay, to learn if its odds have changed."""
        return False

    def count(self, has_unseen: bool, room: float) -> int:
        """Returns how many drafts would pay if its sequence runs alone."""
        return draft_counts([self], has_unseen, [room])[0]

    @classmethod
    @abc.abstractmethod
    def draft(cls, drafters: Items[Self], unseen: torch.Tensor | None, counts: Items[int]) -> torch.Tensor:
        """Returns each drafter's drafts, one after another. Only a lone drafter can have an `unseen` last token."""

    def _upload(self, tokens: Iterable[int]) -> torch.Tensor:
        return self.kernels.upload(array("q", tokens).tobytes()).view(torch.int64)


def draft_counts(drafters: Items[Drafter], has_unseen: bool, rooms: Items[float]) -> list[int]:
    """Returns how many drafts would pay for each of the sequences of one step. Their drafters are of one kind."""
    counts = drafters[0].costs.best_counts([each.chances(has_unseen) for each in drafters], rooms)
    return [
        count or int(room >= 1 and each.is_due()) for each, count, room in zip(drafters, counts, rooms, strict=True)
    ]


NewDrafter = Callable[[list[int]], Drafter]  # Makes a drafter for a sequence, given its tokens so far.

# How often a repeat goes on, in code and prose, once it has lasted 0, 1, 2 to 3, 4 to 7, 8 to 15, and more tokens.
_BELIEFS = (0.1, 0.3, 0.4, 0.65, 0.8, 0.95)
_LONGEST_MATCH = 1 << len(_BELIEFS) - 2
_MOST_MISSES = 3
_MOST_OBSERVED = 64  # A lookup that lags by more tokens skips to the last of them, as each may cost a search.


def _as_text(tokens: Items[int]) -> str:
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


class PromptLookup(Drafter):
    """Finds the text's last tokens earlier in the text, and drafts what followed them there."""

    def __init__(self, kernels: Library, costs: Costs, tokens: list[int]) -> None:
        super().__init__(kernels, costs, tokens)
        self._text = _as_text(self.tokens)  # str.rfind needs no index, and is quick enough.
        self._odds = [AcceptanceRate(belief, 64) for belief in _BELIEFS]
        self._source: int | None = None  # the position from which the next token is expected to be copied
        self._run = self._misses = 0
        self._search()

    def _odds_after(self, run: int) -> AcceptanceRate:
        return self._odds[min(run, _LONGEST_MATCH).bit_length()]

    def _search(self) -> None:
        text, length, end = self._text, 2, len(self._text) - 1
        while length <= min(_LONGEST_MATCH, end) and (at := text.rfind(text[-length:], 0, end)) >= 0:
            self._source, self._run, self._misses = at + length, length, 0
            length, end = 2 * length, at + length

    def observe(self, token: int) -> None:
        super().observe(token)
        self._text += chr(token)
        if self._source is not None:
            is_right = self.tokens[self._source] == token
            self._odds_after(self._run).count(is_right)
            self._run, self._misses = (self._run + 1, 0) if is_right else (0, self._misses + 1)
            self._source = self._source + 1 if self._misses <= _MOST_MISSES else None  # An edit may replace a few.
        if not self._run:
            self._search()

    def catch_up(self, tokens: Items[int]) -> None:
        if skipped := tokens[len(self.tokens) : -_MOST_OBSERVED]:
            self.tokens += skipped
            self._text += _as_text(skipped)
            self._source, self._run = None, 0
        super().catch_up(tokens)

    def chances(self, has_unseen: bool) -> Iterable[float]:
        return () if self._source is None else self._chances(has_unseen)

    def _chances(self, has_unseen: bool) -> Iterator[float]:
        chances = (self._odds_after(run).chance for run in itertools.count(self._run))
        yield next(chances) * (next(chances) if has_unseen else 1)
        yield from chances

    def _following(self, skipped: int, count: int) -> Iterable[int]:
        start = self._source or 0
        following = itertools.cycle(self.tokens[start : start + skipped + count])  # A repeat may overlap itself.
        return itertools.islice(following, skipped, skipped + count)

    @classmethod
    def draft(cls, drafters: Items[Self], unseen: torch.Tensor | None, counts: Items[int]) -> torch.Tensor:
        parts = [each._following(int(unseen is not None), count) for each, count in zip(drafters, counts, strict=True)]
        return drafters[0]._upload(itertools.chain(*parts))
