"""Binds a model to the engine, with the adapters and the cache format that its steps will use."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from hf_exq.engine.model.adapters import AdapterSelection, LoraLayers
from hf_exq.engine.model.decoder import require_stock_body
from hf_exq.engine.model.watch import StaleDescription
from hf_exq.engine.runtime.runner import Runner, StepModel
from hf_exq.engine.runtime.state import engine_of
from hf_exq.nn.stock import Unsupported


class BoundModel:
    """A model's body as it is now. Creating one changes nothing, and raises `Unsupported` if stock code has to run."""

    def __init__(self, body: Any, kv_bits: int, select_adapters: Callable[[LoraLayers], AdapterSelection]) -> None:
        require_stock_body(body)
        self._state = engine_of(body)
        self.decoder, self._pinned, unconfirmed = self._state.describe(body)
        self.kernels = self.decoder.kernels
        for table in self.decoder.tables:  # A graph's replay could not report a file that has changed.
            table.check()
        device_type = self.kernels.device.type
        if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != self.decoder.dtype:
            raise Unsupported("autocast is on, to another dtype than the model's")
        self.adapters = select_adapters(self.decoder.lora_layers)
        self._unconfirmed = unconfirmed + self.adapters.unconfirmed
        self.format = self.decoder.page_format(kv_bits)
        self.step_model = StepModel(self.decoder, self.adapters.table, self.format)

    def confirm(self) -> None:
        """Raises `StaleDescription` if the model has changed. This is slow, so call it while the device is busy."""
        watches, self._unconfirmed = self._unconfirmed, []
        if [watch for watch in watches if not watch.holds()]:  # A list, so that every stale watch expires.
            raise StaleDescription

    def change_detector(self, body: Any) -> Callable[[], bool]:
        """Returns a function that tells whether the model has changed since this call."""
        layers, watches = self.decoder.lora_layers, [self.decoder.watch, *self.adapters.watches]
        active = layers.active()

        def has_changed() -> bool:
            try:
                require_stock_body(body)
                return not all(each.pin() and each.holds() for each in watches) or layers.active() != active
            except Unsupported:
                return True

        return has_changed

    def runner(self, tokens: float = math.inf) -> AbstractContextManager[Runner]:
        """Borrows a runner for steps that have that many tokens in all."""
        return self._state.borrow(self.decoder, tokens)

    @contextmanager
    def steady_runner(self) -> Iterator[Runner]:
        """Borrows a runner whose RoPE has the frequencies of a short text, for all its steps."""
        with self.runner() as runner:
            rotary, device = self.decoder.rotary, self.kernels.device
            rotary.adapt(torch.zeros(1, dtype=self.decoder.dtype, device=device), 0)
            runner.set_rope(rotary.tables(device))
            yield runner
            runner.drain()
