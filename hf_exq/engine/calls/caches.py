"""Converts between transformers' caches and the engine's histories."""

import sys
from collections.abc import Iterator
from typing import Any

from transformers import cache_utils as stock

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import keys_and_values
from hf_exq.engine.calls.layers.paged import OTHER_TENSORS, Paged, kind_of, page, stock_class
from hf_exq.engine.step.pages import PageFormat, Sequence, StatePlace
from hf_exq.nn.kv_cache import QuantizedKVCache, QuantizedLayer
from hf_exq.nn.stock import Unsupported, require_own_methods
from hf_exq.ops.attention.paged import UNQUANTIZED

_CACHES = (stock.DynamicCache, stock.StaticCache, QuantizedKVCache)  # those that the engine can stand in for


def bits_of(cache: Any) -> int:
    return cache.bits if isinstance(cache, QuantizedKVCache) else UNQUANTIZED


class CacheView:
    """Reads and writes a transformers cache (or None) for one call. Creating a view changes nothing.

    A dynamic cache's layers are given the pages themselves. A static cache's tensors may be in a graph that the caller
    has captured, so they are copied into pages, and new tokens are written back.
    """

    def __init__(self, cache: Any, format: PageFormat, rows: int) -> None:
        self._cache, self._format, self._rows = cache, format, rows
        if cache is not None and type(cache) not in _CACHES:
            raise Unsupported(f"the cache is a {type(cache).__name__}")
        self._layers = [] if cache is None else cache.layers
        self._storing = format.storing_layers  # A cache has no entry for the other layers, or an empty one.
        self._is_static = type(cache) is stock.StaticCache
        self._kinds: dict[type[Paged], list[int]] = {}  # the layers of each kind
        self._slides = self._check_layers() if cache is not None else tuple(map(bool, format.windows))
        self.length = 0 if cache is None else int(cache.get_seq_length())
        self._paged = self._shared_history()
        self._loaded = self._paged.loaded if self._paged else self.length
        self._real = (range(sys.maxsize),) * rows
        self._decoder: Any = None
        if self._paged is None and self.length:
            self._starts = self._checked_starts()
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

    def _stored(self) -> Iterator[tuple[int, Any, Any]]:
        """Yields the index, the cache's layer and the place of each layer that stores something."""
        return ((index, self._layers[index], self._format.layers[index]) for index in self._storing if self._layers)

    def _check_layers(self) -> tuple[bool, ...]:
        cache, format = self._cache, self._format
        if cache.offloading:
            raise Unsupported("the cache is offloaded")
        require_own_methods(cache, "update")
        if not self._layers and cache.layer_class_to_replicate is not None and not format.state_bytes:
            require_own_methods(cache, "update", kind=stock.DynamicLayer)
            for index in self._storing:
                kind_of(stock.DynamicLayer(), format.layers[index].shape)
        elif not self._storing[-1] < len(self._layers) <= len(format.layers):
            raise Unsupported("the cache has another number of layers than the model")
        slides: dict[int, bool] = {}
        checked: set[type] = set()
        for index, layer, place in self._stored():
            self._kinds.setdefault(kind_of(layer, place.shape), []).append(index)
            kind = stock_class(layer)
            if isinstance(place, StatePlace):
                if self._is_static:
                    raise Unsupported(f"a recurrent state is in a {kind.__name__} of a {type(cache).__name__}")
                continue
            if kind not in checked:
                require_own_methods(layer, "update", kind=kind)
                checked.add(kind)
            window, is_sliding = format.windows[place.group], layer.is_sliding
            fits = not is_sliding or ((window or 0) > 1 and (self._is_static or layer.sliding_window == window))
            fits &= isinstance(layer, stock.StaticLayer) == self._is_static
            fits &= isinstance(layer, QuantizedLayer) == (format.bits != UNQUANTIZED)
            if not fits or slides.setdefault(place.group, is_sliding) != is_sliding:
                raise Unsupported(f"the cache has a {kind.__name__} that keeps other tokens than the model reads")
        return tuple([slides.get(group, False) for group in range(len(format.windows))])

    def _shared_history(self) -> History | None:
        first = self._layers[self._storing[0]] if self._layers else None
        history = first.history if isinstance(first, Paged) else None
        for index, layer, _ in self._stored() if history else ():
            if not isinstance(layer, Paged) or layer.history is not history or layer.index != index:
                return None
        return history if history and history.format == self._format else None

    def holds(self, history: History | None) -> bool:
        """Whether the cache still holds exactly that history, which was read from it or written to it."""
        return self._cache.layers is self._layers and self._shared_history() is history

    def _checked_starts(self) -> tuple[int, ...]:
        """Checks the cache's tensors, and returns the first column that each group holds."""
        format, length = self._format, self.length
        for kind in self._kinds:
            kind.check_cache(self._cache, self._rows, length)
        held: dict[int, int] = {}  # the number of cached columns in each group
        for index, layer, place in self._stored():
            if (columns := kind_of(layer, place.shape).check(layer, format, index, self._rows, length)) is not None:
                needed = min(length, (format.windows[place.group] or length + 1) - 1)
                if held.setdefault(place.group, columns) != columns or not needed <= columns <= length:
                    raise Unsupported(OTHER_TENSORS)
        return tuple([length - held[group] for group in range(len(format.windows))])

    def require_room(self, length: float) -> None:
        for _, layer, place in self._stored() if self._is_static else ():
            window = self._format.windows[place.group] if layer.is_sliding else None
            if length > layer.max_cache_len and layer.max_cache_len != window:
                raise Unsupported("the static cache may be too short")

    def bind(self, decoder: Any, firsts: list[int], ends: list[int], length: int) -> None:
        """Takes the model's `Decoder`, and where each row's tokens start and end in a mask of `length` columns."""
        self._require_computed(firsts)
        if self._paged and any(kind.reads_padding for kind in self._kinds):
            for first, real in zip(firsts, self._paged.real, strict=True):
                if min(first, self.length) != min(real.start, self.length):
                    raise Unsupported("the attention mask has other padding than the cache was made with")
        self._decoder = decoder
        self._real = tuple(
            [range(first, end if end < length else sys.maxsize) for first, end in zip(firsts, ends, strict=True)]
        )

    def _require_computed(self, firsts: list[int]) -> None:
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
        history = History.unfilled(self._format, self._rows, self.length, self._starts).noting(self._real, self._loaded)
        tables = history.upload_tables()
        for index, layer, place in self._stored():
            kind_of(layer, place.shape).load(layer, history, index, tables)
        for kind, indices in self._kinds.items():
            kind.finish_loading(self._cache, history, indices, self._decoder)
        if not self._is_static:
            self.write(history)  # This frees the cache's own tensors.
        return history

    def write(self, history: History) -> None:
        self._paged = None  # This may be the last reference to old pages.
        if self._is_static and history.length > self.length:
            # A window that is exactly full can still be cropped, so it needs its first token, whose page is still held.
            history = History(history.format, history.sequences, tuple(0 if at == 1 else at for at in history.starts))
            tables = history.upload_tables()
            for index, layer, _ in self._stored():
                layer.update(*keys_and_values(history, index, self.length, tables))
        elif not self._is_static and self._cache is not None:
            if not self._layers:
                self._layers += [stock.DynamicLayer() for _ in range(self._storing[-1] + 1)]
            history.noting(self._real, min(self._loaded, history.length))
            for index, layer, _ in self._stored():
                page(layer, history, index, self._slides)
            for kind, indices in self._kinds.items():
                kind.finish_writing(self._cache, history, indices)
        self.length = history.length

    def let_go(self) -> None:
        """Empties a cache that nobody will read again, to free its pages and states."""
        self._paged = None
        self._layers.clear()
