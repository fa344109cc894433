"""The keys and values that the fused step reads and extends."""

from typing import Any

import torch

from hf_exq.nn.kv_cache import QuantizedLayer
from hf_exq.ops.attention import TOKEN_TILE
from hf_exq.ops.layout import ceil_div

HEADROOM_TOKENS = 256


class KVStorage:
    """One buffer of bytes a layer, which any batch size and kind of cache can use. Kernels find them through `table`.

    A sliding layer stops growing at its window, and wraps around.
    """

    def __init__(self, layers: int, device: torch.device) -> None:
        self.table = torch.zeros((layers, 3), dtype=torch.int64, device=device)
        self._nothing = self.table.new_empty(0, dtype=torch.uint8)
        self._windows: list[int | None] = []
        self._like = self._nothing  # the keys of no tokens
        self._room: float = 0
        self.release()

    def release(self) -> None:
        self._buffers = [self._nothing] * len(self.table)
        self._kept_layers: list[Any] = []

    def load(self, cache: Any, keep: bool) -> None:
        """Moves a cache's contents in, layer by layer. A cache to keep stays whole, as views of the storage."""
        length = cache.get_seq_length()
        rows, heads, _, size = cache.layers[0].keys.shape
        self._like = cache.layers[0].keys.new_empty(rows, heads, 0, size)
        self._windows = [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
        self._kept_layers = cache.layers if keep else []
        for index, layer in enumerate(cache.layers):
            if self._room_in(index) <= length:
                self._buffers[index] = self._nothing  # freed first, as nothing in it is needed
                self._buffers[index] = self._allocate(index, length)
            stored = self._view(self._buffers[index])
            held = layer.keys.shape[2]
            start = (length - held) % stored.shape[3]
            before_wrap = min(held, stored.shape[3] - start)
            for target, source in zip(stored, (layer.keys, layer.values), strict=True):
                target[:, :, start : start + before_wrap] = source[:, :, :before_wrap]
                if before_wrap < held:
                    target[:, :, : held - before_wrap] = source[:, :, before_wrap:]
            if not keep:
                layer.keys = layer.values = self._nothing
            self._share(index)
        self._publish()

    def hand_back(self, length: int) -> None:
        """Brings the kept cache up to `length` tokens, in tensors of its own, and frees the storage as it goes."""
        tokens = torch.arange(self._kept_layers[0].get_seq_length(), length, device=self.table.device)
        for index, layer in enumerate(self._kept_layers):
            stored = self._view(self._buffers[index])
            # Tokens that were overwritten lie outside the window, and the cache drops them too.
            keys, values = stored.index_select(3, tokens % stored.shape[3])
            layer.append(keys, values) if isinstance(layer, QuantizedLayer) else layer.update(keys, values)
            self._buffers[index] = self._nothing
        self.release()

    def has_room_after(self, length: int) -> bool:
        return length < self._room

    def grow(self, length: int, stream: torch.cuda.Stream) -> None:
        for index in range(len(self._buffers)):
            if self._room_in(index) <= length:
                larger = self._allocate(index, length)
                self._view(larger)[:, :, :, :length] = self._view(self._buffers[index])[:, :, :, :length]
                stream.synchronize()  # the old buffer may be another stream's, which could reuse it at once
                self._buffers[index] = larger
                self._share(index)
        self._publish()

    def _share(self, index: int) -> None:
        """Spares a kept layer its own copy, unless the step may overwrite these tokens."""
        if self._kept_layers and self._windows[index] is None:
            layer = self._kept_layers[index]
            layer.keys, layer.values = self._view(self._buffers[index])[:, :, :, : layer.keys.shape[2]]

    def _view(self, buffer: torch.Tensor) -> torch.Tensor:
        """[keys or values, rows, heads, capacity, size]"""
        (rows, heads, _, size), capacity = self._like.shape, self._capacity(buffer)
        return buffer[: capacity * self._token_bytes].view(self._like.dtype).view(2, rows, heads, capacity, size)

    @property
    def _token_bytes(self) -> int:
        rows, heads, _, size = self._like.shape
        return 2 * rows * heads * size * self._like.itemsize

    def _capacity(self, buffer: torch.Tensor) -> int:
        return buffer.numel() // (self._token_bytes * TOKEN_TILE) * TOKEN_TILE

    def _room_in(self, index: int) -> float:
        capacity, window = self._capacity(self._buffers[index]), self._windows[index]
        return torch.inf if window is not None and capacity >= window else capacity

    def _allocate(self, index: int, length: int) -> torch.Tensor:
        capacity = length + max(HEADROOM_TOKENS, length // 8)
        capacity = min(capacity, self._windows[index] or capacity)
        with torch.inference_mode(False):  # a later call may be outside it
            return self._nothing.new_empty(ceil_div(capacity, TOKEN_TILE) * TOKEN_TILE * self._token_bytes)

    def _publish(self) -> None:
        views = [self._view(buffer) for buffer in self._buffers]
        entries = [(view[0].data_ptr(), view[1].data_ptr(), view.shape[3]) for view in views]
        self.table.copy_(torch.tensor(entries, dtype=torch.int64, device="cpu"))
        self._room = min(map(self._room_in, range(len(views))))
