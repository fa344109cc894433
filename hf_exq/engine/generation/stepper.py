"""Runs the model for the sampling loop, one token ahead of it.

The caller's own code may change the model between two tokens. The step that was started is then dropped, and the
remaining steps go through the model's own forward.
"""

from typing import NamedTuple

import torch

from hf_exq.engine.calls.call import Call
from hf_exq.engine.calls.history import History
from hf_exq.engine.generation import lookahead
from hf_exq.engine.generation.request import Request, has_callers_code
from hf_exq.engine.model.outer import OuterLayers
from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.speculation.drafters import Drafter
from hf_exq.engine.speculation.speculator import Speculator
from hf_exq.nn.stock import Unsupported


def runs_callers_code(request: Request, outer: OuterLayers) -> bool:
    return outer.are_watched or has_callers_code([*request.processors, *request.criteria, request.streamer])


class _Step(NamedTuple):
    """A step that is running on the side stream."""

    hidden: torch.Tensor
    history: History
    has_drafts: bool = False


class Stepper:
    """Between `start` and `next_logits`, the layers run beside whatever the caller does on the current stream."""

    def __init__(
        self, outer: OuterLayers, call: Call, runner: Runner, request: Request, drafter: Drafter | None
    ) -> None:
        self._outer, self._call, self._runner, self._request = outer, call, runner, request
        self.speculator = Speculator(drafter, outer) if drafter else None
        self._history = call.cache.read()
        self._in_cache = self._history if outer.must_call_model else None  # what the caller's cache should hold
        self._length = self._history.length  # The history's columns after this one are unconfirmed drafts.
        restarts = not (outer.is_wrapped or outer.must_call_model)
        self._restart_length = outer.family.restart_length(outer.body.config) if restarts else torch.inf
        self._has_changed = call.change_detector(outer.body) if runs_callers_code(request, outer) else lambda: False
        self._has_fallen_back = False
        self._step: _Step | None = None

    @property
    def _calls_model(self) -> bool:
        """Whether each step goes through the model's own forward, which then keeps the caller's cache up to date."""
        return self._has_fallen_back or self._outer.must_call_model

    def prefill(self, prompt: list[torch.Tensor]) -> torch.Tensor:
        """Returns logits of shape [rows, 1, vocabulary]. It empties `prompt`, so that the embeddings can be freed."""
        embedded = prompt.pop()
        reader = self.speculator.drafter if self.speculator and self.speculator.drafter.reads_hidden else None
        for chunk in embedded.split(self._request.config.prefill_chunk_size or embedded.shape[1], dim=1):
            (hidden,), self._history = self._call.run(
                self._runner, self._history, chunk, last_only=reader is None, with_streams=True
            )
            logits = self._outer.logits(hidden[:, -1:])
            if reader:
                reader.observe_hidden(hidden[0])
        self._length = self._history.length
        self.update_returned_cache()
        return logits

    def start(self, sequences: torch.Tensor, tokens: torch.Tensor, room: float, are_observed: bool) -> None:
        """Starts the step for `tokens`, with at most `room` drafts. If `are_observed`, the drafter has them."""
        if self._has_fallen_back:
            return
        self._drop_drafts()
        call, runner, length = self._call, self._runner, self._length
        tokens = tokens.to(runner.kernels.device)
        if length == self._restart_length:  # LongRoPE changes here, so the whole text is computed again.
            earlier = sequences[:, :length].to(tokens.device).clamp(min=0)  # The padding token may be -1.
            empty = call.rewind(self._request.positions_up_to(length + 1))
            text = self._outer.embed(torch.cat([earlier, tokens[:, None]], dim=1))
            (hidden,), history = call.run(runner, empty, text, last_only=True)
            runner.side.wait_for_caller()
            self._step = _Step(hidden[:, 0], history)
        else:
            self._step = self._start_with_drafts(tokens, room, are_observed) or _Step(
                *call.extend(runner, self._history, self._outer.embed(tokens[:, None])[:, 0], aside=True)
            )

    def _start_with_drafts(self, token: torch.Tensor, room: float, is_observed: bool) -> _Step | None:
        if not (speculator := self.speculator) or not speculator.drafter.count(not is_observed, room):
            return None
        unchanged = min(self._call.steady_tokens(self._history), self._restart_length - self._length)
        if not (count := speculator.drafter.count(not is_observed, min(room, unchanged - 1))):
            return None

        def verify(embedded: torch.Tensor) -> _Step:
            return _Step(*self._call.extend(self._runner, self._history, embedded, True, aside=True), True)

        if (step := speculator.start(token, is_observed, count, verify)) is None:
            self.speculator = None
        return step

    def next_logits(self, sequences: torch.Tensor) -> torch.Tensor:
        """Returns the logits of the running step, or those after a draft that was accepted."""
        if not self._calls_model and self._has_changed():
            self.fall_back("the model was changed in the middle of a call")
            self._call.cache.write(self._history)
        if self._calls_model:
            return self._logits_from_model(sequences)
        self._length += 1
        if (step := self._step) and not step.has_drafts:
            hidden = self._finish(step)
            if self.speculator:
                self.speculator.drafter.observe_hidden(hidden[0])
            return self._outer.logits(hidden)
        assert self.speculator
        if step:
            self.speculator.finish(self._finish(step))
        return self.speculator.next_logits()

    def update_returned_cache(self) -> None:
        if self._request.cache_is_returned and not self._calls_model:
            self._drop_drafts()
            self._call.cache.write(self._history)

    def _drop_drafts(self) -> None:
        self._history = self._call.settled(self._history, self._length)
        if self.speculator:
            self.speculator.drafts = []

    def _finish(self, step: _Step) -> torch.Tensor:
        """Returns a copy of the step's hidden states, because a hook on the head may keep its input."""
        self._runner.side.make_caller_wait()
        self._history, self._step = step.history, None
        return step.hidden.view(len(step.history.sequences), -1, step.hidden.shape[1]).clone()

    def fall_back(self, reason: str) -> None:
        """Sends all later steps through the model's own forward."""
        Unsupported(reason).report()
        self._runner.side.make_caller_wait()
        self._step, self.speculator, self._has_fallen_back = None, None, True
        self._drop_drafts()

    def _logits_from_model(self, sequences: torch.Tensor) -> torch.Tensor:
        stock, inputs = self._request.stock, self._request.stock.inputs(sequences)
        if self._has_fallen_back:
            return stock.run(inputs)
        with lookahead.expecting(self._request.model.base_model, inputs, self._answer_base_model):
            logits = stock.run(inputs)
        if self._step:
            self.fall_back("the model's forward was replaced by one that changes a step")
        return logits

    def _answer_base_model(self) -> torch.Tensor | None:
        if not self._step or self._has_changed() or not self._call.cache.holds(self._in_cache):
            return None
        hidden, self._length = self._finish(self._step), self._length + 1
        self._drop_drafts()
        self._call.cache.write(self._history)
        self._in_cache = self._history
        return hidden[..., : self._call.decoder.hidden_size]
