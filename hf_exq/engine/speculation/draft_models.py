"""Drafters that are models on the engine. They draft greedily, and the host never waits for them."""

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from typing import Any, NamedTuple, Self

import torch

from hf_exq.engine.model.outer import OuterLayers
from hf_exq.engine.runtime.binding import BoundModel
from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.runtime.state import uses_engine
from hf_exq.engine.speculation.drafters import AcceptanceRate, Costs, Drafter, NewDrafter, reclaim
from hf_exq.engine.speculation.prediction_layer import PredictionLayer, prediction_layer, prediction_tensors
from hf_exq.engine.step.batch import Segment
from hf_exq.engine.step.pages import Sequence
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import long_runs
from hf_exq.ops.attention.paged import UNQUANTIZED

LEAST_COST = 0.04  # A draft's step costs at least this share of the model's, as the host has to launch it.
FIRST_PAUSE, LONGEST_PAUSE = 16, 256  # tokens to wait before retrying a drafter that does not pay


def _bytes_read(*modules: Any) -> float:
    """Estimates the weight bytes that one step reads. Embeddings do not count, and experts count for a tenth."""
    named = [each for module in modules for each in module.named_parameters() if "embed" not in each[0]]
    return sum(each.nbytes * (0.1 if ".experts." in name else 1) for name, each in named)


class DraftModel(NamedTuple):
    """A draft model and its runner, which the drafters of any number of sequences share."""

    bound: BoundModel
    runner: Runner
    outer: OuterLayers  # It embeds the tokens.
    logits: Any  # It gives the logits for hidden states.
    costs: Costs

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, body: Any, outer: OuterLayers, head: Any, target: OuterLayers, device: torch.device, costs: Costs
    ) -> Iterator["DraftModel"]:
        """Drafts use the embedding and the head of `outer`, unless a cheaper `head` is given."""
        bound = BoundModel(body, UNQUANTIZED, lambda layers: layers.choose(1))
        if bound.kernels.device != device:
            raise Unsupported("the draft model is on another device")
        bound.confirm()
        share = _bytes_read(body, head or outer.head) / _bytes_read(target.body, target.head)
        with bound.steady_runner() as runner:
            yield cls(bound, runner, outer, head or outer.logits, costs._replace(round=max(LEAST_COST, share)))

    def step(
        self, sequences: Items[Sequence], counts: Items[int], embedded: torch.Tensor
    ) -> tuple[Any, list[Sequence]]:
        """Returns each sequence's last hidden state, which is valid until the next step, and the longer sequences."""
        format, adapters = self.bound.format, self.bound.adapters.ids[0]
        grown = [each.grown(format, count) for each, count in zip(sequences, counts, strict=True)]
        segments = [
            Segment(each, range(each.length - count, each.length), 0, each.length, adapters)
            for each, count in zip(grown, counts, strict=True)
        ]
        hidden = self.runner.step(self.bound.step_model, segments, embedded, len(embedded) > len(segments))
        if format.state_bytes or any(format.windows):
            grown = [each.trimmed(format, format.window_starts(each.length)) for each in grown]
        return hidden, grown

    def read(
        self, sequences: Items[Sequence], counts: Items[int], embedded: torch.Tensor
    ) -> tuple[Any, list[Sequence]]:
        """Does what `step` does, for any number of tokens."""
        if len(embedded) <= long_runs.CHUNK_TOKENS:
            return self.step(sequences, counts, embedded)
        last, grown = [], []
        for sequence, own in zip(sequences, embedded.split(list(counts)), strict=True):
            for chunk in own.split(long_runs.CHUNK_TOKENS):
                hidden, (sequence,) = self.step([sequence], [len(chunk)], chunk)
            last.append(hidden.clone())
            grown.append(sequence)
        return torch.cat(last), grown


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, tokens: list[int]) -> None:
        super().__init__(model.bound.kernels, model.costs, tokens)
        self._model, self._acceptance = model, AcceptanceRate(0.8, 32)
        self._sequences = [Sequence()]  # The first has only real tokens. One more follows each draft but the last.
        self._kept = 0  # the index of the sequence to go on from
        self._drafted: torch.Tensor | None = None
        self._drafted_from, self._pause = len(tokens), FIRST_PAUSE

    def chances(self, has_unseen: bool) -> Iterable[float]:
        return itertools.repeat(self._acceptance.chance)

    def is_due(self) -> bool:
        return len(self.tokens) >= self._drafted_from + self._pause

    def observe(self, token: int) -> None:
        super().observe(token)
        if self._drafted is not None and (place := len(self.tokens) - 1 - self._drafted_from) >= 0:
            if not place:
                self._expected = self._drafted.tolist()
            self._acceptance.count(is_right := self._expected[place] == token)
            if is_right:
                self._keep(place)
            if not is_right or place + 1 == len(self._expected):
                self._drafted = None

    def _begin(self, has_unseen: bool, count: int) -> Sequence:
        """Notes the start of a draft, and returns the sequence that it extends."""
        self._drafted_from = len(self.tokens) + has_unseen
        pays = self.costs.best_counts([self.chances(has_unseen)], [count])[0]
        self._pause = FIRST_PAUSE if pays else min(2 * self._pause, LONGEST_PAUSE)
        self._sequences, self._kept = [self._sequences[self._kept]], 0
        reclaim(self._sequences[0], self._model.bound.format)
        return self._sequences[0]

    @classmethod
    def draft(cls, drafters: Items[Self], unseen: torch.Tensor | None, counts: Items[int]) -> torch.Tensor:
        """Each step of the draft model gives every drafter that wants one its next draft."""
        # Those with the most drafts come first, so that each step takes the first rows of the last one.
        order = sorted(range(len(counts)), key=lambda index: -counts[index])
        ranked, first = [drafters[index] for index in order], drafters[0]
        sequences = [drafters[index]._begin(unseen is not None, counts[index]) for index in order]
        lacking = [each._lacking() for each in ranked]
        known = [each.tokens[each._drafted_from - count :] for each, count in zip(ranked, lacking, strict=True)]
        tokens = [first._upload(itertools.chain(*known))] if any(known) else []
        tokens += [] if unseen is None else [unseen]
        inputs = first._inputs(torch.cat(tokens) if len(tokens) > 1 else tokens[0], cls._read_hidden(ranked, lacking))
        (hidden, sequences), rounds = first._model.read(sequences, lacking, inputs), list[torch.Tensor]()
        for each in ranked:
            each._sequences = []
        while True:
            for each, sequence in zip(ranked, sequences, strict=False):
                each._sequences.append(sequence)
            rounds.append(first._model.logits(hidden[None, :, : first._model.bound.decoder.hidden_size])[0].argmax(-1))
            if not (rows := sum(count > len(rounds) for count in counts)):
                break
            inputs = first._inputs(rounds[-1][:rows], hidden[:rows])
            hidden, sequences = first._model.step(sequences[:rows], [1] * rows, inputs)
        drafts = torch.cat(rounds)
        if len(counts) > 1:
            starts = list(itertools.accumulate(map(len, rounds), initial=0))
            places = [start + order.index(index) for index, count in enumerate(counts) for start in starts[:count]]
            drafts = drafts.index_select(0, first._upload(places))
        for each, own in zip(drafters, drafts.split(list(counts)), strict=True):
            each._drafted = own
        return drafts

    @abc.abstractmethod
    def _lacking(self) -> int:
        """Returns how many of the last tokens the drafter's sequence must take before the first draft."""

    @classmethod
    def _read_hidden(cls, drafters: Items[Self], counts: Items[int]) -> Any:
        """Returns the model's hidden states before those tokens, if the drafter reads any."""

    def _inputs(self, tokens: torch.Tensor, hidden: Any) -> torch.Tensor:
        return self._model.outer.embed(tokens[None])[0]

    def _keep(self, place: int) -> None:
        """Called when the draft at that index turned out right."""


class SmallModelDrafter(ModelDrafter):
    """Drafts with a smaller model that has the same vocabulary."""

    def _lacking(self) -> int:
        return self._drafted_from - self._sequences[0].length

    def _keep(self, place: int) -> None:
        self._kept = place  # That sequence stops one token short, so the next step has an input.


class PredictionLayerDrafter(ModelDrafter):
    """Drafts with the model's multi-token prediction layer, from a hidden state and the token that follows it.

    The layer attends only to the tokens whose hidden states it was given, which need not start at the first.
    """

    reads_hidden = True

    def __init__(self, model: DraftModel, layer: PredictionLayer, reach: float, tokens: list[int]) -> None:
        """While it does not draft, it may drop all but the last `reach` hidden states."""
        super().__init__(model, tokens)
        self._join, self._reach = layer.join, reach
        self._hidden, self._rows = list[torch.Tensor](), 0

    def observe_hidden(self, hidden: torch.Tensor) -> None:
        self._hidden.append(hidden)
        self._rows += hidden.shape[0]
        while self._rows - self._hidden[0].shape[0] >= self._reach:
            self._rows -= self._hidden.pop(0).shape[0]

    def chances(self, has_unseen: bool) -> Iterable[float]:
        return super().chances(has_unseen) if self._hidden else ()

    def is_due(self) -> bool:
        return bool(self._hidden) and super().is_due()

    def _lacking(self) -> int:
        return min(self._rows, self._drafted_from)  # A prompt may have no token ids.

    @classmethod
    def _read_hidden(cls, drafters: Items[Self], counts: Items[int]) -> torch.Tensor:
        parts = []
        for each, count in zip(drafters, counts, strict=True):
            parts += each._hidden if count == each._rows else [torch.cat(each._hidden)[-count:]]
            each._hidden, each._rows = [], 0
        return torch.cat(parts)

    def _inputs(self, tokens: torch.Tensor, hidden: Any) -> torch.Tensor:
        return self._join(super()._inputs(tokens, hidden), hidden)


@contextlib.contextmanager
def prediction_layer_drafters(
    model: Any, outer: OuterLayers, device: torch.device, costs: Costs, reach: float = math.inf
) -> Iterator[NewDrafter]:
    if not (tensors := prediction_tensors(model)):
        raise Unsupported("the engine has no description of this model's prediction layer")
    layer = prediction_layer(tensors, outer)
    with DraftModel.of(layer.body, outer, layer.head, outer, device, costs) as shared:
        yield functools.partial(PredictionLayerDrafter, shared, layer, reach)


@contextlib.contextmanager
def small_model_drafters(draft: Any, target: OuterLayers, device: torch.device, costs: Costs) -> Iterator[NewDrafter]:
    if not uses_engine(draft):
        raise Unsupported("the draft model was not loaded with ExqConfig()")
    if (outer := OuterLayers(draft)).body.config.vocab_size != target.body.config.vocab_size:
        raise Unsupported("the draft model has another vocabulary")
    with DraftModel.of(outer.body, outer, None, target, device, costs) as shared:
        yield functools.partial(SmallModelDrafter, shared)
