"""Layers of transformers' dynamic caches whose keys, values or states live in the engine's pages.

A paged layer is the caller's own object with its class swapped. Cropping, reordering and copying work on the pages.
Reading or setting its tensors turns it back into the stock class, with real tensors, so all stock code still works.
"""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from hf_exq.engine.calls.history import History, Reordered
from hf_exq.engine.step.pages import LayerPlace, StatePlace
from hf_exq.log import warn_once
from hf_exq.nn.kv_cache import QuantizedLayer, QuantizedSlidingLayer

_paged_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_stays_paged = True


def _stock_attribute(name: str) -> property:
    return property(
        lambda layer: getattr(layer.unpage(), name), lambda layer, value: setattr(layer.unpage(), name, value)
    )


class Paged(ABC):
    history: History
    index: int
    sliding: tuple[bool, ...]  # whether each group's layers keep only a window

    @abstractmethod
    def _tensors(self) -> dict[str, Any]:
        """Copies the pages out into the attributes that the stock class has."""

    def unpage(self) -> Any:
        tensors, attributes = self._tensors(), self.__dict__
        self.__class__ = stock_class(self)
        _paged_layers.discard(self)
        attributes.update(tensors)
        del attributes["history"], attributes["index"], attributes["sliding"]
        return self

    def hold(self, history: History) -> None:
        self.history = history

    def get_seq_length(self) -> int:
        return self.history.length

    def _cropped(self, count: int) -> History:
        history = self.history
        return history.derive(("crop", count), None, lambda: history.cropped(-count, self.sliding))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        history = self.history
        self.hold(history.derive("reorder", beam_idx, lambda: Reordered(history, beam_idx)))

    def batch_select_indices(self, indices: Any) -> None:
        on_host = indices.cpu() if isinstance(indices, torch.Tensor) else indices
        self._select(lambda rows: rows[on_host], "batch_select_indices", indices)

    def batch_repeat_interleave(self, repeats: Any) -> None:
        on_host = repeats.cpu() if isinstance(repeats, torch.Tensor) else repeats
        self._select(lambda rows: rows.repeat_interleave(on_host), "batch_repeat_interleave", repeats)

    def _select(self, choose: Callable[[torch.Tensor], torch.Tensor], method: str, argument: Any) -> None:
        history = self.history
        rows = choose(torch.arange(len(history.sequences), device="cpu"))
        if rows.ndim != 1 or not len(rows):
            return getattr(self.unpage(), method)(argument)
        self.hold(history.derive(("select", rows.tolist()), None, lambda: history.selected(rows.tolist())))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        history, twin = self.history, object.__new__(type(self))
        if id(history) not in memo:
            memo[id(history)] = History(history.format, history.sequences, history.starts)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        _paged_layers.add(twin)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unpage().__reduce_ex__(protocol)


class PagedLayer(Paged, DynamicLayer):
    keys, values = _stock_attribute("keys"), _stock_attribute("values")

    @staticmethod
    def attributes(place: LayerPlace) -> dict[str, Any]:
        return {"keys": None, "values": None, "is_initialized": True}

    def _tensors(self) -> dict[str, Any]:
        history = self.history
        keys, values = history.tensors(self.index, history.starts[history.format.layers[self.index].group])
        return {"keys": keys, "values": values}

    def hold(self, history: History) -> None:
        self.history = history
        if self.is_sliding:
            self.cumulative_length = history.length

    def crop(self, *args: Any, **kwargs: Any) -> None:
        history, count = self.history, args[0] if args and not kwargs else None
        window = self.sliding_window if self.is_sliding else None
        if not isinstance(count, int) or not -history.length < count <= 0:
            return self.unpage().crop(*args, **kwargs)
        cropped = self._cropped(count)
        start = history.starts[history.format.layers[self.index].group]
        if (
            window
            and history.length >= window
            and not (self.record_past and start <= max(0, cropped.length + 1 - window))
        ):
            return self.unpage().crop(count)  # The window's first tokens are gone, so transformers raises.
        self.hold(cropped)


class PagedStateLayer(Paged, LinearAttentionLayer):
    conv_states, recurrent_states = _stock_attribute("conv_states"), _stock_attribute("recurrent_states")
    cumulative_length_linear = _stock_attribute("cumulative_length_linear")

    @staticmethod
    def attributes(place: StatePlace) -> dict[str, Any]:
        settings = {"is_conv_states_initialized": True, "has_previous_state": True}
        settings |= {"is_recurrent_states_initialized": bool(place.shape.matrices)}
        own = {name: {0: value} for name, value in settings.items()}
        return own | {"conv_states": None, "recurrent_states": None, "conv_kernel_size": {0: place.shape.taps}}

    def _tensors(self) -> dict[str, Any]:
        """A recording stock layer also keeps earlier convolution inputs, and the matrices after recent tokens."""
        history, own = self.history, vars(self)
        first = history.length
        while self.record_past and history.has_states(first - 1):
            first -= 1
        inputs, *others = zip(*(history.states(self.index, at) for at in range(first, history.length + 1)), strict=True)
        matrices = others[0] if others else (None,)
        tensors: dict[str, Any] = {
            "conv_states": {0: torch.cat([inputs[0], *(each[..., -1:] for each in inputs[1:])], dim=-1)},
            "recurrent_states": {0: matrices[-1]},
        }
        if "recurrent_states_history" in own:
            tensors["recurrent_states_history"] = {0: list(matrices[:-1])}
        if "cumulative_length_linear" in own:  # transformers 5.17 has neither attribute.
            tensors["cumulative_length_linear"] = torch.tensor(history.length, device=inputs[0].device)
        return tensors

    def crop(self, tokens_to_remove: Any) -> None:
        count, history = tokens_to_remove, self.history
        if self.record_past and isinstance(count, int) and count <= 0 and history.has_states(history.length + count):
            return self.hold(self._cropped(count))
        return self.unpage().crop(count)


_PAGED: dict[type, Any] = {
    stock: type(f"Paged{stock.__name__}", (PagedLayer, stock), {"__module__": __name__})
    for stock in (DynamicSlidingWindowLayer, QuantizedLayer, QuantizedSlidingLayer)
} | {DynamicLayer: PagedLayer, LinearAttentionLayer: PagedStateLayer}
_STOCK = {paged: stock for stock, paged in _PAGED.items()}


def stock_class(layer: Any) -> Any:
    return _STOCK.get(type(layer), type(layer))


def page(layer: Any, history: History, index: int, sliding: tuple[bool, ...]) -> None:
    """Makes `history` the contents of a cache layer, and swaps the layer's class if it is not paged yet."""
    if type(layer) in _PAGED:
        layer.__class__ = _PAGED[type(layer)]
        format = history.format
        vars(layer).update(
            layer.attributes(format.layers[index]), device=format.home_of(index).device, dtype=format.dtype
        )
        _paged_layers.add(layer)
    layer.index, layer.sliding = index, sliding
    layer.hold(history)
    if not _stays_paged:
        layer.unpage()


@torch.compiler.assume_constant_result  # This makes it run during tracing, rather than be traced.
def unpage_for_compiler() -> None:
    """Turns every paged layer back into a stock one, because a compiled forward cannot read pages."""
    global _stays_paged
    for layer in list(_paged_layers):
        layer.unpage()
        _stays_paged = False
        warn_once("caches are now copied in and out of each fused call, which is slower, as a model was compiled.")
