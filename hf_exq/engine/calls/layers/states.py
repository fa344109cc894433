"""Recurrent states, between pages and transformers' cache layers."""

from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.paged import OTHER_LENGTHS, OTHER_TENSORS, Paged, serves, stock_attribute
from hf_exq.engine.step.pages import PageFormat
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.recurrence import StateShape


def states_after(history: History, layer: int, length: int) -> list[torch.Tensor]:
    """Returns a layer's state after `length` columns: tensors of its `shapes`, with a row for each sequence."""
    return list(map(torch.stack, zip(*_views(history, layer, length), strict=True)))


def _views(history: History, layer: int, length: int) -> list[list[torch.Tensor]]:
    offset, shape, partition = history.format.layers[layer]
    pages = [dict(each.states)[length][partition] for each in history.sequences]
    return [shape.views(page.memory[offset:], history.format.dtype) for page in pages]


def _held(layer: Any, shape: StateShape) -> list[torch.Tensor]:
    """While a layer records, its `conv_states` have every input since the last crop."""
    inputs = [
        torch.nn.functional.pad(layer.conv_states[number], (window.taps - layer.conv_states[number].shape[-1], 0))
        for number, window in enumerate(shape.windows)
    ]
    return [*inputs, layer.recurrent_states[0]] if shape.matrices else inputs


@serves(StateShape, LinearAttentionLayer)
class PagedStates(Paged, LinearAttentionLayer):
    conv_states, recurrent_states = stock_attribute("conv_states"), stock_attribute("recurrent_states")
    cumulative_length_linear = stock_attribute("cumulative_length_linear")

    @classmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> None:
        shape = format.layers[index].shape
        has_inputs = all(layer.has_previous_state.get(number) for number in range(len(shape.windows)))
        has_matrices = layer.is_recurrent_states_initialized[0] == bool(shape.matrices)
        if not (has_inputs and has_matrices and int(getattr(layer, "cumulative_length_linear", length)) == length):
            raise Unsupported(OTHER_LENGTHS)
        if [tensor.shape for tensor in _held(layer, shape)] != [(rows, *each) for each in shape.shapes]:
            raise Unsupported(OTHER_TENSORS)

    @classmethod
    def load(cls, layer: Any, history: History, index: int, tables: torch.Tensor) -> None:
        held = _held(layer, history.format.layers[index].shape)
        for row, views in enumerate(_views(history, index, history.length)):
            for view, tensor in zip(views, held, strict=True):
                view.copy_(tensor[row].detach())

    def _numbered(self, values: Any, spare: Any = None) -> dict[int, Any]:
        """A stock layer has an entry for each convolution that any of the model's layers has."""
        return dict.fromkeys(range(self.number_of_states), spare) | dict(enumerate(values))

    def attributes(self, shape: StateShape) -> dict[str, Any]:
        return {
            "is_conv_states_initialized": self._numbered([True] * len(shape.windows), False),
            "has_previous_state": self._numbered([True] * len(shape.windows), False),
            "is_recurrent_states_initialized": self._numbered([bool(shape.matrices)], False),
            "conv_kernel_size": self._numbered(window.taps for window in shape.windows),
            "conv_states": None,
            "recurrent_states": None,
        }

    def tensors(self) -> dict[str, Any]:
        """A recording stock layer also keeps earlier convolution inputs, and the matrices after recent tokens."""
        history, own = self.history, vars(self)
        first, count = history.length, len(history.format.layers[self.index].shape.windows)
        while self.record_past and history.has_states(first - 1):
            first -= 1
        kinds = list(
            zip(*(states_after(history, self.index, at) for at in range(first, history.length + 1)), strict=True)
        )
        inputs = [torch.cat([oldest, *(each[..., -1:] for each in later)], dim=-1) for oldest, *later in kinds[:count]]
        matrices = kinds[count] if kinds[count:] else (None,)
        tensors: dict[str, Any] = {
            "conv_states": self._numbered(inputs),
            "recurrent_states": self._numbered(matrices[-1:]),
        }
        if "recurrent_states_history" in own:
            tensors["recurrent_states_history"] = {each: [] for each in range(count)} | {0: list(matrices[:-1])}
        if "cumulative_length_linear" in own:  # transformers 5.17 has neither attribute.
            tensors["cumulative_length_linear"] = torch.tensor(history.length, device=inputs[0].device)
        return tensors

    def crop(self, tokens_to_remove: Any) -> None:
        count, history = tokens_to_remove, self.history
        if self.record_past and isinstance(count, int) and count <= 0 and history.has_states(history.length + count):
            return self.hold(self.cropped(count))
        return self.unpage().crop(count)
