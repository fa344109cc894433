"""The context in which a model's parts run one step, either eagerly or into a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hf_exq.engine.step.batch import LongRun
from hf_exq.engine.step.pages import PageFormat
from hf_exq.ops.attention import long_runs, paged
from hf_exq.ops.attention.paged import Heads, Tokens
from hf_exq.ops.experts.lora import Copies
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.linear import lora
from hf_exq.ops.recurrence import States


class QueryTiles(NamedTuple):
    blocks: int  # the thread blocks that share the tiles, for each KV head
    places: int  # how many partial results of split tiles the scratch holds


class Step(NamedTuple):
    queue: Queue
    format: PageFormat
    tokens: Sequence[Tokens]  # one for each RoPE table
    table: int  # the page table's address
    decodes: bool  # whether each row is the one new token of its sequence
    tiles: QueryTiles | None
    adapters: Sequence[lora.Adapters]  # one for each linear; empty without adapters
    states: States
    copies: Copies | None = None  # copies of the experts' adapters
    partition: int = 0  # the partition whose layers this step runs
    mix: lora.Mix | None = None  # which adapters each block of rows uses; only in a graph
    # Address and stride of each row's cache slot. Graphs pad the batch, and a padding row has slot -1.
    slots: tuple[int | None, int] = (None, 0)
    adapter_runs: lora.Runs = ()  # Only eager steps have this and the next two fields.
    long_runs: Sequence[LongRun] = ()
    in_tiles: "Step | None" = None  # the same step without long runs, for heads that torch's kernels refuse

    def attend(self, layer: int, qkv: torch.Tensor, heads: Heads, upcoming: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stores the rows' keys and values, and returns their attention. `upcoming` weights may be prefetched."""
        if self.in_tiles is not None and not heads.takes_long_runs:
            return self.in_tiles.attend(layer, qkv, heads, upcoming)
        queue, pages, tokens = self.queue, self.format.describe(layer, self.table), self.tokens[heads.rope]
        if self.decodes and heads.can_decode(self.format.bits):
            return paged.decode(queue, qkv, heads, pages, tokens, upcoming)
        paged.append(queue, qkv, heads, pages, tokens)

        def attend_long(run: LongRun) -> torch.Tensor:
            return long_runs.attend(queue, qkv[run.rows], heads, pages, tokens.address_of(run.rows.start), run.past)

        if self.tiles is None and len(self.long_runs) == 1:
            return attend_long(self.long_runs[0])
        out = queue.empty((len(qkv), heads.query_heads * heads.size), qkv.dtype)
        for run in self.long_runs:
            out[run.rows] = attend_long(run)
        if self.tiles is not None:
            paged.attend_tiles(queue, qkv, heads, pages, tokens, out, *self.tiles)
        return out

    def state_of(self, layer: int) -> tuple[States, int]:
        """Returns the rows' states, and a recurrent layer's offset in each."""
        return self.states, self.format.layers[layer].offset
