"""Speculative decoding for the few jobs that run together: their drafters, and a step that checks their drafts.

Each position's token is drawn with the noise that a plain step would use there. So an answer is the same with drafts
as without, and all of a job's positions can be drawn at once, unless its settings depend on its last token.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.speculation.draft_models import prediction_layer_drafters, small_model_drafters
from hf_exq.engine.speculation.drafters import Costs, NewDrafter, PromptLookup, draft_counts, reclaim
from hf_exq.engine.speculation.prediction_layer import prediction_tensors
from hf_exq.engine.speculation.speculator import Speculator, start_together
from hf_exq.engine.step.pages import Sequence
from hf_exq.log import warn_once
from hf_exq.nn.stock import Unsupported
from hf_exq.scheduler.memory import KvBudget
from hf_exq.scheduler.model import EngineModel
from hf_exq.scheduler.sampler import Draw, Drawn, LaterRow, RowSampler, upload_indices
from hf_exq.scheduler.steps import ScheduledTokens, Task

MOST_DRAFTING = 8  # With more running jobs, too few of a step's rows would be left for drafts.
HIDDEN_REACH = 2048  # A prediction layer reads this many of a prompt's last tokens, as far as the job computes them.


class Drafting(NamedTuple):
    """A source of drafts, which gives each task its speculator when that is first needed."""

    new_drafter: NewDrafter
    reads_hidden: bool = False

    def _speculator(self, task: Task, model: EngineModel) -> Speculator:
        if task.speculator is None:
            task.speculator = Speculator(self.new_drafter(task.tokens.tolist()), model.outer)
        return task.speculator

    def counts(self, tasks: list[Task], model: EngineModel) -> list[int]:
        """Returns how many drafts would pay for each task now."""
        drafters, rooms, has_unseen = [], [], False
        for task in tasks:
            drafters.append(drafter := self._speculator(task, model).drafter)
            drafter.catch_up(task.tokens)
            has_unseen |= (is_drawn := task.drawn is not None)
            rooms.append(task.job.max_tokens - task.job.answered - is_drawn - 1 if task.may_draft else 0)
        return draft_counts(drafters, has_unseen, rooms)

    def readers(self, scheduled: list[ScheduledTokens], running: list[Task]) -> list[Task]:
        """Returns the tasks whose drafters need this step's hidden states. One that misses a step must start anew."""
        if len(running) <= MOST_DRAFTING:
            return [task for task, grown, _ in scheduled if len(task.tokens) - grown.length < HIDDEN_REACH]
        for task in running:
            task.speculator = None
        return []

    def observe(self, hidden: dict[Task, torch.Tensor], model: EngineModel) -> None:
        for task, rows in hidden.items():
            self._speculator(task, model).drafter.observe_hidden(rows)


def prompt_lookup(model: EngineModel) -> Drafting | None:
    costs = Costs.of(model.step_model)
    return Drafting(functools.partial(PromptLookup, model.kernels, costs)) if model.speculates else None


def choose_drafting(model: EngineModel, draft: Any, stack: contextlib.ExitStack) -> Drafting | None:
    """Takes the `draft` model, or else the checkpoint's prediction layer, or else each job's own text."""
    shared = model.outer, model.kernels.device, Costs.of(model.step_model)
    try:
        if draft is not None:
            return Drafting(stack.enter_context(small_model_drafters(draft, *shared)))
    except Unsupported as reason:
        warn_once(f"the draft model is unused, because {reason}.")
    try:
        if model.speculates and prediction_tensors(model.module):
            return Drafting(stack.enter_context(prediction_layer_drafters(model.module, *shared, HIDDEN_REACH)), True)
    except (Unsupported, ValueError, torch.OutOfMemoryError) as reason:
        warn_once(f"drafts come from each request's text, as the prediction layer cannot be used: {reason}")
    return prompt_lookup(model)


class _Rows(NamedTuple):
    """A task's rows of the step that no token has been drawn from yet."""

    task: Task
    grown: Sequence
    first: int  # the task's first row in the step
    left: range


class Check:
    """A step that takes each task's last token and its drafts. The host needs its result before it plans the next."""

    def __init__(
        self, model: EngineModel, rows: list[_Rows], hidden: torch.Tensor, sampler: Callable[[Task], RowSampler]
    ) -> None:
        self._model, self._rows, self._sampler = model, rows, sampler
        self.tasks = [each.task for each in rows]
        self._hidden, self._logits = hidden.clone(), model.logits(hidden)
        self._start_draw()

    @classmethod
    def start(
        cls,
        model: EngineModel,
        runner: Runner,
        kv: KvBudget,
        counts: dict[Task, int],
        sampler: Callable[[Task], RowSampler],
    ) -> "Check | None":
        """Queues the drafts, the step and its draw without waiting. Returns None if memory ran out."""
        tasks, rows = sorted(counts, key=lambda task: task.adapter_ids), list[_Rows]()

        def verify(embedded: torch.Tensor) -> torch.Tensor:
            scheduled, end = (
                [ScheduledTokens(each, kv.grown(each.sequence, 1 + counts[each], True), True) for each in tasks],
                0,
            )
            for task, grown, _ in scheduled:
                rows.append(_Rows(task, grown, end, range(end, end := end + 1 + counts[task])))
            return runner.step(model.for_step(tasks[-1].adapter_ids), [each.segment for each in scheduled], embedded)

        speculators = [task.speculator for task in tasks if task.speculator]
        last = upload_indices(model.kernels, [task.tokens[-1] for task in tasks])
        hidden = start_together(speculators, last, True, [counts[task] for task in tasks], verify)
        return None if hidden is None else cls(model, rows, hidden, sampler)

    def _start_draw(self) -> None:
        chosen, settings, self._counts = list[int](), list[LaterRow](), list[int]()
        for task, _, _, left in self._rows:
            sampler = self._sampler(task)
            self._counts.append(count := len(left) if sampler.is_steady else 1)
            chosen += left[:count]
            settings += map(sampler.ahead, range(count))
        kernels = self._model.kernels
        self._draw = Draw(kernels, self._logits.index_select(0, upload_indices(kernels, chosen)), settings)

    def finish(self, accept: Callable[[Task, Sequence, Drawn], None]) -> None:
        """Waits for the step. `accept` gets each token that counts, with the sequence up to the token before it."""
        while self._rows:
            results, unfinished, end = self._draw.wait(), [], 0
            for rows, count in zip(self._rows, self._counts, strict=True):
                own = results[end : (end := end + count)]
                # A task that has ended or was preempted has no speculator.
                if rows.task.speculator and (left := self._take(rows, own, accept)):
                    unfinished.append(rows._replace(left=left))
            self._rows = unfinished
            if unfinished:
                self._start_draw()

    def _take(self, rows: _Rows, results: list[Drawn], accept: Callable[[Task, Sequence, Drawn], None]) -> range | None:
        """Accepts tokens while they equal the drafts. Returns the rows that need another draw, if any do."""
        (task, grown, first, left), speculator = rows, rows.task.speculator
        assert speculator
        if left.start == first:
            speculator.read_drafts()
        for row, result in zip(left, results, strict=False):
            accept(task, grown.truncated(self._model.format, len(task.tokens)), result)
            if task.is_done:
                return None
            if not speculator.accept(task.tokens[-1]):
                speculator.drafter.observe_hidden(self._hidden[first : row + 1])
                reclaim(task.sequence, self._model.format)
                return None
            left = left[1:]
            if task.job.constraint is not None and len(results) > 1 and not self._sampler(task).is_steady:
                break  # The constraint has begun to rule tokens out, so the later draws do not count.
        return None if task.is_done else left
