"""A layer of transformers' dynamic caches whose keys and values are in the engine's pages.

It is the caller's own object, with its class changed. Cropping, reordering and copying stay in the pages. Whoever
reads or sets `keys` or `values` turns it back into the stock class, with tensors of its own, so all stock code works.
"""

import copy
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_exq.engine.history import History, Reordered
from hf_exq.nn.kv_cache import QuantizedLayer, QuantizedSlidingLayer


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
        cropped = history.derive(f"crop {count}", None, lambda: history.cropped(-count, self.sliding))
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
        history = self.history

        def select() -> History:
            on_host = indices.cpu() if isinstance(indices, torch.Tensor) else indices
            return history.selected(torch.arange(len(history.sequences), device="cpu")[on_host].tolist())

        if not len(indices):
            return self.unpage().batch_select_indices(indices)
        self.hold(history.derive("select", indices, select))

    def batch_repeat_interleave(self, repeats: int) -> None:
        history = self.history
        rows = (row for row in range(len(history.sequences)) for _ in range(repeats))
        self.hold(history.derive(f"repeat {repeats}", None, lambda: history.selected(rows)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        history, twin = self.history, object.__new__(type(self))
        if id(history) not in memo:
            memo[id(history)] = History(history.format, history.sequences, history.starts)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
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
    layer.index, layer.sliding = index, sliding
    layer.hold(history)
