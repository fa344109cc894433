"""Latent attention, which keeps only a latent and one rotary key for each token.

Query tiles attend on those directly, with the expansion folded in. A long run expands them to keys and values, as
that takes fewer operations for each query.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.mixers.running import Place, run_mixer
from hf_exq.engine.model.parts import Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.batch import LongRun, rows_outside
from hf_exq.engine.step.context import Step
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import latent, long_runs
from hf_exq.ops.attention.latent import LatentHeads
from hf_exq.ops.attention.paged import UNQUANTIZED
from hf_exq.ops.layout import TILE
from hf_exq.ops.rowwise import Norm


class LatentShape(NamedTuple):
    """Pages hold a token's latent and rotary key as one kv head, cut in two halves."""

    latent: int
    rotary: int

    @property
    def window(self) -> None:
        return None

    @property
    def is_shared(self) -> bool:
        return False

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def size(self) -> int:
        return (self.latent + self.rotary) // 2

    def split_count(self, keys: int, tokens: int, share: float, places: int) -> int:
        return latent.split_count(keys, tokens, share, places)

    def page_bytes(self, tokens: int, bits: int, dtype: torch.dtype) -> int:
        if bits != UNQUANTIZED:
            raise Unsupported("latent attention is fused only on a cache that is not quantized")
        return dtype.itemsize * tokens * (self.latent + self.rotary)


class LatentAttention(NamedTuple):
    inputs: Projection  # It gives the queries or their own latent, and then the keys' latent and the rotary key.
    query_norm: Norm | None
    queries: Projection | None  # It and the norm before it exist if the queries have a latent.
    latent_norm: Norm
    expansion: Projection  # From a latent, it gives each head's plain key and then its value.
    heads: LatentHeads
    output: Projection

    @property
    def cached(self) -> LatentShape:
        return LatentShape(self.heads.latent, self.heads.rotary)


def read_latent_attention(read: Reader, module: Any, reads_adjacent: bool, writes_adjacent: bool) -> LatentAttention:
    heads = _read_heads(read, module)._replace(reads_adjacent=reads_adjacent, writes_adjacent=writes_adjacent)
    hidden, rank, width = read.config.hidden_size, module.q_lora_rank, heads.query_heads * heads.query_size
    first = module.q_proj if rank is None else module.q_a_proj
    attention = LatentAttention(
        read.projection([first, module.kv_a_proj_with_mqa], hidden, [rank or width, heads.entry_size]),
        None if rank is None else read.norm(module.q_a_layernorm, rank),
        None if rank is None else read.projection([module.q_b_proj], rank, [width]),
        read.norm(module.kv_a_layernorm, heads.latent),
        read.projection([module.kv_b_proj], heads.latent, [heads.query_heads * (heads.plain + heads.value)]),
        heads,
        read.projection([module.o_proj], heads.query_heads * heads.value, [hidden]),
    )
    if attention.expansion.parts[0].weight.layout.stages > latent.MAX_STAGES:
        raise Unsupported("kv_b_proj has such small groups that padding more than doubles it")
    return attention


def _read_heads(read: Reader, module: Any) -> LatentHeads:
    read.require_mixer(module, "Attention")
    if module.training and module.attention_dropout:
        raise Unsupported("attention dropout is on; call model.eval()")
    if not module.is_causal:
        raise Unsupported("attention is not causal")
    if module.num_key_value_groups != 1:
        raise Unsupported("latent attention has a num_key_value_heads that differs from num_attention_heads")
    limits = {
        "kv_lora_rank": latent.MAX_LATENT,
        "qk_nope_head_dim": latent.MAX_PLAIN,
        "qk_rope_head_dim": latent.MAX_ROTARY,
        "v_head_dim": latent.MAX_LATENT,
    }
    for name, most in limits.items():
        if (size := getattr(module, name)) % TILE or not 0 < size <= most:
            raise Unsupported(f"{name} is {size}, and only multiples of {TILE} up to {most} are fused")
    table, pairs = read.rotary.table("")
    if 2 * pairs != module.qk_rope_head_dim:
        raise Unsupported("the rotary embedding does not cover the rotary key")
    latent_size, plain, rotary, value = (getattr(module, name) for name in limits)
    return LatentHeads(module.num_heads, latent_size, plain, rotary, value, module.scaling, rope=table)


@run_mixer.register
def _run(part: LatentAttention, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    heads, projected = part.heads, project(step, part.inputs, x, norm)
    queries, compressed = projected[:, : -heads.entry_size], projected[:, -heads.entry_size :]
    if part.queries is not None:
        queries = project(step, part.queries, queries, part.query_norm)
    pages = step.format.describe(place.layer, step.table)
    rows = latent.Rows(heads, queries, compressed, part.latent_norm, pages, step.tokens[heads.rope])
    return attend(step, rows, part.expansion)


def attend(step: Step, rows: latent.Rows, expansion: Projection) -> torch.Tensor:
    """Stores the rows' entries, and returns their attention."""
    if step.tiles is None and len(step.long_runs) == 1:
        return _attend_long(step, rows, expansion, step.long_runs[0])
    queue, count = step.queue, len(rows.queries)
    out = queue.empty((count, rows.heads.query_heads * rows.heads.value), rows.queries.dtype)
    for run in step.long_runs:
        out[run.rows] = _attend_long(step, rows, expansion, run)
    if step.tiles is not None:
        (part,) = expansion.parts
        part = part._replace(adapters=step.adapters[expansion.first_linear]) if step.adapters else part
        folded = latent.FoldedAttention(queue, rows, part, step.tiles.places, step.mix, step.adapter_runs)
        gaps = rows_outside(step.long_runs, count)
        for gap in gaps:
            folded.fold(gap)
        folded.attend(step.tiles.blocks, step.decodes)
        for gap in gaps:
            folded.unfold(gap, out)
    return out


def _attend_long(step: Step, rows: latent.Rows, expansion: Projection, run: LongRun) -> torch.Tensor:
    latent.append(step.queue, rows, run.rows)
    heads, queries = rows.heads, rows.queries[run.rows].unflatten(1, (rows.heads.query_heads, -1))
    out = long_runs.attend_blocks(queries, _expanded(step, rows, expansion, run), heads.score_scale)
    return out[..., -heads.value :].to(queries.dtype).contiguous().flatten(1)


def _expanded(step: Step, rows: latent.Rows, expansion: Projection, run: LongRun) -> Iterator[long_runs.KeysAndValues]:
    """Yields the run's own keys and values, and then those of its past, a block at a time.

    Values are as wide as keys, so the end of the plain key may come before them.
    """
    heads, past, size = rows.heads, run.past, long_runs.CHUNK_TOKENS
    adapters = [index for index, own in step.adapter_runs if run.rows.start in own]
    own_slots = range(past.stop, past.stop + run.rows.stop - run.rows.start)
    for slots in (own_slots, *(past[first : first + size] for first in range(0, len(past), size))):
        entries = latent.read_entries(step.queue, rows, run.rows.start, slots)
        own_step = step._replace(adapter_runs=[(index, range(len(slots))) for index in adapters])
        both = project(own_step, expansion, entries[:, : heads.latent]).view(len(slots), heads.query_heads, -1)
        # torch copies strided tensors an element at a time, so these views have elements of 16 bytes.
        plain, rotary = (each.view(torch.complex128) for each in (both[..., : heads.plain], entries[:, heads.latent :]))
        keys = torch.cat([plain, rotary[:, None].expand(-1, heads.query_heads, -1)], dim=2)
        yield keys.view(both.dtype), both[..., -heads.query_size :]
        del both, plain, keys
