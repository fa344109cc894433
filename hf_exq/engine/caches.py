"""Between transformers' caches and the engine's histories."""

from typing import Any

import torch
from transformers import cache_utils as stock

from hf_exq.engine.history import History
from hf_exq.engine.paged_layer import PagedLayer, page, stock_class
from hf_exq.engine.pages import PageFormat, Sequence
from hf_exq.nn.kv_cache import QuantizedKVCache, QuantizedLayer, QuantizedSlidingLayer
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import UNQUANTIZED, entry_bytes

# The caches that the engine can stand in for, with their full and their sliding layers.
_LAYERS = {
    stock.DynamicCache: (stock.DynamicLayer, stock.DynamicSlidingWindowLayer),
    stock.StaticCache: (stock.StaticLayer, stock.StaticSlidingWindowLayer),
    QuantizedKVCache: (QuantizedLayer, QuantizedSlidingLayer),
}


def bits_of(cache: Any) -> int:
    return cache.bits if isinstance(cache, QuantizedKVCache) else UNQUANTIZED


class CacheView:
    """One call's use of a cache, or of none. Making it changes nothing.

    A dynamic cache's layers get the pages themselves. A static cache's tensors may be in a graph that the caller has
    captured, so they stay the truth: they are copied in, and new tokens are written back.
    """

    def __init__(self, cache: Any, format: PageFormat, rows: int) -> None:
        self._cache, self._format, self._rows = cache, format, rows
        if cache is not None and type(cache) not in _LAYERS:
            raise Unsupported(f"the cache is a {type(cache).__name__}")
        self._layers = [] if cache is None else cache.layers
        self._is_static = type(cache) is stock.StaticCache
        self._slides = self._check_layers() if cache is not None else tuple(map(bool, format.windows))
        self.length = 0 if cache is None else int(cache.get_seq_length())
        self._paged = self._shared_history()
        if self._paged is None and self.length:
            self._check_tensors()
        elif self._paged is not None and len(self._paged.sequences) != rows:
            raise Unsupported("the cache has another number of rows than the input")

    @property
    def sliding(self) -> tuple[bool, ...]:
        """By group, whether tokens are dropped as they leave the window."""
        recording = any(vars(layer).get("record_past") for layer in self._layers) if any(self._slides) else False
        return (False,) * len(self._slides) if recording else self._slides

    def _check_layers(self) -> tuple[bool, ...]:
        cache, format = self._cache, self._format
        if cache.offloading:
            raise Unsupported("the cache is offloaded")
        if len(self._layers) != len(format.layers) and (self._layers or cache.layer_class_to_replicate is None):
            raise Unsupported("the cache has another number of layers than the model")
        full, sliding = _LAYERS[type(cache)]
        slides: dict[int, bool] = {}
        for layer, place in zip(self._layers, format.layers, strict=False):
            kind, window = stock_class(layer), format.windows[place.group]
            fits = kind is full or (
                kind is sliding and (window or 0) > 1 and (self._is_static or layer.sliding_window == window)
            )
            if not fits or slides.setdefault(place.group, kind is sliding) != (kind is sliding):
                raise Unsupported(f"the cache has a {kind.__name__} that keeps other tokens than the model reads")
        return tuple([slides.get(group, False) for group in range(len(format.windows))])

    def _shared_history(self) -> History | None:
        history = self._layers[0].history if self._layers and isinstance(self._layers[0], PagedLayer) else None
        for index, layer in enumerate(self._layers if history else ()):
            if not isinstance(layer, PagedLayer) or layer.history is not history or layer.index != index:
                return None
        return history if history and history.format == self._format else None

    def _tensors(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self._is_static:
            return layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
        return layer.keys, layer.values

    def _check_tensors(self) -> None:
        format = self._format
        held: dict[int, int] = {}  # columns, by group
        dtype = format.dtype if format.bits == UNQUANTIZED else torch.uint8
        for layer, place in zip(self._layers, format.layers, strict=True):
            if not layer.is_initialized or not (self._is_static or layer.get_seq_length() == self.length):
                raise Unsupported("the cache's layers differ in length")
            keys, values = self._tensors(layer)
            columns = held.setdefault(place.group, keys.shape[-2])
            needed = min(self.length, (format.windows[place.group] or self.length + 1) - 1)
            shape = (self._rows, place.kv_heads, columns, entry_bytes(place.head_size, format.bits) // dtype.itemsize)
            expected = (shape, dtype, format.kernels.device)
            if not needed <= columns <= self.length or any(
                (t.shape, t.dtype, t.device) != expected for t in (keys, values)
            ):
                raise Unsupported("the cache's tensors differ from the model's in shape, dtype or device")

    def require_room(self, length: float) -> None:
        for layer, place in zip(self._layers if self._is_static else (), self._format.layers, strict=False):
            window = self._format.windows[place.group] if layer.is_sliding else None
            if length > layer.max_cache_len and layer.max_cache_len != window:
                raise Unsupported("the static cache may be too short")

    def require_computed(self, firsts: list[int]) -> None:
        if self._paged and any(first < each.start for first, each in zip(firsts, self._paged.sequences, strict=True)):
            raise Unsupported("the attention mask uncovers padding that generate() left out, which now counts as zeros")

    def read(self) -> History:
        if self._paged is not None:
            return self._paged
        if not self.length:
            return History(self._format, [Sequence()] * self._rows)
        history = History.of_tensors(self._format, self.length, [self._tensors(layer) for layer in self._layers])
        if not self._is_static:
            self.write(history)  # which frees its tensors
        return history

    def write(self, history: History) -> None:
        self._paged = None  # it may be all that keeps pages alive
        if self._is_static and history.length > self.length:
            # A window that is just full can still be cropped, so it needs its first token, whose page is there.
            history = History(history.format, history.sequences, tuple(0 if at == 1 else at for at in history.starts))
            tables = history.upload_tables()
            for index, layer in enumerate(self._layers):
                layer.update(*history.tensors(index, self.length, tables))
        elif not self._is_static and self._cache is not None:
            if not self._layers:
                self._layers += [stock.DynamicLayer() for _ in self._format.layers]
            for index, layer in enumerate(self._layers):
                page(layer, history, index, self._slides)
        self.length = history.length
