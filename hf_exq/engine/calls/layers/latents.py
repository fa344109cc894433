"""Latent attention's entries, between pages and transformers' cache layers.

A stock layer holds the latents as its keys, and the rotary keys as its values.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import PagedKeys, keys_and_values, store
from hf_exq.engine.calls.layers.paged import OTHER_LENGTHS, require_tensor, serves
from hf_exq.engine.model.mixers.latent import LatentShape
from hf_exq.engine.step.pages import PageFormat
from hf_exq.nn.stock import Unsupported


@serves(LatentShape, DynamicLayer)
class PagedLatents(PagedKeys):
    @classmethod
    def check(cls, layer: Any, format: PageFormat, index: int, rows: int, length: int) -> int:
        if not layer.is_initialized or layer.get_seq_length() != length:
            raise Unsupported(OTHER_LENGTHS)
        for tensor, size in zip((layer.keys, layer.values), format.layers[index].shape, strict=True):
            require_tensor(tensor, (rows, 1, length, size), format, index)
        return length

    @classmethod
    def load(cls, layer: Any, history: History, index: int, tables: torch.Tensor) -> None:
        first, second = torch.cat([layer.keys, layer.values], dim=3).contiguous().chunk(2, dim=3)
        store(history, index, first, second, tables)

    def tensors(self) -> dict[str, Any]:
        entries = torch.cat(keys_and_values(self.history, self.index, 0), dim=3)
        latents, rotary = entries.split(list(self.history.format.layers[self.index].shape), dim=3)
        return {"keys": latents.contiguous(), "values": rotary.contiguous()}
