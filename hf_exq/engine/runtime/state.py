"""Marks the models that the engine runs, and keeps the engine's state on each of them."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from hf_exq.engine.model.architectures import FAMILIES
from hf_exq.engine.model.decoder import SCRATCH_BYTES, Decoder, watch_body
from hf_exq.engine.model.watch import StaleDescription, Watch
from hf_exq.engine.runtime.runner import Runner
from hf_exq.nn.lora import is_parameter_wrapper
from hf_exq.nn.stock import Unsupported, require_unsharded
from hf_exq.ops.experts.cache import caches_of
from hf_exq.ops.launch import library

Result = TypeVar("Result")

MAX_IDLE_RUNNERS = 8
MAX_DESCRIPTIONS = 4
ATTEMPTS = 2
WORTH_COPYING = 8  # For fewer tokens, reading the experts' adapters in place is faster.
_MARK, _ENGINE = "_exq_fuses", "_exq_engine"


class EngineState:
    """A model's description and its idle runners. They are freed with the model, or when a weight is replaced."""

    def __init__(self) -> None:
        self.idle: list[Runner] = []
        self.prediction_layer: Any = None
        self._lock = threading.Lock()
        self._known: dict[Any, tuple[Watch, Decoder | str]] = {}  # by `_expert_adapters()`
        self._expert_lora: Callable[[], Any] = lambda: None
        self._body_has: tuple[Any, Any] = None, None

    def _expert_adapters(self) -> Any:
        """Returns the choice of adapters on experts. They are part of a description, and RL switches them each step."""
        layer = self._expert_lora()
        return layer and (layer.disable_adapters, *layer.active_adapters)

    def _remember(self, body: Any, watch: Watch, description: Decoder | str) -> None:
        layer = next(filter(is_parameter_wrapper, body.modules()), None)
        self._expert_lora = weakref.ref(layer) if layer else lambda: None
        current = [each for each in self._known.items() if not each[1][0].has_expired][1 - MAX_DESCRIPTIONS :]
        self._known = dict(current) | {self._expert_adapters(): (watch, description)}

    def describe(self, body: Any) -> tuple[Decoder, Any, list[Watch]]:
        """Returns the decoder, references that keep its tensors alive, and any watch that has yet to confirm it."""
        if self._body_has[0] is not body._modules or self._body_has[1] is not body.config:  # A shallow copy differs so.
            self._known, self._body_has = {}, (body._modules, body.config)
        if (known := self._known.get(self._expert_adapters())) and (pinned := known[0].pin()):
            if isinstance(known[1], Decoder):
                return known[1], pinned, [known[0]]
            if known[0].holds():
                raise Unsupported(known[1])
        require_unsharded(body)
        watch = Watch(on_expiry=self.idle.clear)
        try:
            decoder = Decoder(body, watch)
        except Unsupported as reason:
            self._remember(body, watch, str(reason))
            raise
        finally:
            watch_body(body, watch)
        self._remember(body, watch, decoder)
        return decoder, watch.pin(), []

    def is_current(self) -> bool:
        return (known := self._known.get(self._expert_adapters())) is None or known[0].holds()

    @contextlib.contextmanager
    def borrow(self, decoder: Decoder, tokens: float = math.inf) -> Iterator[Runner]:
        """Lends an idle runner or a new one, so that calls never wait for each other. `tokens` counts all steps."""
        with self._lock:
            runner = next((each for each in reversed(self.idle) if each.serves(*decoder.partition_kernels)), None)
            self.idle[:] = [each for each in self.idle if each is not runner]
        runner = runner or Runner(*decoder.partition_kernels)
        try:
            with runner.with_copies(decoder) if tokens >= WORTH_COPYING else contextlib.nullcontext():
                try:
                    yield runner
                except BaseException:
                    runner.drain()  # Its kernels may still read the copies, or pages that are about to be freed.
                    raise
        except StaleDescription:
            self._keep(runner)
            raise
        self._keep(runner)

    def _keep(self, runner: Runner) -> None:
        with self._lock:
            self.idle[:] = [*self.idle, runner][-MAX_IDLE_RUNNERS:]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model makes its own state.


def engine_of(body: nn.Module) -> EngineState:
    if vars(body).get(_ENGINE) is None:
        vars(body)[_ENGINE] = EngineState()
    return vars(body)[_ENGINE]


def on_engine(body: Any, call: Callable[[], Result]) -> Result | None:
    """Returns the call's result, retrying if the model changed. If stock code has to run, logs why and returns None."""
    reason = Unsupported("the model keeps changing")
    for _ in range(ATTEMPTS):
        try:
            return call()
        except StaleDescription:
            pass
        except Unsupported as error:
            reason = Unsupported(*error.args)  # This drops the traceback, which holds the model.
            if (engine := vars(body).get(_ENGINE)) is None or engine.is_current():
                break
    reason.report()
    return None


def release_memory(model: nn.Module) -> None:
    """Free the CUDA graphs, their scratch and the experts' cache, which a model keeps between calls, until the next."""
    for cache in caches_of(model.parameters()):
        cache.release()
    for module in model.modules():
        if engine := vars(module).pop(_ENGINE, None):
            engine.idle.clear()


def enable_engine(model: nn.Module, on: bool) -> None:
    release_memory(model)
    layers = ("DecoderLayer", *(name for family in FAMILIES.values() for name in family.named("DecoderLayer")))
    for module in model.modules():
        if hasattr(module, "generate") or type(module).__name__.endswith(layers):
            setattr(module, _MARK, on)


def limit_scratch(model: nn.Module, size: int) -> None:
    """Limits attention's partial sums to `size` bytes, by splitting long contexts into fewer parts."""
    for module in model.modules():
        if "layers" in module._modules:
            setattr(module, SCRATCH_BYTES, size)


def uses_engine(module: nn.Module) -> bool:
    return module.__dict__.get(_MARK, False)


def can_use_engine(model: Any) -> bool:
    """Whether the model is marked for the engine, and is on a device that has its kernels."""
    return uses_engine(model) and library.find(model.device) is not None


def speculates(model: Any) -> bool:
    """Whether to use prompt lookup when a call does not ask for it."""
    return getattr(getattr(model.config, "quantization_config", None), "speculate", True)


def body_uses_engine(body: nn.Module) -> bool:
    """Reads the mark from the body's first layer, since only layers and generating models carry it."""
    layers = body._modules.get("layers")
    return bool(layers) and uses_engine(next(layers.children()))  # type: ignore[union-attr]
