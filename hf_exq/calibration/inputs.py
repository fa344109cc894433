"""Collects what layers read while the texts go through the model, and turns that into statistics."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hf_exq.loading.offloading import execution_device
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.sharded import ShardedLinear
from hf_exq.quantize.compensation import Moments

FEW_TOKENS = 1024  # Fewer than this say little about which inputs go together.
WIDEST_BAND = 640  # With so few, errors are made up for only within bands of at most this many inputs.
LONGEST_ROW = 2.0  # times the median one


class Inputs:
    """One input's rows. They are kept as they are for as long as they take less memory than their Hessian would."""

    def __init__(self, width: int, device: torch.device, expected: int = 0, on_device: bool = False) -> None:
        """`expected` is how many rows will come, if that is known. Rows wait on the host, unless `on_device`."""
        self._width, self._device, self._expected, self.tokens = width, device, expected, 0
        self._home = device if on_device else torch.device("cpu")
        self._rows: list[torch.Tensor] = []
        self._moments: Moments | None = None

    def add(self, x: torch.Tensor) -> None:
        self.tokens += len(x)
        if self._moments is None and max(self.tokens, self._expected) < max(FEW_TOKENS, 2 * self._width):
            self._rows.append(x.to(self._home, copy=True))
        else:
            self._summed(None).add(x)

    def _summed(self, band: int | None) -> Moments:
        self._moments = self._moments or Moments(self._width, self._device, band)
        if self._rows:
            rows, self._rows = torch.cat(self._rows), []
            for chunk in rows.split(FEW_TOKENS):
                self._moments.add(chunk)
        return self._moments

    def take(self, trust: float, may_have_bands: bool = True) -> Moments:
        bands = -(-self._width // min(max(self.tokens, 1), WIDEST_BAND))  # They are of equal width.
        moments = self._summed(-(-self._width // bands) if self.tokens < FEW_TOKENS and may_have_bands else None)
        moments.trust, self._moments = trust, None
        return moments


class Recorder:
    """Watches layers and stacks. Those that read one tensor in turn share its `Inputs`. Each expert has its own."""

    def __init__(self, layers: Iterable[Any], tokens: int, caps_rows: bool = True, is_one_block: bool = False) -> None:
        """One block's experts keep their rows on the device. Those of many blocks would not fit there."""
        self._layers, self._tokens, self._caps_rows, self._is_one_block = list(layers), tokens, caps_rows, is_one_block
        self._first_readers: dict[Any, Any] = {}
        self._inputs: dict[Any, list[Inputs]] = {}  # by the first reader
        self._latest: tuple[Any, Any] = None, None  # the last input, and its first reader

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._record))
            yield
        self._latest = None, None

    def _inputs_of(self, layer: Any) -> list[Inputs]:
        if layer not in self._inputs:
            new = functools.partial(Inputs, layer.in_features, execution_device(layer))
            if isinstance(layer, ExpertStack):
                self._inputs[layer] = [new(on_device=self._is_one_block) for _ in range(layer.experts)]
            else:
                self._inputs[layer] = [new(self._tokens)]
        return self._inputs[layer]

    def _record(self, layer: Any, args: tuple[Any, ...]) -> None:
        x = args[0]
        if self._first_readers.setdefault(layer, self._latest[1] if self._latest[0] is x else layer) is not layer:
            return
        self._latest, inputs = (x, layer), self._inputs_of(layer)
        x = _capped(rows_of(layer, x)) if self._caps_rows else rows_of(layer, x)
        if isinstance(layer, ExpertStack):
            x = x if self._is_one_block else x.cpu()
            for expert, rows in args[1].slices():
                inputs[expert].add(x[rows])
        else:
            inputs[0].add(x)

    def groups(self) -> Iterator[tuple[list[Any], list[Inputs]]]:
        """Yields the layers that read each input, with what they read, and forgets that. Some may have read nothing."""
        readers: dict[Any, list[Any]] = {}
        for layer in self._layers:
            readers.setdefault(self._first_readers.get(layer, layer), []).append(layer)
        for first, layers in readers.items():
            self._inputs_of(first)
            yield layers, self._inputs.pop(first)


def _capped(x: torch.Tensor) -> torch.Tensor:
    """Shortens the longest rows. A text's first token can outweigh all the others, and short texts have many such."""
    lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    longest = LONGEST_ROW * lengths.where(lengths > 0, torch.nan).nanmedian() if len(x) else 0
    return x * (longest / lengths).nan_to_num(1).clamp(max=1).to(x.dtype)


def rows_of(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Returns a layer's input as a matrix. Under tensor parallelism, every rank gets all of its columns."""
    return (layer.share.whole_input(x) if isinstance(layer, ShardedLinear) else x).reshape(-1, layer.in_features)
