"""Samples the next token of every row by that row's own settings, without making the host wait for the device."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_exq.ops.launch import abi
from hf_exq.ops.launch.backend import Library
from hf_exq.ops.launch.queue import Queue
from hf_exq.ops.layout import ceil_div
from hf_exq.ops.sample import sample_rows
from hf_exq.scheduler.jobs import Job, Score
from hf_exq.scheduler.scores import Logprobs, logprobs_of


def upload_indices(kernels: Library, indices: Sequence[int]) -> torch.Tensor:
    return kernels.upload(array("q", indices).tobytes()).view(torch.int64)


Drawn = tuple[int, int, Score | None]  # a token, whether its draw failed, and its score


class LaterRow(NamedTuple):
    """A job's settings for a position that follows drafts."""

    job: Job
    settings: Any


class RowSampler:
    """A job's sampling settings and their tensors on the device. The kernel keeps the token counts up to date."""

    def __init__(self, kernels: Library, job: Job, tokens: array, vocabulary: int) -> None:
        self.job, self._kernels, sampling = job, kernels, job.sampling
        self._bias = self._seen = self._no_ends = None
        self._allowed: torch.Tensor | None = None  # the mask of the next draw
        if sampling.bias:
            biased, values = zip(*sampling.bias, strict=True)
            self._bias = torch.zeros(vocabulary, dtype=torch.float32, device=kernels.device)
            weights = kernels.upload(array("f", values).tobytes()).view(torch.float32)
            self._bias.index_add_(0, upload_indices(kernels, biased), weights)
        if sampling.has_penalties:
            known, start = upload_indices(kernels, tokens.tolist()), len(job.prompt)
            self._seen = torch.zeros(vocabulary, dtype=torch.int32, device=kernels.device)
            self._seen.index_fill_(0, known[:start], 1)
            self._seen.index_add_(0, known[start:], self._seen.new_full((len(tokens) - start,), 2))
        if not job.may_end:
            allowed = np.ones(32 * ceil_div(vocabulary, 32), bool)
            allowed[list(job.end_tokens)] = False
            self._no_ends = kernels.upload(np.packbits(allowed, bitorder="little").tobytes())
        self.settings = abi.RowSettings(
            bias=abi.address(self._bias),
            seen=abi.address(self._seen),
            seed=sampling.seed,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            temperature=sampling.temperature,
            top_k=sampling.top_k if sampling.top_k < vocabulary else 0,
            dropped_mass=1 - sampling.top_p,
            min_p=sampling.min_p,
        )

    def advance(self) -> None:
        """Prepares the next draw, once the last token is known. Raises ValueError if the constraint is stuck."""
        job = self.job
        self.settings.draws = job.answered
        if job.constraint is not None and (allowed := job.constraint.allowed()) is not None:
            self._allowed = self._kernels.upload(allowed)
            self.settings.allowed = self._allowed.data_ptr()
        elif self._no_ends is not None and not job.may_end:
            self._allowed, self.settings.allowed = self._no_ends, self._no_ends.data_ptr()
        elif self._allowed is not None:
            self._allowed = self.settings.allowed = None

    @property
    def is_steady(self) -> bool:
        """Whether these settings hold for later positions too, whichever tokens come between."""
        return self._seen is None and self._allowed is None

    def ahead(self, tokens: int) -> LaterRow:
        settings = abi.RowSettings.from_buffer_copy(self.settings)
        settings.draws += tokens
        return LaterRow(self.job, settings)


class Draw:
    """One step's sampled tokens. The device can use them at once, while a copy is on its way to the host."""

    def __init__(self, kernels: Library, logits: torch.Tensor, rows: Sequence[RowSampler | LaterRow]) -> None:
        """This overwrites the fp32 `logits`."""
        self._counts = {index: row.job.best_count for index, row in enumerate(rows) if row.job.best_count is not None}
        if self._counts:
            scored = upload_indices(kernels, list(self._counts))
            logprobs = logprobs_of(logits.index_select(0, scored))
        settings = b"".join([row.settings for row in rows])
        results = sample_rows(Queue(kernels), logits, settings, any(row.settings.top_k for row in rows))
        self.tokens = results[0]
        self._results = results.to("cpu", non_blocking=True)
        if self._counts:
            scores = Logprobs.of(logprobs, self.tokens.index_select(0, scored), max(self._counts.values()))
            self._scores = Logprobs(*(each.to("cpu", non_blocking=True) for each in scores))
        self._arrived = kernels.new_event()
        self._arrived.record(kernels.current_stream())

    def wait(self) -> list[Drawn]:
        self._arrived.synchronize()
        tokens, failed = self._results.tolist()
        scores: list[Score | None] = [None] * len(tokens)
        if self._counts:
            for (index, count), score in zip(self._counts.items(), self._scores.listed(), strict=True):
                scores[index] = Score(score.chosen, score.best[:count])
        return list(zip(tokens, failed, scores, strict=True))
