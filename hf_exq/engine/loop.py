"""The greedy and sampling loop.

Each step starts, on a stream of its own, as soon as its token is sampled. The stopping criteria, the streamer and the
queueing of the next sample then overlap it. They all run exactly as often as in transformers' loop; only the last step
can be wasted.
"""

from typing import NamedTuple

import torch

from hf_exq.engine.call import Call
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

    def __init__(self, call: Call, runner: Runner, request: Request) -> None:
        self._call, self._runner, self._request = call, runner, request
        self._embedding, self._head = request.model.model.embed_tokens, request.model.lm_head
        self._history = call.cache.read()
        self._started: tuple[torch.Tensor, History] | None = None

    def prefill(self, prompt: list[torch.Tensor]) -> torch.Tensor:
        """The logits, [rows, 1, vocabulary]. It takes the embeddings out of the list, so that they can be freed."""
        embedded = prompt.pop()
        for chunk in embedded.split(self._request.config.prefill_chunk_size or embedded.shape[1], dim=1):
            (hidden,), self._history = self._call.run(self._runner, self._history, chunk, last_only=True)
            logits = self._head(hidden)
        self._runner.side.wait_for_caller()  # or its first upload could overwrite the prompt's batch
        self.hand_back()
        return logits

    @property
    def is_running(self) -> bool:
        return self._started is not None

    def start(self, tokens: torch.Tensor) -> None:
        embedded = self._embedding(tokens.to(self._runner.kernels.device)[:, None])[:, 0]
        self._started = self._call.decode(self._runner, self._history, embedded)

    def finish(self) -> torch.Tensor:
        """The logits. The host does not wait for them."""
        self._runner.side.make_caller_wait()
        (hidden, self._history), self._started = self._started, None  # type: ignore[misc]
        return self._head(hidden[:, None].clone())  # a hook may keep its input

    def hand_back(self) -> None:
        if self._request.cache_is_returned:
            self._call.cache.write(self._history)


def generate(request: Request, call: Call, prompt: list[torch.Tensor]) -> Generated:
    with call.engine.borrow(call.decoder) as runner:
        stepper = _Stepper(call, runner, request)
        generated = _loop(request, stepper, Sampler(request, runner.kernels), stepper.prefill(prompt))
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
            stepper.start(fed)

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
            stepper.start(fed)
        logits = stepper.finish()
