"""What a model's parts need to run one step, at once or into a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hf_exq.engine.batch import TOKEN_BYTES, LongRun
from hf_exq.engine.pages import PageFormat
from hf_exq.ops import attention, long_attention, lora
from hf_exq.ops.attention import Heads, Tokens
from hf_exq.ops.queue import Queue


class Tiles(NamedTuple):
    blocks: int  # that share them, for each kv head
    places: int  # for splits


class Step(NamedTuple):
    queue: Queue
    format: PageFormat
    tokens: Tokens
    table: int  # the page table's address
    decodes: bool  # whether each row is the one new token of its sequence
    tiles: Tiles | None
    adapters: Sequence[lora.Adapters]  # by linear; empty without any
    mix: lora.Mix | None = None  # in a graph
    adapter_runs: lora.Runs = ()  # outside one, like the next
    long_runs: Sequence[LongRun] = ()

    def attend(self, layer: int, qkv: torch.Tensor, heads: Heads, upcoming: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stores the rows' keys and values too. `upcoming` are weights that could be fetched meanwhile."""
        queue, pages = self.queue, self.format.describe(layer, self.table)
        if self.decodes:
            return attention.decode(queue, qkv, heads, pages, self.tokens, upcoming)
        attention.append(queue, qkv, heads, pages, self.tokens)

        def attend_long(run: LongRun) -> torch.Tensor:
            token = self.tokens.tokens + run.rows.start * TOKEN_BYTES
            return long_attention.attend(queue, qkv[run.rows], heads, pages, token, run.past)

        if self.tiles is None and len(self.long_runs) == 1:
            return attend_long(self.long_runs[0])
        out = queue.empty((len(qkv), heads.query_heads * heads.size), qkv.dtype)
        if self.tiles is not None:
            attention.attend_tiles(queue, qkv, heads, pages, self.tokens, out, *self.tiles)
        for run in self.long_runs:
            out[run.rows] = attend_long(run)
        return out
