"""The keys and values that the fused step reads and extends."""

from typing import Any

import torch

from hf_exq.ops.attention import TOKEN_TILE, Heads
from hf_exq.ops.layout import ceil_div

HEADROOM_TOKENS = 256


class KVStorage:
    """One flat buffer a layer, which any batch size can use. Kernels find them through `table`.

    A sliding layer stops growing at its window, and wraps around.
    """

    def __init__(self, layers: int, heads: Heads, like: torch.Tensor) -> None:
        self.table = torch.zeros((layers, 3), dtype=torch.int64, device=like.device)
        self._kv_heads, self._size, self._nothing = heads.kv_heads, heads.size, like.new_empty(0)
        self._windows: list[int | None] = []
        self._rows = 0
        self._room: float = 0
        self.release()

    def release(self) -> None:
        self._buffers = [self._nothing] * len(self.table)

    def bytes_for(self, tokens: int) -> int:
        return tokens * len(self.table) * 2 * self._kv_heads * self._size * self._nothing.itemsize

    def load(self, cache: Any, keep: bool) -> None:
        """Copies in a DynamicCache, emptying it layer by layer unless it is to be kept."""
        length = cache.get_seq_length()
        self._rows = len(cache.layers[0].keys)
        self._windows = [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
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
        self._publish()

    def extend(self, cache: Any, length: int) -> None:
        """Brings the kept cache up to `length` tokens."""
        tokens = torch.arange(cache.get_seq_length(), length, device=self.table.device)
        for index, buffer in enumerate(self._buffers):
            stored = self._view(buffer)
            # Tokens that were overwritten lie outside the window, and the cache drops them too.
            keys, values = stored.index_select(3, tokens % stored.shape[3])
            cache.update(keys, values, index)

    def has_room_after(self, length: int) -> bool:
        return length < self._room

    def grow(self, length: int, stream: torch.cuda.Stream) -> None:
        for index in range(len(self._buffers)):
            if self._room_in(index) <= length:
                larger = self._allocate(index, length)
                self._view(larger)[:, :, :, :length] = self._view(self._buffers[index])[:, :, :, :length]
                stream.synchronize()  # the old buffer may be another stream's, which could reuse it at once
                self._buffers[index] = larger
        self._publish()

    def _view(self, buffer: torch.Tensor) -> torch.Tensor:
        """[keys or values, rows, heads, capacity, size]"""
        shape = (2, self._rows, self._kv_heads, self._capacity(buffer), self._size)
        return buffer[: shape[3] * self._token_values].view(shape)

    @property
    def _token_values(self) -> int:
        return 2 * self._rows * self._kv_heads * self._size

    def _capacity(self, buffer: torch.Tensor) -> int:
        return buffer.numel() // (self._token_values * TOKEN_TILE) * TOKEN_TILE

    def _room_in(self, index: int) -> float:
        capacity, window = self._capacity(self._buffers[index]), self._windows[index]
        return torch.inf if window is not None and capacity >= window else capacity

    def _allocate(self, index: int, length: int) -> torch.Tensor:
        capacity = length + max(HEADROOM_TOKENS, length // 8)
        capacity = min(capacity, self._windows[index] or capacity)
        with torch.inference_mode(False):  # a later call may be outside it
            return self._nothing.new_empty(ceil_div(capacity, TOKEN_TILE) * TOKEN_TILE * self._token_values)

    def _publish(self) -> None:
        views = [self._view(buffer) for buffer in self._buffers]
        entries = [(view[0].data_ptr(), view[1].data_ptr(), view.shape[3]) for view in views]
        self.table.copy_(torch.tensor(entries, dtype=torch.int64, device="cpu"))
        self._room = min(map(self._room_in, range(len(views))))
