"""Runs transformers' own loop with its decode steps replayed as graphs, for models that the engine cannot describe.

The prompt and the cache stay transformers' own. If anything goes wrong, the rest of the call runs without a graph.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hf_exq.capture import cuda
from hf_exq.capture.cache import capacity_for, layout_of, length_of, require_mirrorable
from hf_exq.capture.rules import require_capturable, watch_model
from hf_exq.capture.step import FIRST_CHECKS, CapturedStep, Inputs, outline_of
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.runtime.state import engine_of
from hf_exq.log import warn_once
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import library
from hf_exq.ops.linear.op import is_plain_inference

KEPT_BYTES = 512 << 20  # Each model keeps this much static cache between calls.
KEPT_STEPS = 8
ATTEMPTS = 2  # A capture can fail through no fault of the model.


class _Captures:
    """The captured steps that a model keeps between calls, until it changes."""

    def __init__(self, model: Any) -> None:
        self.idle: dict[Any, CapturedStep] = {}  # A call takes its step out, so threads never share one.
        self.recorders: dict[int, cuda.Recorder] = {}  # by stream
        self.failures: list[str] = []
        self.watch = watch_model(model, self.idle.clear)
        weakref.finalize(self, self.idle.clear)  # The watch is in a cycle, and would keep them alive too long.

    def keep(self, key: Any, step: CapturedStep) -> None:
        self.idle[key] = step
        total = 0
        for place, (other, kept) in enumerate(reversed(list(self.idle.items()))):
            if (total := total + kept.mirror.nbytes) > KEPT_BYTES or place >= KEPT_STEPS:
                self.idle.pop(other, None)


class _Decoding:
    """The decode steps of one call."""

    def __init__(self, model: Any, steps: int, may_change: bool) -> None:
        self._model, self._steps_left, self._may_change = model, steps, may_change
        self._step: CapturedStep | None = None
        self._pinned: Any = None
        self._has_given_up = False

    def __call__(self, **inputs: Any) -> Any:
        output, check = None, None
        if not self._has_given_up:
            with self._giving_up_on_failure():
                output, check = self._try(inputs)
        if output is None:
            output = self._model(**inputs)
        if check is not None:
            with self._giving_up_on_failure():
                check(output)
        self._steps_left -= 1
        return output

    def _try(self, inputs: Inputs) -> tuple[Any, Callable[[Any], None] | None]:
        """Returns the output, or None if the step must run eagerly. A new capture also returns a check for it."""
        if self._pinned is None:
            if self._steps_left <= FIRST_CHECKS:
                return None, None
            self._begin(inputs)
        watch = self._captures.watch
        has_changed = not (watch.pin() and watch.holds()) if self._may_change else watch.has_expired
        if has_changed or outline_of(inputs) != self._outline or inputs[CACHE] is not self._cache:
            raise Unsupported("the model or its arguments change from step to step")
        length = length_of(self._cache)
        if self._step is not None and length < self._step.mirror.length_limit:
            with self._counting_failures():
                return self._step.run(self._model, inputs, length), None

        self.put_away()
        positions = getattr(self._model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        capacity = capacity_for(length, max(1, self._steps_left))
        capacity = min(capacity, positions) if length < positions else capacity  # Position tables end there.
        self._key = self._stream, self._outline, layout_of(self._cache, length), capacity
        if (step := self._captures.idle.pop(self._key, None)) is not None:
            step.reuse()
            try:
                self._step = step
                return step.run(self._model, inputs, length), None
            except Unsupported:
                self._step = step = None  # The model has changed in a way that the watch does not see.
        with self._counting_failures():
            step = CapturedStep(inputs, length, capacity, self._model.dtype)
            compare = step.capture(self._model, inputs, length, self._recorder(inputs["input_ids"].device))

        def adopt(output: Any) -> None:
            with self._counting_failures():
                compare(output)
            self._step = step

        return None, adopt

    def _begin(self, inputs: Inputs) -> None:
        model, ids = self._model, inputs.get("input_ids")
        if (kernels := library.find_cuda(model.device if ids is None else ids.device)) is None:
            raise Unsupported(f"the engine has no description of {model.config.model_type}, and only a GPU has graphs")
        require_mirrorable(inputs.get(CACHE))
        if ids is None or ids.shape[1:] != (1,):
            raise Unsupported("a step is not one token for each row")
        if not is_plain_inference(ids) or cuda.Recorder.is_capturing():
            raise Unsupported("the call is being traced or captured")
        if torch.is_autocast_enabled(ids.device.type):
            raise Unsupported("autocast is on")
        if inputs.get("output_attentions") or inputs.get("output_hidden_states"):
            raise Unsupported("attention weights or hidden states were asked for")
        self._outline, self._cache, self._stream = outline_of(inputs), inputs[CACHE], kernels.stream_handle()
        require_capturable(model)
        kept = vars(engine_of(model))  # `release_memory` frees this, and copies of the model do not get it.
        captures = kept.get("captures")
        if captures is None or captures.watch.pin() is None or not captures.watch.holds():
            captures = kept["captures"] = _Captures(model)
        if len(captures.failures) >= ATTEMPTS:
            raise Unsupported(captures.failures[-1])
        self._captures, self._pinned = captures, captures.watch.pin()

    def _recorder(self, device: torch.device) -> cuda.Recorder:
        recorders = self._captures.recorders
        return recorders.get(self._stream) or recorders.setdefault(self._stream, cuda.Recorder(device, self._stream))

    @contextlib.contextmanager
    def _counting_failures(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise  # A smaller call may fit, so this does not count.
        except Exception as error:
            self._captures.failures.append(_reason(error))
            raise

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._step, self._has_given_up = None, True  # The cache may keep its views of the dropped mirror.
            if not isinstance(error, Exception):
                raise
            warn_once(f"decoding step by step in Python, without a CUDA graph, because {_reason(error)}.")

    def put_away(self) -> None:
        step, self._step = self._step, None
        if step is not None and step.mirror.nbytes <= KEPT_BYTES and not self._captures.watch.has_expired:
            with contextlib.suppress(torch.OutOfMemoryError):
                step.mirror.take_back(self._cache)
                self._captures.keep(self._key, step)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "a static cache does not fit in the device's memory"
    first_line = str(error).partition("\n")[0]
    return f"the capture failed ({type(error).__name__}: {first_line})"


class _Replayed:
    """A proxy of the model that intercepts only calls. Methods stay bound to the model, so prefill is unaffected."""

    def __init__(self, model: Any, decoding: _Decoding) -> None:
        self._exq_model, self._exq_decoding = model, decoding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exq_model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._exq_model)

    def __call__(self, **inputs: Any) -> Any:
        return self._exq_decoding(**inputs)


@contextlib.contextmanager
def replaying(model: Any, input_ids: torch.Tensor, generation_config: Any, may_change: bool) -> Iterator[Any]:
    """Yields a stand-in for the model, to pass to transformers' `_sample` or `_beam_search`.

    If the model `may_change` during the call, each step checks it.
    """
    decoding = _Decoding(model, generation_config.max_length - input_ids.shape[1] - 1, may_change)
    try:
        yield _Replayed(model, decoding)
    finally:
        decoding.put_away()
