"""Runs attention alone through the engine's pages and batches, and checks it against a softmax in fp64."""

from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm
from transformers.models.glm4 import modeling_glm4
from transformers.models.phi3 import modeling_phi3

from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.layers.keys import keys_and_values, store
from hf_exq.engine.step.batch import Batch, Segment
from hf_exq.engine.step.context import QueryTiles, Step
from hf_exq.engine.step.pages import PageFormat, Sequence
from hf_exq.ops.attention import kv_entry, long_runs
from hf_exq.ops.attention.paged import UNQUANTIZED, Heads
from hf_exq.ops.launch.queue import Queue
from tests.kernels import LIMITS, error, randn

ROPE_SCALE = 1.1


def make_heads(query_heads, kv_heads, size, window=None, normed=False, **options):
    norms = [1 + randn(size, seed=seed, **options) / 4 if normed else None for seed in (1, 2)]
    return Heads(query_heads, kv_heads, size, size**-0.5, window, *norms, 0.1)


class CheckedSequence(NamedTuple):
    """A sequence, and what it should hold: for each layer [keys or values, kv_heads, slots, size], in fp64."""

    sequence: Sequence
    dense: tuple
    first: int = 0


class AttentionChecker:
    def __init__(self, kernels, dtype, bits, layers):
        self.kernels, self.dtype, self.bits, self.layers = kernels, dtype, bits, layers
        self.format = PageFormat.of(dtype, bits, (kernels, [heads.cached for heads in layers]))
        self.pairs = layers[0].variant.pairs or layers[0].size // 2
        frequencies = (1e4 ** -torch.linspace(0, 1, self.pairs)).to(kernels.device)
        self.frequencies = torch.nn.functional.pad(frequencies, (0, layers[0].size // 2 - self.pairs), value=torch.nan)
        self.seed, self.outputs = 0, []

    def random(self, *shape):
        self.seed += 1
        return randn(*shape, seed=self.seed, dtype=self.dtype, device=self.kernels.device)

    def unpacked(self, stored):
        return (stored if self.bits == UNQUANTIZED else kv_entry.unpack(stored, self.bits)).double()

    def stored(self, sequence, layer):
        return torch.stack(keys_and_values(History(self.format, [sequence]), layer, 0))[:, 0]

    def filled(self, length, first=0):
        """Returns a sequence of random keys and values. The padding before slot `first` holds NaNs."""
        past = [self.random(2, 1, heads.kv_heads, length, heads.size) for heads in self.layers]
        past = past if self.bits == UNQUANTIZED else [kv_entry.pack(each, self.bits) for each in past]
        for each in past:
            each[:, :, :, :first].view(torch.uint8).fill_(255)
        history = History.unfilled(self.format, 1, length, (0,) * len(self.format.windows))
        for layer, both in enumerate(past):
            store(history, layer, *both, None)
        (sequence,) = history.sequences
        return CheckedSequence(sequence, tuple(self.unpacked(each[:, 0]) for each in past), first)

    def rotated(self, qkv, heads, positions):
        """Returns the queries, keys, values and gates, each as [heads, tokens, size]."""
        variant, keys = heads.variant, heads.kv_heads * heads.size
        q, k, v = (
            each.unflatten(1, (-1, heads.size)) for each in qkv.double().split([heads.query_width, keys, keys], 1)
        )
        q, gates = (q[:, ::2], q[:, 1::2].sigmoid()) if variant.gated else (q, torch.ones_like(q))
        if heads.query_norm is not None:
            q = rms_norm(q, [heads.size], heads.query_norm.double() + variant.norm_offset, heads.norm_eps)
            k = rms_norm(k, [heads.size], heads.key_norm.double() + variant.norm_offset, heads.norm_eps)
        v = rms_norm(v, [heads.size], eps=heads.norm_eps) if variant.normalises_values else v
        angles = (
            (torch.tensor(positions, device=qkv.device)[:, None] * self.frequencies[: self.pairs]).repeat(1, 2).double()
        )
        rotate = (modeling_glm4 if variant.adjacent else modeling_phi3).apply_rotary_pos_emb
        q, k = rotate(q, k, ROPE_SCALE * angles.cos(), ROPE_SCALE * angles.sin())
        return [each.transpose(0, 1) for each in (q, k, v, gates)]

    def expected(self, queries, gates, context, heads, segment):
        variant, (keys, values) = heads.variant, context.nan_to_num().repeat_interleave(heads.group, dim=1)
        slots = torch.arange(segment.sequence.length, device=keys.device)
        behind = slots[segment.past :, None] - slots
        visible = behind >= 0
        for image in segment.images if variant.sees_images else ():
            visible[image.start - segment.past : image.stop - segment.past, image.start : image.stop] = True
        visible &= (behind < (heads.window or 1 << 30)) & (slots >= segment.first) & (slots < segment.end)
        scores = queries @ keys.mT * heads.score_scale
        scores = (scores / variant.soft_cap).tanh() * variant.soft_cap if variant.soft_cap else scores
        sinks = torch.full_like(scores[..., :1], -torch.inf)
        if variant.sinks is not None:
            sinks[:] = variant.sinks[:, None, None]
        weights = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks], dim=2).softmax(2)[..., :-1]
        return (weights.nan_to_num() @ values * gates).transpose(0, 1).flatten(1)

    def step(self, twins, counts, trailing=0, blocks=6, decodes=None, images=()):
        """Checks each layer's output and what it stores. The last `trailing` slots of each sequence are padding."""
        segments = []
        for (sequence, _, first), count in zip(twins, counts, strict=True):
            length = sequence.length + count
            positions = [slot - first + 3 for slot in range(sequence.length, length)]
            segments.append(
                Segment(sequence.grown(self.format, count), positions, first, length - trailing, images=images)
            )
        batch, queue = Batch(segments, self.format), Queue(self.kernels)
        if decodes is None:
            decodes = all(segment.decodes for segment in segments) and self.layers[0].can_decode(self.bits)
        if not decodes:
            is_taken = long_runs.is_available(queue) and self.layers[0].takes_long_runs
            batch.cut(self.layers[0].tile_tokens, blocks, long_runs.FEWEST_TOKENS if is_taken else torch.inf)
        offsets = batch.offsets(batch.rows, batch.tile_count)
        data = self.kernels.upload(batch.pack(offsets))
        tokens = offsets.tokens(data.data_ptr(), self.frequencies.data_ptr(), ROPE_SCALE)
        tiles = QueryTiles(min(blocks, batch.tile_count), blocks) if batch.tile_count else None
        step = Step(
            queue,
            self.format,
            [tokens],
            data.data_ptr() + offsets.table,
            decodes,
            tiles,
            (),
            None,
            long_runs=batch.long_runs,
        )

        grown = [[] for _ in segments]
        for layer, heads in enumerate(self.layers):
            qkv = 2 * self.random(batch.rows, heads.query_width + 2 * heads.kv_heads * heads.size)
            upcoming = [qkv.new_empty(size) for size in (2056, 50000)]
            out = step.attend(layer, qkv.clone(), heads, ())
            self.outputs.append(out)
            if decodes:
                assert torch.equal(out, step.attend(layer, qkv.clone(), heads, upcoming))
            for index, (segment, own, own_out) in enumerate(
                zip(segments, qkv.split(counts), out.split(counts), strict=True)
            ):
                queries, *new, gates = self.rotated(own, heads, segment.positions)
                new, past = torch.stack(new), twins[index].dense[layer]
                expected = self.expected(queries, gates, torch.cat([past, new], dim=2), heads, segment)
                wrong = error(own_out, expected) if expected.any() else own_out.abs().max().item()
                assert wrong <= 4 * LIMITS[self.dtype]
                written = self.unpacked(
                    torch.stack(keys_and_values(History(self.format, [segment.sequence]), layer, segment.past))[:, 0]
                )
                rounding = 0 if self.bits == UNQUANTIZED else error(self.unpacked(kv_entry.pack(new, self.bits)), new)
                assert error(written, new) <= LIMITS[self.dtype] + 1.2 * rounding
                grown[index].append(torch.cat([past, written], dim=2))
        return [
            CheckedSequence(segment.sequence, tuple(dense), segment.first)
            for segment, dense in zip(segments, grown, strict=True)
        ]
