"""Attention's keys and values, between pages and transformers' cache layers."""

import math
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.paged import OTHER_LENGTHS, OTHER_TENSORS, Paged, serves, stock_attribute
from hf_exq.engine.step.pages import PageFormat
from hf_exq.nn.kv_cache import QuantizedLayer, QuantizedSlidingLayer
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import paged
from hf_exq.ops.attention.paged import UNQUANTIZED, KvShape, entry_bytes
from hf_exq.ops.launch import lending


def keys_and_values(history: History, layer: int, first: int, tables: torch.Tensor | None = None) -> list[torch.Tensor]:
    """Returns a layer's keys and values from column `first` on, with zeros where none are held."""
    format = history.format
    shape, dtype = _shape(format, layer, len(history.sequences), history.length - first)
    lending.make_room(format.home_of(layer).device, 2 * math.prod(shape) * dtype.itemsize)
    both = [torch.empty(shape, dtype=dtype, device=format.home_of(layer).device) for _ in range(2)]
    with history.pages_of(layer, tables) as (queue, pages, sequences):
        paged.transfer(queue, paged.FROM_PAGES, pages, sequences, first, *both)
    return both


def store(history: History, layer: int, keys: torch.Tensor, values: torch.Tensor, tables: torch.Tensor | None) -> None:
    """Copies a layer's last keys and values into the history's pages."""
    if keys.stride() != values.stride() or keys.stride(3) != 1 or (keys.data_ptr() | values.data_ptr()) % 4:
        keys, values = torch.stack([keys, values]).contiguous()
    with history.pages_of(layer, tables) as (queue, pages, sequences):
        paged.transfer(queue, paged.TO_PAGES, pages, sequences, history.length - keys.shape[2], keys, values)


def _shape(format: PageFormat, layer: int, rows: int, columns: int) -> tuple[tuple[int, ...], torch.dtype]:
    own, dtype = format.layers[layer].shape, format.dtype if format.bits == UNQUANTIZED else torch.uint8
    return (rows, own.kv_heads, columns, entry_bytes(own.size, format.bits, dtype) // dtype.itemsize), dtype


def _held(layer: Any, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(layer, StaticLayer):
        return layer.keys[:, :, :length], layer.values[:, :, :length]
    return layer.keys, layer.values


@serves(
    KvShape,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    QuantizedLayer,
    QuantizedSlidingLayer,
    copied=(StaticLayer, StaticSlidingWindowLayer),
)
class PagedKeys(Paged, DynamicLayer):
    keys, values = stock_attribute("keys"), stock_attribute("values")

    @classmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> int:
        if not layer.is_initialized or not (isinstance(layer, StaticLayer) or layer.get_seq_length() == length):
            raise Unsupported(OTHER_LENGTHS)
        both = _held(layer, length)
        expected = (*_shape(format, index, rows, columns := both[0].shape[-2]), format.home_of(index).device)
        if any((each.shape, each.dtype, each.device) != expected for each in both):
            raise Unsupported(OTHER_TENSORS)
        return columns

    @classmethod
    def load(cls, layer: Any, history: History, index: int, tables: torch.Tensor) -> None:
        store(history, index, *_held(layer, history.length), tables)

    def attributes(self, shape: Any) -> dict[str, Any]:
        return {"keys": None, "values": None, "is_initialized": True}

    def tensors(self) -> dict[str, Any]:
        keys, values = keys_and_values(self.history, self.index, self.history.start_of(self.index))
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
        cropped, start = self.cropped(count), history.start_of(self.index)
        if (
            window
            and history.length >= window
            and not (self.record_past and start <= max(0, cropped.length + 1 - window))
        ):
            return self.unpage().crop(count)  # The window's first tokens are gone, so transformers raises.
        self.hold(cropped)
