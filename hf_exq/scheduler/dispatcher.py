"""Gives each job to the scheduler, or to `generate()` if the scheduler cannot run it.

Both run on one thread: after each token of `generate()`, the scheduler gets as much time as that token took.
"""

import collections
import contextlib
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_exq.engine.model.outer import body_of
from hf_exq.log import logger, warn_once
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import library
from hf_exq.scheduler import stock
from hf_exq.scheduler.adapters.loader import AdapterLoader, AdapterStore, Factors
from hf_exq.scheduler.drafting import choose_drafting
from hf_exq.scheduler.images import PromptImages
from hf_exq.scheduler.jobs import NO_DISTRIBUTION, End, Job, SchedulerLimits, SchedulerStats, StoredAdapter, Update
from hf_exq.scheduler.model import EngineModel
from hf_exq.scheduler.scheduler import Scheduler
from hf_exq.scheduler.settings import other_setting
from hf_exq.scheduler.warm_up import warm_up_adapters

NO_ADAPTER = "__base__"  # Some PEFT wrappers refuse an empty list of adapters, but all skip an unknown name.


class Inbox(NamedTuple):
    jobs: Sequence[Job] = ()
    cancelled: Sequence[int] = ()  # job ids, which may include jobs that have ended
    is_last: bool = False  # If set, `run` returns once the jobs so far have ended.


# An exchange takes the new updates, and returns new work. It may block if its second argument, "is idle", is True.
Exchange = Callable[[list[Update], bool], Inbox]


class _OutsideTheJob(BaseException):
    """Carries an error of the scheduler or the exchange out through `generate()`, without blaming its job."""


def _one_at_a_time(what: str, reason: object) -> None:
    warn_once(f"{what} answered one at a time, through generate(), because {reason}.")


class Dispatcher:
    def __init__(
        self,
        model: Any,
        limits: SchedulerLimits,
        adapters: Mapping[str, str],
        draft: Any = None,
        store: AdapterStore | None = None,
    ) -> None:
        """Use it as a context manager. `adapters` maps PEFT's name of each selectable adapter to the user's name.

        With a `store`, a job may also have a `StoredAdapter`.
        """
        self._model, self._limits, self._adapters, self._draft, self._store = model, limits, adapters, draft, store
        self._peft = model if adapters else None  # the PeftModel that switches between adapters
        self._loader: AdapterLoader | None = None
        self._jobs: dict[int, Job] = {}
        self._queue: collections.deque[Job] = collections.deque()  # the jobs that wait for generate()
        self._full_limits: dict[int, int] = {}  # the original max_tokens of jobs that generate() may have to finish
        self._updates: list[Update] = []
        self._scheduler: Scheduler | None = None
        self._stack, self._is_last = contextlib.ExitStack(), False

    def __enter__(self) -> "Dispatcher":
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            self._activate(None)
            try:
                self._engine = self._on_engine()
                runner = stack.enter_context(self._engine.steady_runner())
                drafting = choose_drafting(self._engine, self._draft, stack)
                self._scheduler = scheduler = Scheduler(self._engine, runner, self._limits, drafting)
                if self._store and scheduler.adapters:
                    callbacks = scheduler.fit_budget, self._add_loaded, lambda update: self._updates.append(update)
                    self._loader = AdapterLoader(self._store, scheduler.adapters, self._engine.linears, *callbacks)
                    stack.callback(self._loader.close)
                for name, reason in self._engine.left_out.items():
                    _one_at_a_time(f"requests for {self._adapters[name]!r} are", reason)
            except Unsupported as reason:
                _one_at_a_time("requests are", reason)
                if self._draft is not None:
                    warn_once("the draft model is unused, as only the scheduler drafts for requests.")
            self._warm_up()
            if self._scheduler and self._engine.slots:
                warm_up_adapters(self._engine, runner, self._limits, self._store is not None)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _on_engine(self) -> EngineModel:
        model = self._model
        if library.find(model.device) is None:
            raise Unsupported(f"the engine's kernels do not run on {model.device}")
        if hasattr(model, "get_base_model"):
            if any(config.is_prompt_learning for config in model.peft_config.values()):
                raise Unsupported("the adapter adds virtual tokens")
            model = model.get_base_model()
        if name := other_setting(vars(model.generation_config)):
            raise Unsupported(f"the model's generation config sets {name}")
        return EngineModel(model, self._limits.kv_bits, list(self._adapters), self._store is not None)

    def _warm_up(self) -> None:
        """Runs one tiny job, so that a missing compiler shows at start-up and no request waits for a build."""
        errors: list[str] = []

        def exchange(updates: list[Update], is_idle: bool) -> Inbox:
            errors.extend(each.error for each in updates if each.error and each.error != NO_DISTRIBUTION)
            return Inbox(is_last=True)

        self._add(Job(-1, array("i", [0, 0]), 4))
        self.run(exchange)
        if errors:
            raise RuntimeError(errors[0])
        if self._scheduler:
            self._scheduler.prefixes.clear()

    @property
    def load(self) -> SchedulerStats:
        load = self._scheduler.load if self._scheduler else SchedulerStats()
        running = min(1, len(self._queue))
        waiting = load.waiting + len(self._queue) - running
        if self._loader and self._loader.waiting:
            waiting += sum(map(len, self._loader.waiting.values()))
        return load._replace(running=load.running + running, waiting=waiting)

    def run(self, exchange: Exchange) -> None:
        """Serves jobs until the last inbox. It raises only if the device is lost or the exchange raises."""
        self._exchange, self._is_last = exchange, False
        while True:
            self._read_inbox()
            if self._queue:
                self._generate(self._queue[0])
                self._queue.popleft()
            elif self._scheduler and self._scheduler.is_busy:
                self._step(self._scheduler)
            elif self._is_last and not (self._updates or (self._loader and self._loader.waiting)):
                return

    def _step(self, scheduler: Scheduler) -> None:
        """Runs one step. A job that reaches the length at which RoPE's frequencies change moves to generate()."""
        for update in scheduler.step():
            if update.end and (full_limit := self._full_limits.pop(update.job, None)):
                job = self._jobs[update.job]
                if update.end is End.LENGTH and len(job.prompt) + job.answered == self._engine.longest:
                    _one_at_a_time("some requests are", self._past_steady_rope)
                    job.max_tokens, update = full_limit, update._replace(end=None)
                    self._queue.append(job)
            self._updates.append(update)

    @property
    def _past_steady_rope(self) -> str:
        return f"they pass {self._engine.longest:,} tokens, where RoPE's frequencies change"

    def _read_inbox(self) -> None:
        updates, self._updates = self._updates, []
        for update in updates:
            if update.end:
                self._jobs.pop(update.job, None)
        loader, is_busy = self._loader, self._queue or (self._scheduler and self._scheduler.is_busy)
        inbox = self._exchange(updates, not (is_busy or (loader and loader.waiting)))
        self._is_last = inbox.is_last
        for job in inbox.jobs:
            self._add(job)
        cancelled = [self._jobs.pop(each) for each in inbox.cancelled if each in self._jobs]
        for job in cancelled:
            job.is_cancelled = True
            self._full_limits.pop(job.id, None)
        if cancelled:
            first = self._queue[0] if self._queue else None  # This job may be running.
            self._queue = collections.deque(job for job in self._queue if job is first or not job.is_cancelled)
            if self._scheduler:
                self._scheduler.drop_cancelled()
            if loader:
                loader.drop_cancelled()
        if loader and loader.waiting:
            loader.advance(is_idle=not (is_busy or inbox.jobs))

    def _add(self, job: Job) -> None:
        self._jobs[job.id] = job
        if self._loader and isinstance(job.adapter, StoredAdapter):
            self._loader.add(job, job.adapter)
        elif self._scheduler is None or job.adapter in self._engine.left_out:
            self._queue.append(job)
        else:
            self._schedule(job, job.adapter in self._engine.changing_tower)

    def _add_loaded(self, job: Job, factors: Factors) -> None:
        if factors.why_left_out:
            _one_at_a_time(f"requests for {factors.adapter.name!r} are", factors.why_left_out)
            self._queue.append(job)
        else:
            self._schedule(job, factors.changes_tower)

    def _schedule(self, job: Job, changes_tower: bool) -> None:
        """Gives a job to the scheduler, unless it asks for something that only generate() does."""
        assert self._scheduler
        room = self._engine.longest - len(job.prompt)
        try:
            if job.sampling.no_repeat_ngram_size or job.sampling.typical_p < 1:
                raise Unsupported("they set no_repeat_ngram_size or typical_p")
            if room < (job.max_tokens if job.images else 1):
                raise Unsupported(self._past_steady_rope)
            if job.images and changes_tower:
                raise Unsupported("they have images, and an adapter that changes how those are read")
            images = PromptImages(job, self._engine) if job.images else None
        except Unsupported as reason:
            _one_at_a_time("some requests are", reason)
            self._queue.append(job)
            return
        if job.max_tokens > room:
            self._full_limits[job.id], job.max_tokens = job.max_tokens, int(room)
        self._scheduler.add(job, images)

    def _activate(self, adapter: str | None) -> None:
        if self._peft is not None:
            self._peft.base_model.set_adapter(adapter or NO_ADAPTER, inference_mode=True)

    def _peft_name(self, job: Job) -> str | None:
        """Returns PEFT's name for a job's adapter. A stored one is loaded now, which holds up the scheduler too."""
        if not isinstance(job.adapter, StoredAdapter):
            return job.adapter
        assert self._store
        self._peft, name, loaded = self._store.load(job.adapter)
        if job.answered and loaded != job.adapter:
            raise RuntimeError(f"The adapter {loaded.name!r} was replaced in the middle of the answer. Ask again.")
        return name

    def _wrappers_outside(self, adapter: str | None) -> list[Any]:
        """Returns an adapter's layers in the embedding, the head and the tower, which the scheduler calls too."""
        if adapter is None or self._scheduler is None:
            return []
        inside = set(body_of(self._engine.module).layers.modules())
        return [
            module
            for module in self._engine.module.modules()
            if hasattr(module, "enable_adapters")
            and not (module in inside or isinstance(module, PreTrainedModel))
            and any(adapter in path.split(".") for path, _ in module.named_parameters())
        ]

    def _share_time(self, wrappers: list[Any], seconds: float) -> None:
        """Lets the scheduler run for that long, with these layers of generate()'s adapter turned off."""
        deadline = time.perf_counter() + seconds
        self._read_inbox()
        if self._scheduler and self._scheduler.is_busy:
            with contextlib.ExitStack() as stack:
                for wrapper in wrappers:
                    wrapper.enable_adapters(False)
                    stack.callback(wrapper.enable_adapters, True)
                while self._scheduler.is_busy and time.perf_counter() < deadline:
                    self._step(self._scheduler)
                    self._read_inbox()

    def _generate(self, job: Job) -> None:
        started = time.perf_counter()

        def emit(update: Update) -> None:
            nonlocal started
            self._updates.append(update)
            try:
                self._share_time(wrappers, time.perf_counter() - started)
            except Exception as error:
                raise _OutsideTheJob(error) from None
            started = time.perf_counter()

        if job.is_cancelled:
            return
        try:
            self._activate(adapter := self._peft_name(job))
            wrappers = self._wrappers_outside(adapter)
            stock.generate(self._model, job, self._limits.kv_bits, emit)
        except _OutsideTheJob as carrier:
            raise carrier.args[0] from None
        except ValueError as error:
            self._updates.append(job.ended(End.REFUSED, error))
        except Exception as error:
            if self._model.device.type == "cuda":
                torch.cuda.synchronize()  # This raises if the device is lost.
            if not isinstance(error, torch.OutOfMemoryError | FloatingPointError) and job.id >= 0:
                logger.exception("hf-exq: a request failed.")
            self._updates.append(job.ended(End.FAILED, error))
        self._activate(None)
