"""Converts between transformers' caches and the engine's histories."""

from typing import Any

import torch
from transformers import cache_utils as stock

from hf_exq.engine.calls.history import History, Tensors
from hf_exq.engine.calls.paged_layer import Paged, page, stock_class
from hf_exq.engine.step.pages import PageFormat, Sequence, StatePlace
from hf_exq.nn.kv_cache import QuantizedKVCache, QuantizedLayer, QuantizedSlidingLayer
from hf_exq.nn.stock import Unsupported, require_own_methods
from hf_exq.ops.attention.paged import UNQUANTIZED, entry_bytes

# The caches that the engine can stand in for, with their full and their sliding layers.
_LAYERS = {
    stock.DynamicCache: (stock.DynamicLayer, stock.DynamicSlidingWindowLayer),
    stock.StaticCache: (stock.StaticLayer, stock.StaticSlidingWindowLayer),
    QuantizedKVCache: (QuantizedLayer, QuantizedSlidingLayer),
}


def bits_of(cache: Any) -> int:
    return cache.bits if isinstance(cache, QuantizedKVCache) else UNQUANTIZED


class CacheView:
    """Reads and writes a transformers cache (or None) for one call. Creating a view changes nothing.

    A dynamic cache's layers are given the pages themselves. A static cache's tensors may be in a graph that the caller
    has captured, so they are copied into pages, and new tokens are written back.
    """

    def __init__(self, cache: Any, format: PageFormat, rows: int) -> None:
        self._cache, self._format, self._rows = cache, format, rows
        if cache is not None and type(cache) not in _LAYERS:
            raise Unsupported(f"the cache is a {type(cache).__name__}")
        self._layers = [] if cache is None else cache.layers
        # Layers that reuse earlier ones' keys and values come last. A cache has no entry for them, or a DummyLayer.
        self._places = [place for place in format.layers if isinstance(place, StatePlace) or not place.is_shared]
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
        """For each group of layers, whether tokens are dropped as they leave the window."""
        recording = any(vars(layer).get("record_past") for layer in self._layers) if any(self._slides) else False
        return (False,) * len(self._slides) if recording else self._slides

    @property
    def recorded_states(self) -> int | None:
        """For how many of an input's last tokens the cache keeps recurrent states until a crop, or None."""
        layers = self._layers if self._format.state_bytes else ()
        counts = [vars(layer).get("recurrent_states_to_keep") for layer in layers if vars(layer).get("record_past")]
        return max((count for count in counts if count is not None), default=None)

    def _check_layers(self) -> tuple[bool, ...]:
        cache, format = self._cache, self._format
        if cache.offloading:
            raise Unsupported("the cache is offloaded")
        grows = not self._layers and cache.layer_class_to_replicate is not None and not format.state_bytes
        held = [layer for layer in self._layers if type(layer).__name__ != "DummyLayer"]
        if not grows and (len(held) != len(self._places) or held != self._layers[: len(held)]):
            raise Unsupported("the cache has another number of layers than the model")
        full, sliding = _LAYERS[type(cache)]
        require_own_methods(cache, "update")
        for layer in {stock_class(layer): layer for layer in held}.values():
            if (kind := stock_class(layer)) in (full, sliding):
                require_own_methods(layer, "update", kind=kind)
        if grows:
            require_own_methods(cache, "update", kind=full)
        slides: dict[int, bool] = {}
        for layer, place in zip(held, self._places, strict=False):
            kind = stock_class(layer)
            if isinstance(place, StatePlace):
                if kind is not stock.LinearAttentionLayer or self._is_static:
                    raise Unsupported(f"a recurrent state is in a {kind.__name__} of a {type(cache).__name__}")
                continue
            window = format.windows[place.group]
            fits = kind is full or (
                kind is sliding and (window or 0) > 1 and (self._is_static or layer.sliding_window == window)
            )
            if not fits or slides.setdefault(place.group, kind is sliding) != (kind is sliding):
                raise Unsupported(f"the cache has a {kind.__name__} that keeps other tokens than the model reads")
        return tuple([slides.get(group, False) for group in range(len(format.windows))])

    def _shared_history(self) -> History | None:
        history = self._layers[0].history if self._layers and isinstance(self._layers[0], Paged) else None
        for index, layer in enumerate(self._layers[: len(self._places)] if history else ()):
            if not isinstance(layer, Paged) or layer.history is not history or layer.index != index:
                return None
        return history if history and history.format == self._format else None

    def holds(self, history: History | None) -> bool:
        """Whether the cache still holds exactly that history, which was read from it or written to it."""
        return self._cache.layers is self._layers and self._shared_history() is history

    def _tensors(self, layer: Any, place: Any) -> Tensors:
        if isinstance(layer, stock.LinearAttentionLayer):
            inputs = layer.conv_states[0]  # While the layer records, this has every input since the last crop.
            inputs = torch.nn.functional.pad(inputs, (place.shape.taps - inputs.shape[-1], 0))
            return (inputs, layer.recurrent_states[0]) if place.shape.matrices else (inputs,)
        if self._is_static:
            return layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
        return layer.keys, layer.values

    def _check_tensors(self) -> None:
        format = self._format
        held: dict[int, int] = {}  # the number of cached columns in each group
        dtype = format.dtype if format.bits == UNQUANTIZED else torch.uint8
        for layer, place in zip(self._layers, self._places, strict=False):
            if isinstance(place, StatePlace):
                self._check_state(layer, place)
                continue
            if not layer.is_initialized or not (self._is_static or layer.get_seq_length() == self.length):
                raise Unsupported("the cache's layers differ in length")
            keys, values = self._tensors(layer, place)
            columns = held.setdefault(place.group, keys.shape[-2])
            needed = min(self.length, (format.windows[place.group] or self.length + 1) - 1)
            shape = (self._rows, place.kv_heads, columns, entry_bytes(place.head_size, format.bits) // dtype.itemsize)
            expected = (shape, dtype, format.partitions[place.partition].device)
            if not needed <= columns <= self.length or any(
                (t.shape, t.dtype, t.device) != expected for t in (keys, values)
            ):
                raise Unsupported("the cache's tensors differ from the model's in shape, dtype or device")

    def _check_state(self, layer: Any, place: StatePlace) -> None:
        length = int(getattr(layer, "cumulative_length_linear", self.length))
        has_matrices = layer.is_recurrent_states_initialized[0] == bool(place.shape.matrices)
        if not (layer.has_previous_state[0] and has_matrices and length == self.length):
            raise Unsupported("the cache's layers differ in length")
        expected = [(self._rows, *shape) for shape in place.shape.shapes]
        if [tensor.shape for tensor in self._tensors(layer, place)] != expected:
            raise Unsupported("the cache's tensors differ from the model's in shape, dtype or device")

    def require_room(self, length: float) -> None:
        for layer, place in zip(self._layers if self._is_static else (), self._places, strict=False):
            window = self._format.windows[place.group] if layer.is_sliding else None
            if length > layer.max_cache_len and layer.max_cache_len != window:
                raise Unsupported("the static cache may be too short")

    def require_computed(self, firsts: list[int]) -> None:
        if self._paged and any(first < each.start for first, each in zip(firsts, self._paged.sequences, strict=True)):
            raise ValueError(
                "The attention_mask uncovers left padding, which generate() did not compute for this cache. "
                "Pass the prompt's mask with a 1 for each later token, or load with ExqConfig(fast_decode=False)."
            )

    def read(self) -> History:
        if self._paged is not None:
            return self._paged
        if not self.length:
            return History(self._format, [Sequence()] * self._rows)
        history = History.of_tensors(self._format, self.length, list(map(self._tensors, self._layers, self._places)))
        if not self._is_static:
            self.write(history)  # This frees the cache's own tensors.
        return history

    def write(self, history: History) -> None:
        self._paged = None  # This may be the last reference to old pages.
        if self._is_static and history.length > self.length:
            # A window that is exactly full can still be cropped, so it needs its first token, whose page is still held.
            history = History(history.format, history.sequences, tuple(0 if at == 1 else at for at in history.starts))
            tables = history.upload_tables()
            for index, layer in enumerate(self._layers[: len(self._places)]):
                layer.update(*history.tensors(index, self.length, tables))
        elif not self._is_static and self._cache is not None:
            if not self._layers:
                self._layers += [stock.DynamicLayer() for _ in self._places]
            for index, layer in enumerate(self._layers[: len(self._places)]):
                page(layer, history, index, self._slides)
        self.length = history.length

    def let_go(self) -> None:
        """Empties a cache that nobody will read again, to free its pages and states."""
        self._paged = None
        self._layers.clear()
