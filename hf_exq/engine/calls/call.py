"""Runs a transformers call, with rows of equal length, a padding mask and a cache, as steps of the engine."""

import itertools
from typing import Any

import torch

from hf_exq import upstream
from hf_exq.engine.calls import chunks
from hf_exq.engine.calls.caches import CacheView, bits_of
from hf_exq.engine.calls.history import History
from hf_exq.engine.calls.rows import Padding, Positions, read_images, read_mask
from hf_exq.engine.runtime.binding import BoundModel
from hf_exq.engine.runtime.runner import Runner
from hf_exq.engine.step.batch import Segment
from hf_exq.engine.step.pages import Sequence
from hf_exq.nn.stock import Unsupported, is_only_placed
from hf_exq.ops.attention import long_runs


class Call(BoundModel):
    """Creating a call changes nothing, and raises `Unsupported` if the stock code has to run.

    `run` raises `StaleDescription` if the model has changed. That check waits until the device is busy.
    """

    def __init__(
        self, body: Any, cache: Any, rows: int, columns: int, mask: Any, position_ids: torch.Tensor | None
    ) -> None:
        """`columns` is the number of new tokens in each row."""
        super().__init__(body, bits_of(cache), lambda layers: layers.choose(rows))
        self.cache = CacheView(cache, self.format, rows)

        self.length = self.cache.length + columns
        slots, token_types = range(self.cache.length, self.length), None
        if isinstance(mask, Padding):
            mask, token_types = mask.mask, mask.token_types
        self.firsts, self.ends = read_mask(mask, rows, self.length)
        self.cache.bind(self.decoder, self.firsts, self.ends, self.length)
        self.positions = Positions.read(position_ids, rows, slots, self.decoder.rotary.has_axes)
        if "flash" in (upstream.attention_implementation(body.config) or ""):
            self.require_unpacked()
        self._images = self._read_images(body.config, token_types, slots)
        self._sliding, self._recorded = self.cache.sliding, self.cache.recorded_states
        self._rescales_from: float = -torch.inf

    def _read_images(self, config: Any, token_types: Any, slots: range) -> list[list[range]]:
        rule = self.decoder.family.images
        images = read_images(token_types, rule.types(config) if rule else (), len(self.firsts), slots)
        for own, first, end in zip(images, self.firsts, self.ends, strict=True):
            if own and not first <= own[0].start < own[-1].stop <= end:
                raise Unsupported("an image's tokens are padding")
            if own and rule and rule.overrides_window and max(map(len, own)) > config.sliding_window:
                raise Unsupported("an image is longer than the window")
        return images

    def require_unpacked(self) -> None:
        """Refuses rows whose positions jump, which the stock code would treat as several packed sequences."""
        for row, (first, end) in enumerate(zip(self.firsts, self.ends, strict=True)):
            if (first, end) == (0, self.length) and self.positions.has_jumps(row):
                raise Unsupported("position_ids packs several sequences into a row")

    def embed(self, body: Any, arguments: dict[str, Any]) -> torch.Tensor:
        """Returns the first layer's input, followed by any extra columns that the family needs."""
        decoder, embedded = self.decoder, arguments.get("inputs_embeds")
        if embedded is None:
            embedded = decoder.family.member(body, "embed_tokens")(arguments["input_ids"])
        if is_only_placed(body.layers[0]):
            embedded = embedded.to(self.kernels.device)
        expected = (decoder.hidden_size,), decoder.dtype, self.kernels.device
        if (embedded.shape[2:], embedded.dtype, embedded.device) != expected:
            raise Unsupported("the embeddings differ from the layers in size, dtype or device")
        return decoder.family.first_input(body, embedded, arguments)

    def take_over(self, cache: Any) -> str | None:
        """Adopts the cache after the model's own forward has run the prompt. If it cannot, returns the reason."""
        try:
            self.cache = CacheView(cache, self.format, len(self.firsts))
            self.cache.bind(self.decoder, self.firsts, self.ends, self.length)
        except Unsupported as reason:  # The cache has changed, so it is too late for the stock loop.
            self.cache = CacheView(None, self.format, len(self.firsts))
            return str(reason)
        return None

    def rewind(self, position_ids: torch.Tensor) -> History:
        """Restarts the call on a whole text with these positions, and returns an empty history for it."""
        rows, self.length = len(self.firsts), position_ids.shape[1]
        self.positions, self.ends = Positions.read(position_ids, rows, range(self.length), False), [self.length] * rows
        return History(self.format, [Sequence()] * rows)

    def _set_rope(self, runner: Runner, like: torch.Tensor, positions: Positions) -> None:
        if self._rescales_from == torch.inf:
            return
        rotary = self.decoder.rotary
        if (steady := rotary.steady_length()) != torch.inf:
            if (last := positions.last()) < self._rescales_from:
                return
            rotary.adapt(like, last)
        runner.set_rope(rotary.tables(like.device))
        self._rescales_from = steady

    def steady_tokens(self, history: History) -> float:
        """Returns how many more tokens can be added before RoPE's frequencies change."""
        return self.decoder.rotary.steady_length() - (self.positions.rope[0][-1] + 1 + history.length - self.length)

    def extend(
        self, runner: Runner, history: History, embedded: torch.Tensor, are_drafts: bool = False, aside: bool = False
    ) -> tuple[torch.Tensor, History]:
        """Runs the same number of further tokens for each row. Pass the returned history to `settled`.

        If they `are_drafts`, it can be settled after any of them. If `aside`, the step runs on the side stream.
        """
        format, past = history.format, history.length
        count = len(embedded) // len(history.sequences)
        firsts = [row[-1] + 1 + past - self.length for row in self.positions.rope]
        positions = Positions([range(first, first + count) for first in firsts], [], [])
        self._set_rope(runner, embedded, positions)
        states_from = past + (1 if are_drafts else count)
        segments = [
            Segment(sequence.grown(format, count, states_from=states_from), position, first, past + count, adapters)
            for sequence, position, first, adapters in zip(
                history.sequences, positions.rope, self.firsts, self.adapters.ids, strict=True
            )
        ]
        hidden = runner.step(self.step_model, segments, embedded, aside=aside)
        return hidden, History(format, [segment.sequence for segment in segments], history.starts)

    def settled(self, history: History, length: int) -> History:
        """Returns the history's first `length` columns, without the pages and states that they no longer need."""
        format, sequences, starts = history.format, history.sequences, history.starts_at(length, self._sliding)
        if length < history.length:
            sequences = tuple([each.truncated(format, length) for each in sequences])
        if any(starts) or format.state_bytes:
            sequences = tuple([each.trimmed(format, starts, self._recorded is not None) for each in sequences])
        return history if sequences is history.sequences else History(format, sequences, starts)

    def run(
        self,
        runner: Runner,
        history: History,
        embedded: torch.Tensor,
        last_only: bool = False,
        every_layer: bool = False,
        keeps: bool = True,
        with_streams: bool = False,
    ) -> tuple[list[torch.Tensor], History]:
        """Runs the input's next columns. Returns each layer's input if `every_layer`, then the last norm's output.

        With `last_only`, only the last column is returned, and left padding is not computed. Without `keeps`, the
        returned history has no tokens. `with_streams` leaves any residual streams after the last output.
        """
        rows, columns, _ = embedded.shape
        past, format = history.length, history.format
        done = past - (self.length - len(self.positions.rope[0]))
        positions = self.positions.columns(slice(done, done + columns))
        states_from = self.length - (self._recorded or 0)
        self._set_rope(runner, embedded, positions)
        sources = self._sources(history, embedded, positions)

        sequences, slices = {}, []
        for row in dict.fromkeys(sources):
            sequence, skipped = history.sequences[row], 0
            if last_only and self.firsts[row] > past and sequence.start == past:
                skipped = min(self.firsts[row] - past, columns - 1)
                sequence = Sequence(past + skipped, past + skipped)
            sequences[row] = sequence
            images = [range(image.start - past, image.stop - past) for image in self._images[row]]
            slices.append(chunks.RowSlice(row, range(skipped, columns), images))

        outputs: list[torch.Tensor] = []
        unique, filled = len(sequences), 0
        for chunk in chunks.cut(slices, long_runs.CHUNK_TOKENS):
            segments = [
                Segment(
                    sequences[row].grown(format, len(own), states_from=states_from),
                    positions.rope[row][own.start : own.stop],
                    self.firsts[row],
                    self.ends[row],
                    self.adapters.ids[row],
                    positions.spatial[row][own.start : own.stop],
                    [range(image.start + past, image.stop + past) for image in images],
                )
                for row, own, images in chunk
            ]
            states: list[torch.Tensor] = []
            inputs = states if every_layer else None
            states.append(runner.step(self.step_model, segments, chunks.gather(embedded, chunk), last_only, inputs))
            self.confirm()
            states[-1] = states[-1] if with_streams else states[-1][:, : self.decoder.hidden_size]
            if last_only and chunk[-1].columns.stop < columns:  # The step's last row goes on in the next step.
                states = [states[0][:-1]]
            if not outputs:
                outputs = [state.new_empty(unique * (1 if last_only else columns), state.shape[1]) for state in states]
            for output, state in zip(outputs, states, strict=True):
                output[filled : filled + len(state)] = state
            filled += len(states[0])
            for (row, own, _), segment in zip(chunk, segments, strict=True):
                starts = history.starts_at(segment.sequence.length, self._sliding)
                trimmed = segment.sequence.trimmed(format, starts, self._recorded is not None)
                sequences[row] = trimmed if keeps or own.stop < columns else Sequence()
            del segments, segment, trimmed, states, state  # Free them before the next step allocates.

        outputs = [output.view(unique, -1, output.shape[1]) for output in outputs]
        if unique < rows:
            places = {row: place for place, row in enumerate(sequences)}
            outputs = [output[[places[source] for source in sources]] for output in outputs]
        starts = history.starts_at(past + columns, self._sliding)
        return outputs, History(format, [sequences[source] for source in sources], starts)

    def _sources(self, history: History, embedded: torch.Tensor, positions: Positions) -> list[int]:
        """Maps each row to the first of its equal neighbours, so that beams and samples compute their prompt once."""
        sources = list(range(len(embedded)))
        if embedded.shape[1] == 1:
            return sources
        by_row = (self.firsts, self.ends, self.adapters.ids, positions.rope, positions.spatial, self._images)
        facts = zip(map(id, history.sequences), *by_row, strict=True)
        alike = [earlier == later for earlier, later in itertools.pairwise(facts)]
        if any(alike):
            bits = embedded.flatten(1).contiguous().view(torch.int16)
            for row, equal in enumerate((bits[1:] == bits[:-1]).all(1).tolist()):
                if equal and alike[row]:
                    sources[row + 1] = sources[row]
        return sources
