"""Answers the lines of a file, each as the server would answer it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from hf_exq.scheduler.dispatcher import Dispatcher, Inbox
from hf_exq.scheduler.jobs import GPU_BATCH_SIZE, Job, SchedulerLimits, Update
from hf_exq.serve.api.replies import ChatReply, CompletionReply, Reply
from hf_exq.serve.batch.lines import IDS, Line, fields_of, request_of
from hf_exq.serve.batch.results import Results
from hf_exq.serve.catalog import Catalog, ModelInfo
from hf_exq.serve.job_builder import JobBuilder
from hf_exq.serve.protocol.body import CompletionBody
from hf_exq.serve.protocol.chat import ChatBody
from hf_exq.serve.protocol.errors import ApiError
from hf_exq.serve.protocol.validation import validated
from hf_exq.serve.text.constraints import ConstraintFactory

JOBS_AHEAD = 2 * GPU_BATCH_SIZE  # the most unfinished jobs before no new line is started
LINES_AHEAD = 8192  # how far to run ahead of the last result written, and so the most lines that a kill loses
LINES_AT_ONCE = 16  # the most lines to tokenize between two steps


class _Request(NamedTuple):
    line_index: int
    ids: dict[str, Any]
    reply: Reply


class BatchRunner:
    def __init__(
        self,
        model: Any,
        catalog: Catalog,
        lines: list[Line],
        results: Results,
        max_tokens: int | None,
        fill: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        """`fill` gives each line's request the command's defaults."""
        self._fill = fill
        self._model, self._lines, self._results, self._max_tokens = model, lines, results, max_tokens
        self._info = ModelInfo.of(model)
        self._builder, self._prompt_maker = JobBuilder(catalog, self._info), catalog.find(None)[1].prompt_maker
        self._next, self.tokens = results.written, 0
        self._requests: dict[int, _Request] = {}  # by job

    @functools.cached_property
    def _constraints(self) -> ConstraintFactory:
        return ConstraintFactory(self._prompt_maker.tokenizer, self._info.vocabulary, self._info.end_tokens)

    def run(self, path: str, draft: Any) -> None:
        self._path, progress = path, tqdm(total=len(self._lines), initial=self._next, unit="line")
        with progress as self._progress, Dispatcher(self._model, SchedulerLimits(), {}, draft) as dispatcher:
            dispatcher.run(self._exchange)

    def _reply(self, fields: dict[str, Any]) -> Reply:
        given = self._fill(request_of(fields, bool(self._prompt_maker.template)))
        body = validated(ChatBody if "messages" in given else CompletionBody, given)
        if body.token_limit is None and body.generation_config.max_new_tokens is None:
            body.max_tokens = self._max_tokens
        if isinstance(body, CompletionBody):
            return CompletionReply("", body, self._builder.completion(body), self._builder.token_texts)
        answer = self._builder.chat(body)  # type: ignore[arg-type]
        for choice in answer.choices:
            choice.job.constraint = answer.grammar and self._constraints.create(answer.grammar)
        return ChatReply("", body, answer, self._builder.token_texts)

    def _finish(self, index: int, fields: dict[str, Any]) -> None:
        if "error" in fields:
            self._progress.write(f"{self._path}, line {self._lines[index].number}: {fields['error']!a}", sys.stderr)
        self._results.add(index, fields)
        self._progress.update()

    def _start(self, index: int) -> list[Job]:
        ids = {}
        try:
            fields = fields_of(self._lines[index])
            ids = {name: fields[name] for name in IDS if name in fields}
            request = _Request(index, ids, self._reply(fields))
        except (ApiError, ValueError) as error:
            self._finish(index, ids | {"error": str(error)})
            return []
        jobs = [choice.job for choice in request.reply.answer.choices]
        self._requests |= {job.id: request for job in jobs}
        return jobs

    def _take(self, request: _Request, update: Update) -> list[int]:
        """Applies an update, records the line's result once it is complete, and returns the ids of ended jobs."""
        answer = request.reply.answer
        try:
            _, ended = answer.take([update])
        except ApiError as error:
            self._finish(request.line_index, request.ids | {"error": str(error)})
            return [choice.job.id for choice in answer.choices]
        if answer.is_finished:
            first, whole = answer.whole()[0], request.reply.whole()
            result = {"text": first.text(), "finish_reason": first.finish_reason}
            result |= {"choices": whole["choices"], "usage": whole["usage"]}
            self._finish(request.line_index, request.ids | result)
            self.tokens += whole["usage"]["completion_tokens"]
        return ended

    def _exchange(self, updates: list[Update], is_idle: bool) -> Inbox:
        over: list[int] = []
        for update in updates:
            if request := self._requests.get(update.job):
                over += [job for job in self._take(request, update) if self._requests.pop(job, None)]
        jobs: list[Job] = []
        end = min(len(self._lines), self._next + LINES_AT_ONCE, self._results.written + LINES_AHEAD)
        while self._next < end and len(self._requests) < JOBS_AHEAD:
            jobs += self._start(self._next)
            self._next += 1
        return Inbox(jobs, over, is_last=self._next == len(self._lines))
