"""Runs the indexer and sparse attention alone through the engine's pages and batches, against formulas in fp64."""

import random
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import rms_norm

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import store
from hf_exq.engine.model.mixers.running import Place
from hf_exq.engine.model.mixers.sparse import attend_chosen
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.context import Step
from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops.attention import long_runs, sparse
from hf_exq.ops.attention.paged import UNQUANTIZED, Heads, Variant
from hf_exq.ops.attention.sparse import Indexer
from hf_exq.ops.launch.queue import Queue
from tests.kernels import LIMITS, error, randn

ROPE_SCALE, EPS = 1.1, 0.1


class Text(NamedTuple):
    """A sequence, and the rows from which it was made."""

    sequence: Sequence = Sequence()
    rows: tuple = ()  # its qkv, its indexer's projection, and its positions on three axes
    first: int = 0


class Checker:
    def __init__(self, kernels, dtype=torch.float16, heads=(2, 1, 32), index=(4, 32), budget=16, group=4, pairs=8):
        self.kernels, self.dtype, self.seed, self.outputs = kernels, dtype, 0, []
        norms = [self.random(size) / 4 for size in (heads[2], heads[2], index[1], index[1])]
        self.axis_of_pair = torch.arange(pairs, device=kernels.device) % 3
        axes = tuple(sum(1 << pair for pair in range(axis, pairs, 3)) for axis in (1, 2))
        variant = Variant(pairs, norm_offset=1, gated=True)
        self.heads = Heads(*heads, heads[2] ** -0.5, None, *norms[:2], EPS, variant, axes=axes)
        self.indexer = Indexer(*index, budget, group, *norms[2:], EPS)
        self.format = PageFormat.of(dtype, UNQUANTIZED, (kernels, [self.indexer.cached_with(self.heads)] * 2))
        self.frequencies = torch.full((128,), torch.nan, device=kernels.device)
        self.frequencies[:pairs] = 1e4 ** -torch.linspace(0, 1, pairs)

    def random(self, *shape):
        self.seed += 1
        return randn(*shape, seed=self.seed, dtype=self.dtype, device=self.kernels.device)

    def rotated(self, heads, norm, positions):
        """`heads` are [tokens, heads, size]."""
        pairs = len(self.axis_of_pair)
        heads = rms_norm(heads, heads.shape[-1:], norm.double() + 1, EPS)
        angles = (positions[:, self.axis_of_pair] * self.frequencies[:pairs]).double()[:, None]
        cos, sin = ROPE_SCALE * angles.cos(), ROPE_SCALE * angles.sin()
        low, high, rest = heads.tensor_split([pairs, 2 * pairs], dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    def scores(self, projected, positions, rows):
        """Returns the scores of those rows of a sequence without padding, with -inf for unfinished groups."""
        indexer, group = self.indexer, self.indexer.group
        heads, whole = projected.double().unflatten(1, (-1, indexer.size)), len(projected) // group * group
        queries = self.rotated(heads[rows, :-1], indexer.query_norm, positions[rows])
        means = heads[:whole, -1:].unflatten(0, (-1, group)).mean(1)
        scores = (queries @ self.rotated(means, indexer.key_norm, positions[:whole:group])[:, 0].T).relu().sum(1)
        return scores.masked_fill(
            torch.arange(len(means), device=rows.device) >= (rows[:, None] + 1) // group, -torch.inf
        )

    def check_choice(self, groups, projected, positions, rows):
        """Rounding may swap groups that nearly tie."""
        if not len(rows):
            return
        scores, groups = self.scores(projected, positions, rows), groups.long()
        assert (groups.diff() > 0).all()
        worst_taken, best_left = scores.gather(1, groups).amin(1), scores.scatter(1, groups, -torch.inf).amax(1)
        assert (best_left - worst_taken <= LIMITS[self.dtype] * (scores.amax(1) + self.indexer.size**0.5)).all()

    def check(self, text, out, groups):
        """Checks the text's last rows, but no more than 64 that are spread evenly."""
        heads, group = self.heads, self.indexer.group
        qkv, projected, positions = (each[text.first :] for each in text.rows)
        assert not out[: max(0, len(out) - len(qkv))].any()
        if not (real := min(len(out), len(qkv))):
            return
        back = torch.arange(real, device=out.device).flip(0)[:: 1 + real // 64] + 1
        rows, out, groups = len(qkv) - back, out[-back], groups[-back]
        chooses = (rows + 1) // group > self.indexer.chosen
        self.check_choice(groups[chooses], projected, positions, rows[chooses])

        slots = torch.arange(len(qkv), device=out.device)
        taken = torch.zeros(len(rows), len(qkv) // group + 1, dtype=torch.bool, device=out.device)
        taken = taken.scatter(1, groups.long() * chooses[:, None], True) | ~chooses[:, None]
        visible = taken.scatter(1, (rows[:, None] + 1) // group, True)[:, slots // group] & (slots <= rows[:, None])
        q, k, v = qkv.double().unflatten(1, (-1, heads.size)).split([2 * heads.query_heads, *[heads.kv_heads] * 2], 1)
        queries = self.rotated(q[rows, ::2], heads.query_norm, positions[rows]).unflatten(1, (heads.kv_heads, -1))
        products = torch.einsum("rkgd,skd->kgrs", queries, self.rotated(k, heads.key_norm, positions))
        weights = (products * heads.score_scale).masked_fill(~visible, -torch.inf).softmax(3)
        expected = torch.einsum("kgrs,skd->rkgd", weights, v).flatten(1, 2) * q[rows, 1::2].sigmoid()
        assert error(out, expected.flatten(1)) <= 4 * LIMITS[self.dtype]

    def step(self, texts, counts, has_image=False):
        """Adds new tokens to each text, and checks their results. Padding holds NaNs in the indexer's rows."""
        heads, indexer, segments, added = self.heads, self.indexer, [], []
        for text, count in zip(texts, counts, strict=True):
            past = text.sequence.length
            positions = torch.arange(past, past + count)[:, None] + torch.tensor([3, 0, 9]) * has_image
            positions[:, 1] //= 1 + has_image
            spatial = positions[:, 1:].tolist() if has_image else ()
            sequence = text.sequence.grown(self.format, count)
            segments.append(Segment(sequence, positions[:, 0].tolist(), text.first, past + count, spatial=spatial))
            projected = self.random(count, (indexer.heads + 1) * indexer.size)
            projected[: max(0, text.first - past)] = torch.nan
            qkv = 2 * self.random(count, heads.query_width + 2 * heads.kv_heads * heads.size)
            added.append((qkv, projected, positions.to(qkv.device)))
        batch, queue, decodes = (
            Batch(segments, self.format),
            Queue(self.kernels),
            all(each.decodes for each in segments),
        )
        if not decodes:
            batch.cut(heads.tile_tokens, 6, long_runs.FEWEST_TOKENS if long_runs.is_available(queue) else torch.inf)
        offsets = batch.offsets(batch.rows, batch.tile_count)
        data = self.kernels.upload(batch.pack(offsets))
        tokens = offsets.tokens(data.data_ptr(), self.frequencies.data_ptr(), ROPE_SCALE)
        table = data.data_ptr() + offsets.table
        step = Step(queue, self.format, [tokens], table, decodes, None, (), None, long_runs=batch.long_runs)

        qkv, projected, _ = map(torch.cat, zip(*added, strict=True))
        groups = sparse.choose(queue, projected, indexer, heads, self.format.describe(1, table), tokens, decodes)
        out = attend_chosen(step, Place(1, {}, ()), qkv, heads, indexer, groups)
        assert out.isfinite().all()
        self.outputs.append(out)
        grown = []
        for text, segment, rows, *own in zip(
            texts, segments, added, out.split(counts), groups.split(counts), strict=True
        ):
            rows = tuple(map(torch.cat, zip(text.rows, rows, strict=True))) if text.rows else rows
            grown.append(Text(segment.sequence, rows, text.first))
            self.check(grown[-1], *own)
        return grown

    def cut(self, text, length):
        return Text(
            text.sequence.truncated(self.format, length), tuple(each[:length] for each in text.rows), text.first
        )


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float16, {}),
        (torch.float16, {"heads": (9, 1, 48), "index": (1, 24), "budget": 15, "group": 3, "pairs": 5}),
        (torch.bfloat16, {"heads": (2, 2, 256), "index": (8, 128), "budget": 6, "group": 1, "pairs": 64}),
        (torch.float32, {"heads": (4, 2, 32), "index": (5, 40), "budget": 10, "group": 5, "pairs": 9}),
    ],
    ids=["small", "odd", "wide", "fp32"],
)
def test_forks_cuts_padding_and_images_in_any_mix_of_steps(kernels, dtype, settings):
    if dtype not in kernels.dtypes:
        pytest.skip("these kernels lack the dtype")
    checker, draw = Checker(kernels, dtype, **settings), random.Random(0)
    texts = checker.step([Text(), Text(first=5)], [29, 3], has_image=True)
    for _ in range(8 if kernels.device.type == "cpu" else 30):
        counts = draw.choice([[1, 1], [1, 1], [draw.randint(1, 3), draw.randint(2, 9)]])
        texts = checker.step(texts, counts, has_image=draw.random() < 0.2)
        if draw.random() < 0.3:  # Both go on from one text, and so share its pages.
            source = draw.choice(texts)
            texts = [source, checker.cut(source, source.sequence.length - draw.randint(0, 2))]


def test_long_runs_end_where_the_budget_does(kernels, monkeypatch):
    monkeypatch.setattr(long_runs, "FEWEST_TOKENS", 10)
    checker = Checker(kernels)
    short, long = checker.step([Text(), Text()], [10, 22])
    checker.step([long, short], [10, 12])
    checker.step([long], [10])
    checker.step([Text(first=2)], [24])
    checker.step([Text()], [19])


@pytest.mark.parametrize("held", [4096, 44])
def test_blocks_share_a_long_context_and_hold_few_scores(kernels, monkeypatch, held):
    monkeypatch.setattr(sparse, "HELD_SCORES", held)
    checker = Checker(kernels, budget=35, group=1)
    checker.step(checker.step([filled(checker, 300), filled(checker, 140)], [1, 1]), [2, 1])


def filled(checker, length):
    """Returns a text of that length without attending, which would take the emulator long."""
    heads, indexer, format = checker.heads, checker.indexer, checker.format
    qkv = 2 * checker.random(length, heads.query_width + 2 * heads.kv_heads * heads.size)
    projected = checker.random(length, (indexer.heads + 1) * indexer.size)
    positions = torch.arange(length, device=qkv.device)[:, None].expand(-1, 3)
    history = History.unfilled(format, 1, length, (0,))
    k, v = qkv[:, heads.query_width :].unflatten(1, (2, -1, heads.size)).unbind(1)
    k = checker.rotated(k.double(), heads.key_norm, positions).to(v)
    store(history, 1, k.transpose(0, 1)[None], v.transpose(0, 1)[None], None)
    rope = sparse.Rope(positions[:, 0], checker.frequencies[: heads.variant.pairs], ROPE_SCALE)
    with history.pages_of(1) as (queue, pages, _):
        sparse.store(queue, projected[None, :, -indexer.size :], indexer, heads, pages, [0], rope)
    return Text(history.sequences[0], (qkv, projected, positions))


def assert_ties_go_to_earlier_groups(checker, lengths, kinds):
    """Without rotation, and with few kinds of keys, scores are equal or far apart. So the choice must be exact."""
    indexer, rows, device = checker.indexer, sum(lengths), checker.kernels.device
    queries = checker.random(1, indexer.heads * indexer.size).expand(rows, -1)
    numbers = torch.randint(kinds, (rows,), generator=torch.Generator().manual_seed(0))
    projected = torch.cat([queries, checker.random(kinds, indexer.size)[numbers]], dim=1)
    positions = torch.zeros(rows, 3, dtype=torch.int64, device=device)
    rope = positions.T, checker.frequencies[: len(checker.axis_of_pair)], ROPE_SCALE
    groups = sparse.choose_without_cache(Queue(checker.kernels), projected, indexer, checker.heads, lengths, *rope)
    for own, chosen in zip(projected.split(lengths), groups.split(lengths), strict=True):
        last = torch.arange(indexer.dense_tokens, len(own), device=device)[-500:]
        best = checker.scores(own, positions, last).float().sort(descending=True, stable=True).indices
        assert torch.equal(chosen[last].long(), best[:, : indexer.chosen].sort().values)


def test_ties_go_to_earlier_groups(kernels):
    assert_ties_go_to_earlier_groups(Checker(kernels, budget=20, group=1), [27, 30], kinds=5)


def test_ties_go_to_earlier_groups_among_many(gpu):
    assert_ties_go_to_earlier_groups(Checker(gpu, budget=512, group=1), [9000, 700], kinds=40)


@pytest.mark.parametrize(
    ("length", "heads"), [(2045, (16, 2, 256)), (9001, (16, 2, 256)), (70_003, (2, 1, 64))], ids=str
)
def test_qwen4s_sizes(gpu, length, heads):
    """The longest text has few heads, to keep the reference small."""
    checker = Checker(gpu, gpu.dtypes[-1], heads, (4, 128), budget=2048, pairs=32)
    texts = [filled(checker, length)]
    for count in (1, 1, 1, 1, 3, 1, 1, 600):
        texts = checker.step(texts, [count])
    checker.step([*texts * 2, *[Text()] * 30], [1] * 32)
    checker.step([*texts, Text(first=7)], [4, 2500])


def test_a_quantized_cache_is_refused(kernels):
    checker = Checker(kernels)
    with pytest.raises(ValueError, match="KV cache of 8 bits"):
        PageFormat.of(torch.float16, 8, (kernels, [checker.indexer.cached_with(checker.heads)]))
