"""A call in transformers' terms, with rows of one length, a padding mask and a cache, as steps of the engine."""

import itertools
from collections.abc import Sequence as Items
from typing import Any

import torch

from hf_exq.engine import chunks
from hf_exq.engine.batch import Span
from hf_exq.engine.caches import CacheView, bits_of
from hf_exq.engine.decoder import require_stock_body
from hf_exq.engine.history import History
from hf_exq.engine.pages import Sequence
from hf_exq.engine.runner import Model, Runner
from hf_exq.engine.switch import engine_of
from hf_exq.engine.watch import StaleDescription
from hf_exq.nn.stock import Unsupported
from hf_exq.ops import long_attention

PADDING_AFTER_A_TOKEN = 'the attention mask has padding after a token; use padding_side="left"'


class Call:
    """Making one changes nothing, and raises `Unsupported` if the stock code has to run.

    `run` raises `StaleDescription` if the model has changed in a way that is only looked for once the device is busy.
    """

    def __init__(
        self, body: Any, cache: Any, rows: int, columns: int, mask: Any, position_ids: torch.Tensor | None
    ) -> None:
        """`columns` are the input's new ones, and the last of `position_ids`."""
        require_stock_body(body)
        self.engine = engine_of(body)
        self.decoder, self._pinned, self._unconfirmed = self.engine.describe(body)
        device_type = self.decoder.kernels.device.type
        if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != self.decoder.dtype:
            raise Unsupported("autocast is on, to another dtype than the model's")
        self._adapters = self.decoder.lora_layers.choose(rows)
        self._unconfirmed += self._adapters.unconfirmed
        self.model = Model(self.decoder, self._adapters.table, self.decoder.page_format(bits_of(cache)))
        self.cache = CacheView(cache, self.model.format, rows)

        self.length = length = self.cache.length + columns
        self.firsts, self.ends = ([0] * rows, [length] * rows) if mask is None else _read_mask(mask, rows, length)
        self.cache.require_computed(self.firsts)
        self.positions: list[Items[int]] = [range(self.cache.length, length)] * rows
        if position_ids is not None:
            if position_ids.shape not in ((1, columns), (rows, columns)) or position_ids.is_floating_point():
                raise Unsupported("position_ids is not an integer for each token")
            self.positions = position_ids.tolist() * (rows // len(position_ids))
            if "flash" in (body.config._attn_implementation or ""):
                self.require_unpacked()
        self._sliding = self.cache.sliding
        self._rescales_from: float = -torch.inf

    def require_unpacked(self) -> None:
        """Where the stock code takes a jump in the positions for the start of another sequence."""
        for positions, first, end in zip(self.positions, self.firsts, self.ends, strict=True):
            if (first, end) == (0, self.length) and any(b - a != 1 for a, b in itertools.pairwise(positions)):
                raise Unsupported("position_ids packs several sequences into a row")

    def require_embedded(self, embedded: torch.Tensor) -> None:
        expected = (self.decoder.hidden_size,), self.decoder.dtype, self.decoder.kernels.device
        if (embedded.shape[2:], embedded.dtype, embedded.device) != expected:
            raise Unsupported("the embeddings differ from the layers in size, dtype or device")

    def _confirm(self) -> None:
        watches, self._unconfirmed = self._unconfirmed, []
        if [watch for watch in watches if not watch.holds()]:
            raise StaleDescription

    def _set_rope(self, runner: Runner, like: torch.Tensor, positions: list[Items[int]]) -> None:
        """Dynamic and long RoPE change their frequencies once a position passes the trained context."""
        if self._rescales_from == torch.inf:
            return
        rotary, trained = self.decoder.rotary, torch.inf
        if "dynamic" in rotary.rope_type:
            trained = rotary.original_max_seq_len
        elif rotary.rope_type == "longrope":
            trained = rotary.config.rope_parameters["original_max_position_embeddings"]
        if trained != torch.inf:
            if (last := max(map(max, positions))) < self._rescales_from:
                return
            rotary(like, torch.full((1, 1), last, device=like.device))
        runner.set_rope(rotary.inv_freq, rotary.attention_scaling)
        self._rescales_from = trained

    def decode(self, runner: Runner, history: History, embedded: torch.Tensor) -> tuple[torch.Tensor, History]:
        """One more token for each row, after the input. The result is ready once the side stream is."""
        format, length = history.format, history.length + 1
        positions: list[Items[int]] = [(row[-1] + length - self.length,) for row in self.positions]
        self._set_rope(runner, embedded, positions)
        spans = [
            Span(sequence.grown(format, 1), position, first, length, slots)
            for sequence, position, first, slots in zip(
                history.sequences, positions, self.firsts, self._adapters.slots, strict=True
            )
        ]
        hidden = runner.step(self.model, spans, embedded, aside=True)
        starts, sequences = history.starts_at(length, self._sliding), [span.sequence for span in spans]
        if any(starts):
            sequences = [sequence.trimmed(format, starts) for sequence in sequences]
        return hidden, History(format, sequences, starts)

    def run(
        self,
        runner: Runner,
        history: History,
        embedded: torch.Tensor,
        last_only: bool = False,
        every_layer: bool = False,
        keeps: bool = True,
    ) -> tuple[list[torch.Tensor], History]:
        """The input's next columns: each layer's input if asked for, then the last norm's output, shaped as `embedded`.

        If `last_only`, they have the last column alone, and padding is not computed. Unless it `keeps` them, the
        history that comes back has no tokens.
        """
        rows, columns, _ = embedded.shape
        past, format = history.length, history.format
        done = past - (self.length - len(self.positions[0]))
        positions = [row[done : done + columns] for row in self.positions]
        self._set_rope(runner, embedded, positions)
        sources = self._sources(history, embedded, positions)

        sequences, pieces = {}, []
        for row in dict.fromkeys(sources):
            sequence, skipped = history.sequences[row], 0
            if last_only and self.firsts[row] > past and sequence.start == past:
                skipped = min(self.firsts[row] - past, columns - 1)
                sequence = Sequence(past + skipped, past + skipped)
            sequences[row] = sequence
            pieces.append(chunks.Piece(row, range(skipped, columns)))

        outputs: list[torch.Tensor] = []
        unique, filled = len(sequences), 0
        for chunk in chunks.cut(pieces, long_attention.CHUNK_TOKENS):
            spans = [
                Span(
                    sequences[row].grown(format, len(own)),
                    positions[row][own.start : own.stop],
                    self.firsts[row],
                    self.ends[row],
                    self._adapters.slots[row],
                )
                for row, own in chunk
            ]
            states: list[torch.Tensor] = []
            inputs = states if every_layer else None
            states.append(runner.step(self.model, spans, chunks.gather(embedded, chunk), last_only, inputs))
            self._confirm()
            if last_only and chunk[0].columns.stop < columns:  # a row that goes on has a step to itself
                states = [states[0][:0]]
            if not outputs:
                outputs = [state.new_empty(unique * (1 if last_only else columns), state.shape[1]) for state in states]
            for output, state in zip(outputs, states, strict=True):
                output[filled : filled + len(state)] = state
            filled += len(states[0])
            for (row, own), span in zip(chunk, spans, strict=True):
                trimmed = span.sequence.trimmed(format, history.starts_at(span.sequence.length, self._sliding))
                sequences[row] = trimmed if keeps or own.stop < columns else Sequence()
            del spans, span, trimmed, states, state  # before the next step takes its memory

        outputs = [output.view(unique, -1, output.shape[1]) for output in outputs]
        if unique < rows:
            places = {row: place for place, row in enumerate(sequences)}
            outputs = [output[[places[source] for source in sources]] for output in outputs]
        starts = history.starts_at(past + columns, self._sliding)
        return outputs, History(format, [sequences[source] for source in sources], starts)

    def _sources(self, history: History, embedded: torch.Tensor, positions: list[Items[int]]) -> list[int]:
        """For each row, the first of the run of equal rows that it is in. Beams and samples repeat their prompt."""
        sources = list(range(len(embedded)))
        if embedded.shape[1] == 1:
            return sources
        facts = zip(map(id, history.sequences), self.firsts, self.ends, self._adapters.slots, positions, strict=True)
        alike = [earlier == later for earlier, later in itertools.pairwise(facts)]
        if any(alike):
            bits = embedded.flatten(1).contiguous().view(torch.int16)
            for row, equal in enumerate((bits[1:] == bits[:-1]).all(1).tolist()):
                if equal and alike[row]:
                    sources[row + 1] = sources[row]
        return sources


def _read_mask(mask: Any, rows: int, length: int) -> tuple[list[int], list[int]]:
    """Where each row's tokens start and end."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        raise Unsupported("the attention mask is not a matrix of padding")
    if mask.shape != (rows, length):
        raise Unsupported("the attention mask does not cover the cache and the input")
    firsts, ends = [], []
    for row in map(bytes, mask.bool().contiguous().cpu().numpy()):
        first, end = (row.find(1), row.rfind(1) + 1) if 1 in row else (length, length)
        if row.find(0, first, end) >= 0:
            raise Unsupported(PADDING_AFTER_A_TOKEN)
        firsts.append(first)
        ends.append(end)
    return firsts, ends
