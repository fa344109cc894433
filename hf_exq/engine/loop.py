"""The greedy and sampling loop.

Each step starts, on a stream of its own, as soon as its token is sampled. The stopping criteria, the streamer and the
queueing of the next sample then overlap it. They all run exactly as often as in transformers' loop; only the last step
can be wasted.
"""

from typing import NamedTuple

import torch

from hf_exq.engine.call import Call
from hf_exq.engine.ends import Ends
from hf_exq.engine.history import History
from hf_exq.engine.request import Request
from hf_exq.engine.runner import Runner
from hf_exq.engine.sampler import Sampler


class Generated(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None
    logits: tuple[torch.Tensor, ...] | None


class _Stepper:
    """Between `start` and `finish` the layers run beside whatever the caller does on the current stream."""

    def __init__(self, ends: Ends, call: Call, runner: Runner, request: Request) -> None:
        self._ends, self._call, self._runner, self._request = ends, call, runner, request
        self._history = call.cache.read()
        self._restart_length = torch.inf if ends.is_wrapped else ends.family.restart_length(ends.body.config)
        self._started: tuple[torch.Tensor, History] | None = None

    def prefill(self, prompt: list[torch.Tensor]) -> torch.Tensor:
        """The logits, [rows, 1, vocabulary]. It takes the embeddings out of the list, so that they can be freed."""
        embedded = prompt.pop()
        for chunk in embedded.split(self._request.config.prefill_chunk_size or embedded.shape[1], dim=1):
            (hidden,), self._history = self._call.run(self._runner, self._history, chunk, last_only=True)
            logits = self._ends.logits(hidden)
        self.hand_back()
        return logits

    @property
    def is_running(self) -> bool:
        return self._started is not None

    def start(self, sequences: torch.Tensor, tokens: torch.Tensor) -> None:
        """`tokens` follow the first `history.length` columns of `sequences`."""
        call, runner, length = self._call, self._runner, self._history.length
        tokens = tokens.to(runner.kernels.device)[:, None]
        if length != self._restart_length:
            self._started = call.decode(runner, self._history, self._ends.embed(tokens)[:, 0])
            return
        text = torch.cat([sequences[:, :length].to(tokens.device).clamp(min=0), tokens], dim=1)  # padding may be -1
        empty = call.rewind(self._request.positions_up_to(length + 1))
        (hidden,), history = call.run(runner, empty, self._ends.embed(text), last_only=True)
        runner.side.wait_for_caller()
        self._started = hidden[:, 0], history

    def finish(self) -> torch.Tensor:
        """The logits. The host does not wait for them."""
        self._runner.side.make_caller_wait()
        (hidden, self._history), self._started = self._started, None  # type: ignore[misc]
        return self._ends.logits(hidden[:, None].clone())  # a hook may keep its input

    def hand_back(self) -> None:
        if self._request.cache_is_returned:
            self._call.cache.write(self._history)


def generate(request: Request, ends: Ends, call: Call, prompt: list[torch.Tensor]) -> Generated:
    if ends.is_wrapped:
        call.confirm()
        logits = request.stock_prefill()
        call.take_over(request.cache)
    with call.engine.borrow(call.decoder) as runner:
        stepper = _Stepper(ends, call, runner, request)
        if not ends.is_wrapped:
            logits = stepper.prefill(prompt)
        elif not request.cache_is_returned:
            call.cache.let_go()
        runner.side.wait_for_caller()  # or its first upload could overwrite the prompt's batch
        generated = _loop(request, stepper, Sampler(request, runner.kernels), logits)
        runner.drain()
        stepper.hand_back()
    if request.streamer is not None:
        request.streamer.end()
    return generated


def _loop(request: Request, stepper: _Stepper, sample: Sampler, logits: torch.Tensor) -> Generated:
    config, sequences = request.config, request.input_ids
    scores: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    raw: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pad = request.pad_token if any(hasattr(criterion, "eos_token_id") for criterion in request.criteria) else None
    pad = None if pad is None or len(sequences) == 1 else pad.to(sequences.device)
    can_embed_pad = pad is None or 0 <= (config.pad_token_id or 0) < logits.shape[-1]  # many repositories say -1
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    max_length = request.criteria.max_length or torch.inf

    while True:
        logits = logits[:, -1].to(sequences.device, torch.float32, copy=True)
        sampled, processed = sample(sequences, logits)
        tokens = sampled if pad is None else torch.where(finished, pad, sampled)
        fed = tokens if can_embed_pad else sampled
        if sequences.shape[1] + 1 < max_length:
            stepper.start(sequences, fed)

        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        finished = finished | request.criteria(sequences, scores).bool()
        sample.raise_if_failed()
        if request.streamer is not None:
            request.streamer.put(tokens.cpu())
        if finished.cpu().all():
            return Generated(sequences, scores, raw)
        if not stepper.is_running:
            stepper.start(sequences, fed)
        logits = stepper.finish()
