"""A layer of transformers' dynamic caches whose keys and values are in the engine's pages.

It is the caller's own object, with its class changed. Cropping, reordering and copying stay in the pages. Whoever
reads or sets `keys` or `values` turns it back into the stock class, with tensors of its own, so all stock code works.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_exq.engine.history import History, Reordered
from hf_exq.log import warn_once
from hf_exq.nn.kv_cache import QuantizedLayer, QuantizedSlidingLayer

_paged_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_stays_paged = True


def _stock_attribute(name: str) -> property:
    return property(
        lambda layer: getattr(layer.unpage(), name), lambda layer, value: setattr(layer.unpage(), name, value)
    )


class PagedLayer(DynamicLayer):
    history: History
    index: int
    sliding: tuple[bool, ...]  # by group, whether the cache's layers are

    keys, values = _stock_attribute("keys"), _stock_attribute("values")

    def unpage(self) -> Any:
        history, attributes = self.history, self.__dict__
        keys, values = history.tensors(self.index, history.starts[history.format.layers[self.index].group])
        self.__class__ = stock_class(self)
        _paged_layers.discard(self)
        attributes.update(keys=keys, values=values)
        del attributes["history"], attributes["index"], attributes["sliding"]
        return self

    def hold(self, history: History) -> None:
        self.history = history
        if self.is_sliding:
            self.cumulative_length = history.length

    def get_seq_length(self) -> int:
        return self.history.length

    def crop(self, *args: Any, **kwargs: Any) -> None:
        history, count = self.history, args[0] if args and not kwargs else None
        window = self.sliding_window if self.is_sliding else None
        if not isinstance(count, int) or not -history.length < count <= 0:
            return self.unpage().crop(*args, **kwargs)
        cropped = history.derive(("crop", count), None, lambda: history.cropped(-count, self.sliding))
        start = history.starts[history.format.layers[self.index].group]
        if (
            window
            and history.length >= window
            and not (self.record_past and start <= max(0, cropped.length + 1 - window))
        ):
            return self.unpage().crop(count)  # the window's first tokens are gone, and transformers says so
        self.hold(cropped)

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


_PAGED = {
    stock: type(f"Paged{stock.__name__}", (PagedLayer, stock), {"__module__": __name__})
    for stock in (DynamicSlidingWindowLayer, QuantizedLayer, QuantizedSlidingLayer)
} | {DynamicLayer: PagedLayer}
_STOCK = {paged: stock for stock, paged in _PAGED.items()}


def stock_class(layer: Any) -> Any:
    return _STOCK.get(type(layer), type(layer))


def page(layer: Any, history: History, index: int, sliding: tuple[bool, ...]) -> None:
    """Makes `history` the contents of a layer, paged or not."""
    if type(layer) in _PAGED:
        device, dtype = history.format.kernels.device, history.format.dtype
        vars(layer).update(keys=None, values=None, is_initialized=True, device=device, dtype=dtype)
        layer.__class__ = _PAGED[type(layer)]
        _paged_layers.add(layer)
    layer.index, layer.sliding = index, sliding
    layer.hold(history)
    if not _stays_paged:
        layer.unpage()


@torch.compiler.assume_constant_result  # so it really runs while the compiler traces; an argument would be guarded
def unpage_for_compiler() -> None:
    """A compiled forward cannot read pages, and may be given any cache, now or later."""
    global _stays_paged
    for layer in list(_paged_layers):
        layer.unpage()
        _stays_paged = False
        warn_once("caches are now copied in and out of each fused call, which is slower, as a model was compiled.")
