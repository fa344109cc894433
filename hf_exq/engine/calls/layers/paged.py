"""Layers of transformers' dynamic caches whose keys, values or states live in the engine's pages.

A paged layer is the caller's own object with its class swapped. Cropping, reordering and copying work on the pages.
Reading or setting its tensors turns it back into the stock class, with real tensors, so all stock code still works.
"""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hf_exq.engine.calls.history import History, Reordered
from hf_exq.engine.step.pages import PageFormat
from hf_exq.log import warn_once
from hf_exq.nn.stock import Unsupported

OTHER_LENGTHS = "the cache's layers differ in length"
OTHER_TENSORS = "the cache's tensors differ from the model's in shape, dtype or device"
Kind = TypeVar("Kind", bound="type[Paged]")

_paged_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_stays_paged = True


def stock_attribute(name: str) -> property:
    return property(
        lambda layer: getattr(layer.unpage(), name), lambda layer, value: setattr(layer.unpage(), name, value)
    )


def require_tensor(tensor: torch.Tensor | None, shape: tuple[int, ...], format: PageFormat, layer: int) -> None:
    """Raises `Unsupported` unless a cache's tensor has this shape, the model's dtype and the layer's device."""
    expected = shape, format.dtype, format.home_of(layer).device
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != expected:
        raise Unsupported(OTHER_TENSORS)


class Paged(ABC):
    """Each subclass is for one kind of thing that mixers keep. `serves` registers it."""

    stock: type
    history: History
    index: int
    sliding: tuple[bool, ...]  # whether each group's layers keep only a window
    reads_padding = False  # whether what it keeps of a token depends on the padding before it

    @classmethod
    @abstractmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> int | None:
        """Raises `Unsupported` unless `load` can take this layer. Returns how many columns it holds, if it has any."""

    @classmethod
    @abstractmethod
    def load(cls, layer: Any, history: History, index: int, tables: torch.Tensor) -> None:
        """Copies a layer's tensors into the history's pages. `tables` is from `upload_tables`."""

    # A cache's view calls the next three once for each kind, with the `indices` of that kind's layers.

    @classmethod
    def check_cache(cls, cache: Any, rows: int, length: int) -> None:
        """Raises `Unsupported` unless `finish_loading` can take what the cache holds outside its layers."""
        return None

    @classmethod
    def finish_loading(cls, cache: Any, history: History, indices: list[int], decoder: Any) -> None:
        """Follows `load`, to compute what needs the whole cache or the model's `Decoder`."""
        return None

    @classmethod
    def finish_writing(cls, cache: Any, history: History, indices: list[int]) -> None:
        """Updates what the cache holds outside its layers, after they were given the history."""
        return None

    @abstractmethod
    def attributes(self, shape: Any) -> dict[str, Any]:
        """Returns the plain attributes of a stock layer that holds tokens, with None for each tensor."""

    @abstractmethod
    def tensors(self) -> dict[str, Any]:
        """Copies the pages out into the attributes that the stock class has."""

    def unpage(self) -> Any:
        tensors, attributes = self.tensors(), self.__dict__
        self.__class__ = self.stock
        _paged_layers.discard(self)
        attributes.update(tensors)
        del attributes["history"], attributes["index"], attributes["sliding"]
        return self

    def hold(self, history: History) -> None:
        self.history = history

    def get_seq_length(self) -> int:
        return self.history.length

    def cropped(self, count: int) -> History:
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
            memo[id(history)] = history.selected(range(len(history.sequences)))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        _paged_layers.add(twin)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unpage().__reduce_ex__(protocol)


_kinds: dict[tuple[type, type], type[Paged]] = {}  # by the class of what a mixer keeps, and the stock layer's class


def serves(shape: type, *stock: type, copied: tuple[type, ...] = ()) -> Callable[[Kind], Kind]:
    """Registers a class for the `stock` layers of mixers that keep such a `shape`. `copied` ones keep their tensors."""

    def register(kind: Kind) -> Kind:
        for each in stock:
            name = f"{kind.__name__}In{each.__name__}"
            _kinds[shape, each] = type(name, (kind, each), {"__module__": kind.__module__, "stock": each})
        _kinds.update({(shape, each): kind for each in copied})
        return kind

    return register


def stock_class(layer: Any) -> Any:
    return layer.stock if isinstance(layer, Paged) else type(layer)


def kind_of(layer: Any, shape: Any) -> type[Paged]:
    """Returns the class that keeps such a `shape` in that cache layer."""
    if (kind := _kinds.get((type(shape), stock_class(layer)))) is None:
        raise Unsupported(f"the cache has a {stock_class(layer).__name__} where the model keeps something else")
    return kind


def page(layer: Any, history: History, index: int, sliding: tuple[bool, ...]) -> None:
    """Makes `history` the contents of a cache layer, and swaps the layer's class if it is not paged yet."""
    if not isinstance(layer, Paged):
        format = history.format
        layer.__class__ = kind_of(layer, shape := format.layers[index].shape)
        vars(layer).update(layer.attributes(shape), device=format.home_of(index).device, dtype=format.dtype)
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
