"""Continuous batching: decides which jobs are in each step, and with how many tokens.

The device is always a step ahead of the host. A step takes the previous step's tokens straight from the device. While
it runs, the host reads those tokens, ends jobs and prepares the sampling masks. So a job that stops at an end token has
run one step too many, which is thrown away.
"""

import collections
from array import array
from collections.abc import Iterable

import torch

from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.step.pages import Sequence
from hf_exq.log import logger, warn_once
from hf_exq.ops.launch import lending
from hf_exq.ops.launch.cuda import CudaLibrary
from hf_exq.scheduler import steps
from hf_exq.scheduler.adapters.resident import ResidentAdapters
from hf_exq.scheduler.drafting import MOST_DRAFTING, Check, Drafting
from hf_exq.scheduler.images import PromptImages, Tower
from hf_exq.scheduler.jobs import (
    NO_DISTRIBUTION,
    Adapter,
    End,
    Job,
    SchedulerLimits,
    SchedulerStats,
    StoredAdapter,
    Update,
)
from hf_exq.scheduler.memory import KvBudget, default_budget
from hf_exq.scheduler.model import EngineModel
from hf_exq.scheduler.prefixes import PrefixCache, key_of, shared_tokens
from hf_exq.scheduler.sampler import Draw, Drawn, RowSampler
from hf_exq.scheduler.steps import ScheduledTokens, Task

# At this context length, attention costs about as much as the rest. Prompt chunks shrink to keep steps equally long.
ATTENTION_PARITY = 8192
GRAPH_TOKENS = CudaLibrary.prompt_buckets[-1]  # the most in a step that a GPU replays
# A chat's next turn may lack the last few tokens of this one's prompt, such as an opening <think>.
TURN_MARGIN = 16
WORTH_SHARING = 64  # Sharing this many tokens is worth waiting a step.


def _describe(error: Exception) -> str:
    return "Out of memory." if isinstance(error, torch.OutOfMemoryError) else f"{type(error).__name__}: {error}"


def _is_answering(task: Task) -> bool:
    return task.uncomputed == 1 and (task.drawn is not None or task.job.answered > 0)


class Scheduler:
    """Runs jobs together on the engine. Only one thread may call it, under `torch.no_grad()`."""

    def __init__(self, model: EngineModel, runner: Runner, limits: SchedulerLimits, drafting: Drafting | None) -> None:
        limits = limits.with_defaults(model.kernels.limits.is_cpu)
        self._model, self._runner, self._limits, self._drafting = model, runner, limits, drafting
        self._kv, self._tower = KvBudget(model.format, limits.step_tokens), Tower(model)
        self.prefixes = PrefixCache(model.format, limits.reuse_step)
        self._budget = self._ceiling = limits.kv_bytes or default_budget(model.decoder)
        self._longest = self._kv.longest(self._budget)  # the limit on prompt and answer together
        self.adapters: ResidentAdapters | None = None
        if model.slots:
            self.adapters = ResidentAdapters(model.slots, self.prefixes, self._budget, self._adapters_in_use)
        self._waiting: collections.deque[Task] = collections.deque()
        self._running: list[Task] = []  # the oldest first
        self._suspects: list[Task] = []  # the tasks of a failed step, which now each run one step alone
        self._draw: tuple[Draw, list[Task]] | None = None
        self._check: Check | None = None  # a step with drafts, which takes the place of `_draw`
        self._has_images = False  # whether the step that was last planned has a chunk of a prompt with images
        self._updates: list[Update] = []
        self._preemptions = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting or self._draw or self._check or self._updates)

    @property
    def load(self) -> SchedulerStats:
        return SchedulerStats(len(self._running), len(self._waiting), self._preemptions, self._used(), self._budget)

    def add(self, job: Job, images: PromptImages | None = None) -> None:
        """Queues a job. Its adapter, if it is a stored one, must be among `adapters`."""
        longest, tokens = self._longest, job.prompt[:]
        if self.adapters and isinstance(job.adapter, StoredAdapter):
            longest = self._kv.longest(self._budget - self.adapters.sizes[job.adapter])
            self.adapters.use(job.adapter)
        if len(job.prompt) >= longest:
            problem = f"The prompt has {len(job.prompt):,} tokens, and the cache's memory holds {longest:,}."
            self._updates.append(job.ended(End.REFUSED, problem))
            return
        job.max_tokens = min(job.max_tokens, longest - len(job.prompt))
        if images and images.placeholder >= self._model.vocabulary:  # The tower's rows replace its embeddings anyway.
            tokens = array("i", [tokens[-1] if token == images.placeholder else token for token in tokens])
        self._waiting.append(Task(job, tokens, self._model.ids_of(job.adapter), images))

    def _adapters_in_use(self) -> set[Adapter]:
        return {task.job.adapter for task in (*self._running, *self._waiting)}

    def fit_budget(self) -> None:
        """Makes room for memory that was taken between two steps."""
        while not self._make_room(0) and len(self._running) > 1:
            self._preempt()

    def drop_cancelled(self) -> None:
        for task in self._waiting:
            task.is_done = task.job.is_cancelled
        self._waiting = collections.deque(task for task in self._waiting if not task.is_done)
        for task in [task for task in self._running if task.job.is_cancelled]:
            self._end(task, None)
        if self.adapters and self.adapters.outdated:
            self.adapters.drop_outdated()

    def step(self) -> list[Update]:
        """Starts a step, and returns the results of the previous one. It raises only if the device is lost."""
        involved: list[Task] = []
        try:
            if not (self._drafting and self._speculate(self._drafting, involved)):
                self._run(involved)
            problem = None
        except Exception as error:
            is_out_of_memory, problem = isinstance(error, torch.OutOfMemoryError), _describe(error)
            if not involved:
                raise
            if len(involved) == 1 and not is_out_of_memory:
                logger.exception("hf-exq: a request failed.")
        if problem:  # This is outside the handler, whose traceback holds the step's memory.
            self._recover(involved, problem, is_out_of_memory)
        if self._kv.state_bytes:
            self._make_room(0)  # A prefix that was just cached has a state of its own.
        if not (self._running or self._waiting):
            self._ceiling = self._budget
        updates, self._updates = self._updates, []
        return updates

    def _run(self, involved: list[Task]) -> None:
        scheduled = self._plan(involved)
        if not scheduled:
            return self._collect()
        model, drafting = self._model, self._drafting
        if model.slots:  # A block of rows then reads few adapters.
            scheduled.sort(key=lambda each: each.task.adapter_ids)
        readers = drafting.readers(scheduled, self._running) if drafting and drafting.reads_hidden else ()
        drawn = self._draw and self._draw[0].tokens
        logits, prompt_scores, hidden = steps.forward(model, self._runner, scheduled, drawn, readers, self._has_images)
        if drafting and hidden:
            drafting.observe(hidden, model)
        self._collect()
        if logits is not None:
            drawing = [each.task for each in scheduled if each.draws]
            self._draw = Draw(self._model.kernels, logits, [self._sampler(task) for task in drawing]), drawing
            for row, task in enumerate(drawing):
                task.drawn = row
        for task, scores in prompt_scores.items():
            task.prompt_scores += tuple(scores)
        for task, grown, _ in scheduled:
            if not task.is_done:
                self._settle(task, grown)
                if task.images and self._has_images:
                    task.images.release(grown.length)
                if grown.length in task.snapshots:
                    self._remember(task)

    def _settle(self, task: Task, sequence: Sequence) -> None:
        starts = self._model.format.window_starts(sequence.length)
        task.sequence = sequence.trimmed(self._model.format, starts) if any(starts) or sequence.states else sequence

    def _speculate(self, drafting: Drafting, involved: list[Task]) -> bool:
        """Starts a step with drafts, if only a few answers are under way and drafts pay. Returns whether it did."""
        if self._check:
            self._finish_check(involved)
        running = self._running
        if not 0 < (size := len(running)) <= MOST_DRAFTING or (self._waiting and size < self._limits.batch_size):
            return False
        for task in running:
            if not task.job.answer or task.uncomputed != 1 or self._suspects:
                return False
        involved += running
        if any(counts := drafting.counts(running, self._model)) and self._draw:
            self._collect()
            counts = drafting.counts(running, self._model) if running else []
        while any(counts):
            pairs = dict(zip(running, counts, strict=True))
            pages = sum(self._kv.cost(task.sequence.length, 1 + count) for task, count in pairs.items())
            if self._make_room(pages + sum(counts) * self._kv.state_bytes):
                self._check = Check.start(self._model, self._runner, self._kv, pairs, self._sampler)
                for task in () if self._check else running:
                    task.speculator, task.may_draft = None, False
                return True
            counts = [count // 2 for count in counts]  # Fewer drafts may fit.
        del involved[:]
        return False

    def _finish_check(self, involved: list[Task]) -> None:
        assert self._check
        check, self._check = self._check, None

        def accept(task: Task, sequence: Sequence, drawn: Drawn) -> None:
            self._settle(task, sequence)
            self._deliver([(task, drawn)])

        involved += check.tasks
        check.finish(accept)
        del involved[:]

    def _plan(self, involved: list[Task]) -> list[ScheduledTokens]:
        """Schedules a token for each running task, then chunks of prompts, oldest first, while there is room."""
        self._suspects = [task for task in self._suspects if task in self._running and task.uncomputed]
        alone = self._suspects.pop(0) if self._suspects else None
        scheduled, room, preemptions = [], self._limits.step_tokens - len(self._running), self._preemptions
        index, last_prompt, self._has_images = 0, None, False
        if room > self._limits.tokens_beside_answers and any(map(_is_answering, self._running)):
            room = self._limits.tokens_beside_answers
        beyond_graphs = max(0, room + len(self._running) - GRAPH_TOKENS) if self._model.slots else 0
        while index < len(self._running) or (
            room > 0 and alone is None and preemptions == self._preemptions and self._admit(last_prompt)
        ):
            task, index = self._running[index], index + 1
            if not (uncomputed := task.uncomputed) or alone not in (None, task):
                continue
            count, length = 1, task.sequence.length
            if uncomputed > 1:
                # Outside a graph, each adapter costs two launches for each linear.
                if beyond_graphs and any(each.adapter_ids for each in self._running):
                    room, beyond_graphs = room - beyond_graphs, 0
                weight, last_prompt = 1 + length / ATTENTION_PARITY, task
                count = self._chunk(task, room, weight)
                room -= int(count * weight)
            elif task.drawn is None:
                room -= 1
            if cost := self._kv.cost(length, count):
                while not self._make_room(cost) and len(self._running) > max(1, index - 1):
                    self._preempt()
                if index > len(self._running):
                    break
            involved.append(task)
            scheduled.append(ScheduledTokens(task, self._kv.grown(task.sequence, count), count == uncomputed))
        return scheduled

    def _chunk(self, task: Task, room: int, weight: float) -> int:
        """Returns how many of its prompt's tokens a task puts into this step."""
        length, most = task.sequence.length, int(room / weight)
        if len(self._running) == 1 and not self._waiting:  # Shorter steps would only read the weights more often.
            most = max(most, min(room, GRAPH_TOKENS))
        stop = next((each for each in task.snapshots if each > length), len(task.tokens))
        end = max(length + 1, min(stop, length + most))
        if task.images:
            end, self._has_images = task.images.chunk_end(length, end), True
        return end - length

    def _admit(self, last_prompt: Task | None) -> bool:
        """Admits the next waiting task, if all its tokens fit and each running task can still get a page."""
        if not self._waiting or len(self._running) >= self._limits.batch_size or self._waiting[0].drawn is not None:
            return False
        task = self._waiting[0]
        sequence, snapshots, length, images = Sequence(), set(), len(task.tokens), task.images
        if images and not images.identify_next():
            return False
        if self._limits.reuses_prefixes and not task.scores_prompt:
            sequence, shared = self.prefixes.find(self._key(task, length - 1))  # The last token must be run.
            while images and (cut := images.cut_before(sequence.length)) < sequence.length:
                sequence = self.prefixes.find(self._key(task, cut)).sequence
            if (
                last_prompt
                and shared_tokens(self._key(task), self._key(last_prompt)) >= sequence.length + WORTH_SHARING
            ):
                return False  # It can reuse that prefix in the next step.
            snapshots = {length} if self._kv.can_be_cut(length) else self._snapshots(task, sequence.length, shared)
        cost = self._kv.peak(length, sequence.length) + len(self._running) * self._kv.page_bytes
        if not self._make_room(cost) and self._running:
            return False
        if images and not self._has_image_rows(task, images, sequence.length):
            return False
        task.sequence, task.snapshots = sequence, tuple(sorted(snapshots))
        task.reused = self.prefixes.whole_steps(sequence.length)
        self._running.append(self._waiting.popleft())
        return True

    def _snapshots(self, task: Task, computed: int, shared: int) -> set[int]:
        """Returns the lengths at which to keep a sequence that cannot be cut later. Each costs a step."""
        wanted = [self.prefixes.whole_steps(len(task.tokens) - TURN_MARGIN)]
        if not computed or shared >= computed + WORTH_SHARING:  # A chat's turns part just after their last snapshot.
            wanted.append(shared)
        cuts = map(task.images.cut_before, wanted) if task.images else wanted
        return {each for each in cuts if each >= computed + TURN_MARGIN}

    def _has_image_rows(self, task: Task, images: PromptImages, computed: int) -> bool:
        """Runs the tower on one more of a waiting task's images, if it needs any. An error ends only that task."""
        try:
            return self._tower.prepare(images, computed)
        except ValueError as error:
            update = task.job.ended(End.REFUSED, error)
        except Exception as error:
            if not isinstance(error, torch.OutOfMemoryError):
                logger.exception("hf-exq: a request failed.")
            update = task.job.ended(End.FAILED, _describe(error))
        self._runner.drain()  # This raises if the device is lost.
        self._end(task, update)
        return False

    def _used(self) -> int:
        states = self._kv.state_bytes * (2 * len(self._running) + len(self.prefixes))
        return self._kv.used + states + (self.adapters.bytes if self.adapters else 0)

    def _make_room(self, cost: int) -> bool:
        while self._used() + cost > self._ceiling:
            if not (self.prefixes.evict() or (self.adapters and self.adapters.sizes and self.adapters.evict())):
                return False
        return True

    def _preempt(self) -> None:
        """Frees the youngest task's pages. It will compute its tokens again later."""
        task = self._running.pop()
        task.sequence, task.sampler, task.speculator = Sequence(), None, None
        if task.images:
            task.images.release(len(task.tokens))
        if task.scores_prompt:
            task.prompt_scores = ()
        self._waiting.appendleft(task)
        self._preemptions += 1

    def _key(self, task: Task, length: int | None = None) -> bytes:
        tokens = task.images.marked(task.tokens) if task.images else task.tokens
        return key_of(task.job.adapter, task.job.cache_scope, tokens[:length])

    def _remember(self, task: Task) -> None:
        if self._limits.reuses_prefixes and (length := task.sequence.length):
            self.prefixes.add(self._key(task), task.sequence, self._kv.can_be_cut(length), task.job.adapter)

    def _sampler(self, task: Task) -> RowSampler:
        if task.sampler is None:
            task.sampler = RowSampler(self._model.kernels, task.job, task.tokens, self._model.vocabulary)
        if not task.is_done:
            try:
                task.sampler.advance()
            except ValueError as error:
                self._end(task, task.job.ended(End.REFUSED, error))
        return task.sampler

    def _collect(self) -> None:
        """Waits for the last step's tokens, and turns them into updates."""
        if self._draw is None:
            return
        draw, tasks = self._draw
        results, self._draw = draw.wait(), None
        self._deliver(zip(tasks, results, strict=True))

    def _deliver(self, drawn: Iterable[tuple[Task, Drawn]]) -> None:
        for task, (token, failed, score) in drawn:
            task.drawn = None
            if task.is_done:
                continue
            update = task.job.ended(End.FAILED, NO_DISTRIBUTION) if failed else task.job.accept(token, score)
            task.tokens.append(token)
            if task.job.answered == 1:
                scores = [each for part in task.prompt_scores for each in part.listed()]
                update = update._replace(reused=task.reused, prompt_scores=scores if task.job.scores_prompt else None)
                task.prompt_scores = ()
            if update.end:
                self._end(task, update)
            else:
                self._updates.append(update)

    def _end(self, task: Task, update: Update | None) -> None:
        if update is None or update.end is not End.FAILED:
            self._remember(task)
        (self._running if task in self._running else self._waiting).remove(task)
        task.is_done, task.sequence, task.speculator = True, Sequence(), None
        if self.adapters and task.job.adapter in self.adapters.outdated:
            self.adapters.drop_outdated()
        self._updates += [update] if update else []

    def _recover(self, involved: list[Task], problem: str, is_out_of_memory: bool) -> None:
        """Recovers from a failed step, which changed no sequence. A task ends only if it fails when it runs alone."""
        self._runner.drain()
        self._collect()
        for task in involved:
            task.sampler = task.speculator = None  # They may have counted a token that was lost.
        if is_out_of_memory and lending.recall(self._runner.kernels.device):
            return  # The same step is tried again.
        if is_out_of_memory and (self.prefixes or len(self._running) > 1):
            logger.warning("hf-exq: out of memory, so the cache shrinks until no request is left. Lower its limit.")
            self._ceiling = min(self._ceiling, self._used() * 3 // 4)
            if not self.prefixes:
                self._preempt()
            self.prefixes.clear()
            self.fit_budget()
        elif len(involved) > 1:
            warn_once(f"a step failed, so each of its requests is tried alone, which is slower. {problem}")
            self._suspects = involved
        elif not involved[0].is_done:
            self._end(involved[0], involved[0].job.ended(End.FAILED, problem))
