"""Moves other blocks' packed weights to the host while one block is solved, which makes room on a small GPU."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from accelerate.utils import has_offloaded_params

from hf_exq.ops.launch import pinned


def can_park(layer: Any) -> bool:
    """Offloaded and pinned layers are in host memory already."""
    return not (has_offloaded_params(layer) or pinned.holds(layer.qweight))


class Parking:
    """Keeps `size` bytes of each device's `layers` on the host, or as many as it can. A parked layer cannot run."""

    def __init__(self, layers: Iterable[Any], size: int) -> None:
        self._layers, self._size = list(filter(can_park, layers)), size
        self._parked: dict[Any, torch.Tensor] = {}

    def make_room(self, needed: Collection[Any]) -> None:
        """Parks enough other layers, the earliest first, and then brings back the `needed` ones."""
        away: Counter[torch.device] = Counter()
        for layer in sorted(self._layers, key=lambda each: each not in self._parked):
            if layer in needed or away[layer.qweight.device] >= self._size:
                continue
            if layer not in self._parked:
                self._parked[layer], layer.qweight.data = layer.qweight.data.cpu(), layer.qweight.new_empty(0)
            away[layer.qweight.device] += self._parked[layer].nbytes
        self.restore(needed)

    def restore(self, layers: Iterable[Any]) -> None:
        for layer in layers:
            if layer in self._parked:
                layer.qweight.data = self._parked.pop(layer).to(layer.qweight.device)
