"""The greedy and sampling loop.

Each step starts, on a stream of its own, as soon as its token is sampled. The stopping criteria, the streamer and the
queueing of the next sample then overlap it. They all run exactly as often as in transformers' loop; only the last step
can be wasted.
"""

from typing import NamedTuple

import torch

from hf_exq.engine.calls.call import Call
from hf_exq.engine.generation.request import Request
from hf_exq.engine.generation.sampler import Sampler
from hf_exq.engine.generation.stepper import Stepper, runs_callers_code
from hf_exq.engine.model.outer import OuterLayers
from hf_exq.engine.speculation.drafters import Drafter


class Generated(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None
    logits: tuple[torch.Tensor, ...] | None


def generate(
    request: Request, outer: OuterLayers, call: Call, prompt: list[torch.Tensor], drafter: Drafter | None = None
) -> Generated:
    obstacle = None
    if has_stock_prefill := not prompt:
        call.confirm()
        logits = request.stock.prefill()
        obstacle = call.take_over(request.cache)
    with call.runner() as runner:
        stepper = Stepper(outer, call, runner, request, drafter)
        if not has_stock_prefill:
            logits = stepper.prefill(prompt)
        elif obstacle:
            stepper.fall_back(obstacle)
        elif not (request.cache_is_returned or runs_callers_code(request, outer)):
            call.cache.let_go()
        runner.side.wait_for_caller()  # Otherwise its first upload could overwrite the prompt's batch.
        generated = _loop(request, stepper, Sampler(request, runner.kernels), logits)
        runner.drain()
        stepper.update_returned_cache()
    if request.streamer is not None:
        request.streamer.end()
    return generated


def _loop(request: Request, stepper: Stepper, sample: Sampler, logits: torch.Tensor) -> Generated:
    config, sequences = request.config, request.input_ids
    scores: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    raw: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pad = request.pad_token if any(hasattr(criterion, "eos_token_id") for criterion in request.criteria) else None
    pad = None if pad is None or len(sequences) == 1 else pad.to(sequences.device)
    can_embed_pad = pad is None or 0 <= (config.pad_token_id or 0) < logits.shape[-1]  # Many configs say -1.
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    max_length = request.criteria.max_length or torch.inf

    while True:
        with sample.kernels.between_steps():
            logits = logits[:, -1].to(sequences.device, torch.float32, copy=True)
            sampled, processed = sample(sequences, logits)
        tokens = sampled if pad is None else torch.where(finished, pad, sampled)
        fed = tokens if can_embed_pad else sampled
        room = max_length - sequences.shape[1] - 2
        has_drafts = bool(stepper.speculator and stepper.speculator.drafts)
        if room >= 0 and not has_drafts:
            stepper.start(sequences, fed, room, are_observed=False)
        if stepper.speculator and not stepper.speculator.accept(int(tokens)) and has_drafts and room >= 0:
            stepper.start(sequences, fed, room, are_observed=True)

        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        finished = finished | request.criteria(sequences, scores).bool()
        sample.raise_if_failed()
        if request.streamer is not None:
            request.streamer.put(tokens.cpu())
        if finished.cpu().all():
            return Generated(sequences, scores, raw)
        if room < 0:  # The caller's own criterion has overruled the maximum length.
            stepper.start(sequences, fed, 0, are_observed=True)
        logits = stepper.next_logits(sequences)
