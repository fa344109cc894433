"""The mark by which the patches know a model that is ours to run, and what the engine keeps on such a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_exq.engine.decoder import Decoder, watch_body
from hf_exq.engine.runner import Runner
from hf_exq.engine.watch import Watch
from hf_exq.nn.stock import Unsupported

MAX_IDLE_RUNNERS = 8
_MARK, _ENGINE = "_exq_fuses", "_exq_engine"


class Engine:
    """A model's description and its runners. They go with the model, or when a weight is moved or replaced."""

    def __init__(self) -> None:
        self.idle: list[Runner] = []
        self._known: tuple[Watch, Decoder | str] | None = None

    def describe(self, body: Any) -> tuple[Decoder, Any]:
        """The decoder, and what keeps its tensors alive."""
        known = self._known
        pinned = known and known[0].holds()
        if known is None or not pinned:
            watch = Watch(on_expiry=self.idle.clear)
            try:
                known = watch, Decoder(body)
            except Unsupported as reason:
                known = watch, str(reason)
            watch_body(body, watch)
            self._known, pinned = known, watch.pin()
        if isinstance(known[1], str):
            raise Unsupported(known[1])
        return known[1], pinned

    @contextlib.contextmanager
    def borrow(self, decoder: Decoder) -> Iterator[Runner]:
        """An idle runner or a new one, so calls never wait for or disturb each other."""
        try:
            runner = self.idle.pop()
        except IndexError:
            runner = Runner(decoder.kernels)
        runner = runner if runner.kernels is decoder.kernels else Runner(decoder.kernels)
        runner.follow_current_stream()
        try:
            yield runner
        except BaseException:
            runner.drain()  # its kernels may still read pages that the caller is about to free
            raise
        if len(self.idle) < MAX_IDLE_RUNNERS:
            self.idle.append(runner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model makes its own


def engine_of(body: nn.Module) -> Engine:
    if vars(body).get(_ENGINE) is None:
        vars(body)[_ENGINE] = Engine()
    return vars(body)[_ENGINE]


def release_memory(model: nn.Module) -> None:
    """Free the CUDA graphs and their scratch, which a model keeps between calls. The next call makes them again."""
    for module in model.modules():
        if engine := vars(module).pop(_ENGINE, None):
            engine.idle.clear()


def set_fusing(model: nn.Module, on: bool) -> None:
    release_memory(model)
    for module in model.modules():
        if hasattr(module, "generate") or type(module).__name__.endswith("DecoderLayer"):
            setattr(module, _MARK, on)


def is_fusing(module: nn.Module) -> bool:
    return module.__dict__.get(_MARK, False)


def is_fusing_body(body: nn.Module) -> bool:
    """Its layers carry the mark, as they do in models that were pickled."""
    layers = body._modules.get("layers")
    return bool(layers) and is_fusing(next(layers.children()))  # type: ignore[union-attr]
