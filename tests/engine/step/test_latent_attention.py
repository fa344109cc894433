"""Latent attention's kernels, through the engine's pages and batches, against expanded attention in fp64."""

import random

import pytest
import torch
from torch.nn.functional import rms_norm

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import keys_and_values, store
from hf_exq.engine.model.mixers.latent import LatentShape, attend
from hf_exq.engine.model.parts import Projection
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.context import QueryTiles, Step
from hf_exq.engine.step.pages import PageFormat
from hf_exq.ops.attention import long_runs
from hf_exq.ops.attention.latent import LatentHeads, Rows
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.launch.shapes import tile_blocks
from hf_exq.ops.layout import to_kernel
from hf_exq.ops.linear.lora import Adapters
from hf_exq.ops.linear.matmul import Part, dense_weight
from hf_exq.ops.rowwise import Norm
from tests.kernels import LIMITS, error, randn
from tests.ops.linear.products import expected_output, random_term
from tests.weights import FLOATS, random_blocks, random_floats, random_weight

ROPE_SCALE, EPS = 1.1, 0.1
SMALL = LatentHeads(3, 128, 64, 32, 32, 0.3, True)
WIDE = LatentHeads(2, 512, 192, 64, 96, 0.15, True, True)
GLM = LatentHeads(20, 512, 192, 64, 256, 0.12, True)
DEEPSEEK = LatentHeads(128, 512, 128, 64, 128, 0.15)
FORMATS = {
    "4 bits": lambda *sizes, **more: random_weight(*sizes, 64, **more),
    "8 bits": lambda *sizes, **more: random_weight(*sizes, bits=8, scale_dtype=torch.float32, **more),
    "act-order": lambda *sizes, **more: random_weight(*sizes, 32, act_order=True, **more),
    "padded groups": lambda *sizes, **more: random_weight(*sizes, 48, **more),
    "dense": lambda *sizes, **more: random_weight(*sizes, **more).dequantize(),
    "q5_0": lambda *sizes, **more: random_blocks("q5_0", *sizes, **more),
    **{kind: lambda *sizes, kind=kind, **more: random_floats(kind, *sizes, **more) for kind in FLOATS},
}


class Checker:
    def __init__(self, kernels, heads, dtype=torch.float16, kind="4 bits", adapters=None):
        self.kernels, self.heads, self.dtype, self.adapters, self.seed = (
            kernels,
            heads,
            dtype,
            adapters or Adapters(),
            0,
        )
        self.format = PageFormat.of(dtype, 16, (kernels, [LatentShape(heads.latent, heads.rotary)] * 2))
        weight = FORMATS[kind](heads.latent, heads.query_heads * (heads.plain + heads.value), device=kernels.device)
        self.weight = weight.to(dtype) if kind == "dense" else weight.dequantize()
        self.bias = self.random(len(self.weight)) / 20
        self.part = Part(dense_weight(self.weight) if kind == "dense" else to_kernel(weight), self.bias)
        self.norm = Norm(1 + self.random(heads.latent) / 4, EPS)
        self.frequencies = (1e4 ** -torch.linspace(0, 1, heads.rotary // 2)).to(kernels.device)

    def random(self, *shape):
        self.seed += 1
        return randn(*shape, seed=self.seed, dtype=self.dtype, device=self.kernels.device)

    def segment(self, past, count, first=0, trailing=0, adapters=()):
        """Returns a segment with random entries, and those. Its padding and its pages' spare slots hold NaNs."""
        entries = self.random(1, 1, past + count + -(past + count) % self.format.page_tokens, self.heads.entry_size)
        entries[:, :, :first], entries[:, :, past:] = torch.nan, torch.nan
        history = History.unfilled(self.format, 1, entries.shape[2], (0,))
        store(history, 1, *entries.chunk(2, dim=3), None)
        sequence = history.sequences[0].truncated(self.format, past + count)
        return Segment(sequence, range(3, 3 + count), first, past + count - trailing, adapters), entries[0, 0, :past]

    def rotated(self, values, positions):
        """Rotates [tokens, heads, size] as complex numbers."""
        pairs = values.unflatten(2, (-1, 2)) if self.heads.reads_adjacent else values.unflatten(2, (2, -1)).mT
        angles = torch.tensor(positions, device=values.device)[:, None, None] * self.frequencies.double()
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * ROPE_SCALE * (1j * angles).exp())
        return (pairs if self.heads.writes_adjacent else pairs.mT).flatten(2)

    def expected(self, segment, past, queries, compressed):
        """Returns the new entries, the outputs, and which tokens are not padding."""
        heads, slots = self.heads, torch.arange(segment.sequence.length, device=past.device)
        latents, rotary = compressed.double().split([heads.latent, heads.rotary], dim=1)
        latents = rms_norm(latents, [heads.latent], self.norm.weight.double(), EPS)
        new = torch.cat([latents, self.rotated(rotary[:, None], segment.positions)[:, 0]], dim=1)
        latents, rotary = torch.cat([past.double().nan_to_num(), new]).split([heads.latent, heads.rotary], dim=1)
        runs = [(index, range(len(slots))) for index in segment.adapters]
        both = expected_output(latents, self.weight, self.bias, self.adapters, runs).view(
            len(slots), heads.query_heads, -1
        )
        plain, rotating = (
            queries.double().unflatten(1, (heads.query_heads, -1)).split([heads.plain, heads.rotary], dim=2)
        )
        scores = torch.einsum("qhd,khd->hqk", plain, both[..., : heads.plain])
        scores += torch.einsum("qhd,kd->hqk", self.rotated(rotating, segment.positions), rotary)
        real = (slots >= segment.first) & (slots < segment.end)
        visible = (slots[segment.past :, None] >= slots) & real
        weights = (scores * heads.score_scale).masked_fill(~visible, -torch.inf).softmax(2)
        return new, torch.einsum("hqk,khd->qhd", weights, both[..., heads.plain :]).flatten(1), real[segment.past :]

    def step(self, *pairs, places=None):
        """Checks the outputs and the stored entries of a step with these segments, and returns its batch."""
        heads, queue, segments = self.heads, Queue(self.kernels, overlap=True), [segment for segment, _ in pairs]
        batch, places = Batch(segments, self.format), places or tile_blocks(self.kernels.limits, heads.kv_heads)
        batch.cut(heads.tile_tokens, places, long_runs.FEWEST_TOKENS if long_runs.is_available(queue) else torch.inf)
        offsets = batch.offsets(batch.rows, batch.tile_count)
        projected = self.random(batch.rows, heads.query_heads * heads.query_size + heads.entry_size)
        given, data = projected.clone(), self.kernels.upload(batch.pack(offsets))
        tokens, table = offsets.tokens(data.data_ptr(), self.frequencies.data_ptr(), ROPE_SCALE), data[offsets.table :]
        tiles = QueryTiles(batch.tile_count, places) if batch.tile_count else None
        step = Step(
            queue, self.format, [tokens], table.data_ptr(), batch.rows == len(pairs), tiles, [self.adapters], None
        )
        step = step._replace(adapter_runs=batch.adapter_runs(), long_runs=batch.long_runs)
        parts = given.tensor_split([-heads.entry_size], dim=1)
        rows = Rows(heads, *parts, self.norm, self.format.describe(1, step.table), tokens)
        out = self.last_output = attend(step, rows, Projection((self.part,), 0, True))

        counts = [len(segment.positions) for segment in segments]
        for (segment, past), own, own_out in zip(pairs, projected.split(counts), out.split(counts), strict=True):
            new, expected, real = self.expected(segment, past, *own.tensor_split([-heads.entry_size], dim=1))
            stored = torch.cat(keys_and_values(History(self.format, [segment.sequence]), 1, segment.past), dim=3)
            assert error(stored[0, 0], new) <= LIMITS[self.dtype] and own_out.isfinite().all()
            assert max(map(error, own_out[real], expected[real])) <= 4 * LIMITS[self.dtype]
        return batch


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_of_the_expansion(kernels, kind):
    checker = Checker(kernels, WIDE._replace(query_heads=1) if kind == "padded groups" else SMALL, kind=kind)
    checker.step(checker.segment(40, 1), checker.segment(0, 18))


@pytest.mark.parametrize("pasts", [[0], [31], [32], [290], [70, 200], [5, 130, 63]], ids=str)
def test_decoding_across_pages_and_splits(kernels, dtype, pasts):
    checker = Checker(kernels, WIDE if pasts == [70, 200] else SMALL, dtype)
    batch = checker.step(*(checker.segment(past, 1, first=past // 100 * 37) for past in pasts), places=24)
    assert (batch.tile_count > len(pasts)) == (max(pasts) >= 32)


@pytest.mark.parametrize(("places", "splits"), [(1, 1), (400, 25)])
def test_a_long_context_in_one_block_and_in_many(kernels, places, splits):
    checker = Checker(kernels, SMALL)
    assert checker.step(checker.segment(1599, 1, first=17), places=places).tile_count == splits


def test_heads_that_take_two_blocks_and_a_card_with_one_buffer(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "limits", kernels.limits._replace(shared_bytes=24 << 10))
    checker = Checker(kernels, LatentHeads(70, 32, 32, 32, 32, 0.3), kind="dense")
    checker.step(checker.segment(100, 2), places=12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("small_steps")
def test_padding_long_runs_and_adapters_in_one_step(kernels, seed):
    rng, outputs = random.Random(seed), SMALL.query_heads * (SMALL.plain + SMALL.value)
    terms = [random_term(rng, SMALL.latent, outputs, kernels.device, (3, 20), 0.5) for _ in range(2)]
    terms = [term._replace(scale=term.scale / 5) for term in terms]
    scales = 1 + randn(outputs, device=kernels.device) / 4 if seed % 2 else None
    checker = Checker(kernels, SMALL._replace(reads_adjacent=seed < 2), adapters=Adapters([*terms, None], scales))
    shapes = [(rng.randint(40, 90), 20, 7, 3), (0, 25, 9, 0), (70, 1, 33, 0), (0, 9, 2, 2), (30, 5, 0, 0)]
    rng.shuffle(shapes)
    chosen = [(0,), (1, 2), (0, 1), (), (1,)]
    checker.step(*(checker.segment(*shape, own) for shape, own in zip(shapes, chosen, strict=True)))


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["4 bits", "dense", "act-order", "q5_0"])
def test_fp32(kernels, kind):
    checker = Checker(kernels, WIDE, torch.float32, kind)
    checker.step(checker.segment(70, 1), checker.segment(5, 60, 3))


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("heads", [GLM, DEEPSEEK._replace(latent=64, plain=32, value=32)], ids=["GLM", "many"])
def test_no_bit_depends_on_the_number_of_threads(kernels, heads, monkeypatch):
    checker, results = Checker(kernels, heads, torch.bfloat16), []
    for threads in (1, 2, 5):
        monkeypatch.setattr(kernels, "thread_count", lambda threads=threads: threads)
        checker.seed = 0
        checker.step(checker.segment(600, 1), checker.segment(0, 3))
        results.append(checker.last_output)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("heads", [GLM, DEEPSEEK, DEEPSEEK._replace(query_heads=16)], ids=["GLM", "V3", "V2-Lite"])
@pytest.mark.parametrize("kind", ["4 bits", "dense", "fp8"])
def test_real_sizes(gpu, heads, kind):
    checker = Checker(gpu, heads, gpu.dtypes[-1] if kind == "4 bits" else torch.float16, kind)
    checker.step(checker.segment(9000, 1))
    checker.step(*(checker.segment(37 * row, 1) for row in range(40)))
    checker.step(checker.segment(5000, 4), checker.segment(0, 300, 20))
    checker.step(checker.segment(0, 3), checker.segment(4200, 530, 10, 5), checker.segment(700, 1))
