"""Attention on the groups of tokens that an indexer chooses, as in Qwen4."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.model.mixers.running import Place, normed_once, run_mixer
from hf_exq.engine.model.parts import Attention, Projection
from hf_exq.engine.model.projection import project
from hf_exq.engine.model.reader import Reader
from hf_exq.engine.step.batch import LongRun, rows_outside
from hf_exq.engine.step.context import Step
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import long_runs, paged, sparse
from hf_exq.ops.attention.paged import Heads, Variant
from hf_exq.ops.attention.sparse import IndexedShape, Indexer
from hf_exq.ops.rowwise import Norm


class SparseAttention(NamedTuple):
    attention: Attention
    index: Projection  # type: ignore[assignment]  # It gives the indexer's queries, then its key.
    indexer: Indexer

    @property
    def heads(self) -> Heads:
        return self.attention.heads

    @property
    def output(self) -> Projection:
        return self.attention.output

    @property
    def cached(self) -> IndexedShape:
        return self.indexer.cached_with(self.heads)


def read_sparse_attention(read: Reader, module: Any) -> SparseAttention:
    attention = read.attention(module, head_norms=True, partial_rope=True, variant=Variant(gated=True))
    read.require_mixer(own := module.indexer, "QSAIndexer")
    heads, size, budget, group = own.index_n_heads, own.index_head_dim, own.token_budget, own.compress_ratio
    if attention.heads.size > sparse.MAX_ATTENTION_SIZE:
        raise Unsupported(f"sparse attention is fused only for heads of up to {sparse.MAX_ATTENTION_SIZE}")
    if heads > sparse.MAX_HEADS or own.index_kv_heads != 1 or size % 8 or size > sparse.MAX_SIZE:
        raise Unsupported(
            f"an indexer is fused only with one key and up to {sparse.MAX_HEADS} query heads, "
            f"whose size is a multiple of 8 up to {sparse.MAX_SIZE}"
        )
    count = getattr(own, "block_topk", budget // group)  # transformers 5.17 keeps it beside the budget.
    if count * group != budget or not 0 < count <= sparse.MAX_CHOSEN:
        raise Unsupported(f"an indexer's budget is not 1 to {sparse.MAX_CHOSEN} whole groups")
    query, key = read.norm(own.q_layernorm, size), read.norm(own.k_layernorm, size)
    if query.eps != key.eps:
        raise Unsupported("the norms of an indexer differ in their epsilon")
    index = read.projection([own.index_qk_proj], read.config.hidden_size, [(heads + 1) * size])
    return SparseAttention(attention, index, Indexer(heads, size, budget, group, query.weight, key.weight, query.eps))


@run_mixer.register
def _run(mixer: SparseAttention, step: Step, place: Place, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    queue, heads, indexer = step.queue, mixer.heads, mixer.indexer
    pages, tokens = step.format.describe(place.layer, step.table), step.tokens[heads.rope]
    x, norm = normed_once(step, x, norm)
    # The indexer goes first, so the large weights load while it runs.
    groups = sparse.choose(queue, project(step, mixer.index, x, norm), indexer, heads, pages, tokens, step.decodes)
    return attend_chosen(step, place, project(step, mixer.attention.qkv, x, norm), heads, indexer, groups)


def attend_chosen(
    step: Step, place: Place, qkv: torch.Tensor, heads: Heads, indexer: Indexer, groups: torch.Tensor
) -> torch.Tensor:
    """Stores the rows' keys and values, and returns their attention on the `groups` that the indexer chose."""
    queue, pages, tokens = step.queue, step.format.describe(place.layer, step.table), step.tokens[heads.rope]
    if step.decodes:
        return sparse.decode(queue, qkv, heads, pages, tokens, groups, indexer.group, place.upcoming)
    paged.append(queue, qkv, heads, pages, tokens)

    def attend_long(run: LongRun) -> torch.Tensor:
        return long_runs.attend(queue, qkv[run.rows], heads, pages, tokens.address_of(run.rows.start), run.past)

    # Long runs are plain attention as far as the budget reaches. All other rows go one by one, which for a few rows is
    # faster than query tiles, and for many about as fast.
    runs = [
        LongRun(slice(rows.start, min(rows.stop, rows.start + indexer.dense_tokens - len(past))), past)
        for rows, past in step.long_runs
        if len(past) < indexer.dense_tokens
    ]
    if runs and runs[0].rows == slice(0, len(qkv)):
        return attend_long(runs[0])
    out = queue.empty((len(qkv), heads.query_heads * heads.size), qkv.dtype)
    for run in runs:
        out[run.rows] = attend_long(run)
    for rows in rows_outside(runs, len(qkv)):
        own = tokens._replace(tokens=tokens.address_of(rows.start), spatial=0)
        sparse.attend_groups(queue, qkv[rows], heads, pages, own, groups[rows], indexer.group, out[rows])
    return out
