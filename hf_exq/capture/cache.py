"""A static cache for a captured forward, which mirrors the caller's `DynamicCache`.

After each step, the caller's layers hold views of the static tensors. So the caller's cache is always right, nothing is
stored twice, and any step may run without the graph instead.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils as stock

from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import lending

GRANULE = 256  # The capacity's step, in slots. Attention reads unused slots too, and each new size costs a capture.
_ATTENTION_LAYERS = (stock.DynamicLayer, stock.DynamicSlidingWindowLayer)
_STATE_LAYERS = ("LinearAttentionLayer", "DummyLayer")


def require_mirrorable(cache: Any) -> None:
    if type(cache) is not stock.DynamicCache:
        raise Unsupported("use_cache is False" if cache is None else f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unsupported("the cache is offloaded")
    for layer in cache.layers:
        if type(layer) not in _ATTENTION_LAYERS and type(layer).__name__ not in _STATE_LAYERS:
            raise Unsupported(f"the cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Unsupported("the cache records its past")
    if cache.layers and not any(type(layer) in _ATTENTION_LAYERS for layer in cache.layers):
        raise Unsupported("the model has no attention")


def _has_tokens(layer: Any) -> bool:
    return type(layer) in _ATTENTION_LAYERS and layer.is_initialized and layer.keys.ndim == 4


def length_of(cache: Any) -> int:
    if (layer := next(filter(_has_tokens, cache.layers), None)) is None:
        raise Unsupported("the model left its cache empty")
    return layer.get_seq_length()


def capacity_for(length: int, steps: int) -> int:
    """Returns a capacity for these steps, or enough of them to repay a capture. Similar lengths get the same one."""
    wanted = length + min(steps, max(2 * GRANULE, length // 4))
    granule = max(GRANULE, 1 << wanted.bit_length() >> 4)
    return -(-wanted // granule) * granule


def _window(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def _oldest(window: int | None, length: int) -> int:
    """Returns the first slot that the next token attends to. A dynamic layer holds nothing before it."""
    return max(0, length - window + 1) if window else 0


class _AttentionLayer(stock.StaticLayer):
    """Holds the slots from `first` on. transformers' sliding layer counts in Python, which a graph cannot replay."""

    def __init__(self, like: Any, length: int, capacity: int, position: torch.Tensor) -> None:
        self.window = _window(like)
        self.first = _oldest(self.window, length) // GRANULE * GRANULE
        super().__init__(max_cache_len=capacity - self.first)
        self.is_sliding, self.is_initialized, self.is_updated = like.is_sliding, True, False
        self.cumulative_length, self.device, self.dtype = position, like.keys.device, like.keys.dtype
        self.keys, self.values = (
            each.new_zeros(*each.shape[:2], self.max_cache_len, each.shape[3]) for each in (like.keys, like.values)
        )
        self._lent: tuple[Any, Any] = None, None

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_updated or key_states.shape[2] != 1:
            raise Unsupported("a step adds more than one token to a layer of the cache")
        slot = (self.cumulative_length - self.first if self.first else self.cumulative_length).view(1)
        self.is_updated = True
        return self.keys.index_copy_(2, slot, key_states), self.values.index_copy_(2, slot, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.first

    def get_seq_length(self) -> torch.Tensor:
        return self.cumulative_length + 1 if self.is_updated else self.cumulative_length

    def _held(self, length: int) -> slice:
        return slice(_oldest(self.window, length) - self.first, length - self.first)

    def load(self, layer: Any, length: int) -> None:
        if layer.keys is not self._lent[0] or layer.values is not self._lent[1]:
            for own, given in ((self.keys, layer.keys), (self.values, layer.values)):
                held = own[:, :, self._held(length)]
                if layer.get_seq_length() != length or given.shape != held.shape:
                    raise Unsupported("the cache's layers differ in length")
                held.copy_(given)

    def fill_unused(self, length: int, value: float) -> None:
        held = self._held(length)
        for unused in (slice(held.start), slice(held.stop, None)):
            self.keys[:, :, unused].zero_()
            self.values[:, :, unused].fill_(value)

    def lend(self, layer: Any, length: int) -> None:
        held = self._held(length)
        self._lent = layer.keys, layer.values = self.keys[:, :, held], self.values[:, :, held]
        if self.is_sliding:
            layer.cumulative_length = length

    def take_back(self, layer: Any) -> None:
        if layer.keys is self._lent[0]:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def _leaves(layer: Any) -> list[Any]:
    return [leaf for value in vars(layer).values() for leaf in (value.values() if type(value) is dict else [value])]


def _mapped(layer: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if type(value) is dict:
            return {key: visit(each) for key, each in value.items()}
        return function(value) if isinstance(value, torch.Tensor) else copy.copy(value)

    return visit(vars(layer))


def _outline(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if isinstance(value, torch.Tensor) else repr(value)


class _StateLayer:
    """A layer that holds no tokens: a recurrent state, which a step changes in place, or nothing."""

    def __init__(self, like: Any) -> None:
        self.layer = copy.copy(like)
        vars(self.layer).update(_mapped(like, torch.clone))
        self._leaves = _leaves(self.layer)

    def is_in_place(self) -> bool:
        pairs = zip(_leaves(self.layer), self._leaves, strict=True)
        return all(now is then if isinstance(now, torch.Tensor) else now == then for now, then in pairs)

    def load(self, layer: Any, length: int) -> None:
        for own, given in zip(self._leaves, _leaves(layer), strict=True):
            if isinstance(own, torch.Tensor) and own is not given:
                own.copy_(given)

    def lend(self, layer: Any, length: int) -> None:
        vars(layer).update(_mapped(self.layer, lambda tensor: tensor))

    def take_back(self, layer: Any) -> None:
        vars(layer).update(_mapped(layer, torch.clone))


def layout_of(cache: Any, length: int) -> tuple[Any, ...]:
    """Returns everything that decides the shape of this cache's mirror, except its capacity."""
    layout = []
    for layer in cache.layers:
        if _has_tokens(layer):
            oldest = _oldest(_window(layer), length)
            tensors = [_outline(each[:, :, :0]) for each in (layer.keys, layer.values)]
            layout.append((_window(layer), oldest > 0, oldest // GRANULE, *tensors))
        else:
            layout.append((type(layer), *map(_outline, _leaves(layer))))
    return tuple(layout)


class StaticMirror(stock.StaticCache):
    """A step reads its position from the device and does not advance it, so the same step can run twice."""

    def __init__(self, cache: Any, length: int, capacity: int, device: torch.device) -> None:
        held = sum(leaf.nbytes for layer in cache.layers for leaf in _leaves(layer) if isinstance(leaf, torch.Tensor))
        slot = sum(
            each[:, :, :1].nbytes for own in filter(_has_tokens, cache.layers) for each in (own.keys, own.values)
        )
        lending.make_room(device, held + (capacity - length) * slot)
        self._position = torch.zeros((), dtype=torch.long, device=device)
        self._parts: list[Any] = [
            _AttentionLayer(layer, length, capacity, self._position) if _has_tokens(layer) else _StateLayer(layer)
            for layer in cache.layers
        ]
        self._slots = [part for part in self._parts if isinstance(part, _AttentionLayer)]
        stock.Cache.__init__(self, layers=[getattr(part, "layer", part) for part in self._parts])
        # A mask that ignores the window is wrong only once a token has left it, so that length forces a new capture.
        windows = [part.window for part in self._slots if part.window and part.window > length]
        self.length_limit = min([capacity, *windows])
        tensors = [leaf for layer in self.layers for leaf in _leaves(layer) if isinstance(leaf, torch.Tensor)]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)

    def load(self, cache: Any, length: int) -> None:
        """Copies in the caller's layers that changed since the last step, as they do in beam search."""
        self._position.fill_(length)
        for part, layer in zip(self._parts, cache.layers, strict=True):
            part.load(layer, length)

    def fill_unused(self, length: int, value: float) -> None:
        for part in self._slots:
            part.fill_unused(length, value)

    def run(self, forward: Callable[[], Any]) -> Any:
        for part in self._slots:
            part.is_updated = False
        output = forward()
        if not all(
            part.is_updated if isinstance(part, _AttentionLayer) else part.is_in_place() for part in self._parts
        ):
            raise Unsupported("the model does not update its cache in place")
        return output

    def lend(self, cache: Any, length: int) -> None:
        for part, layer in zip(self._parts, cache.layers, strict=True):
            part.lend(layer, length)

    def take_back(self, cache: Any, states_only: bool = False) -> None:
        """Replaces the views in the caller's cache with copies, so that the mirror can be reused."""
        for part, layer in zip(self._parts, cache.layers, strict=True):
            if not states_only or isinstance(part, _StateLayer):
                part.take_back(layer)
