"""The greedy and sampling loop.

Each step starts as soon as its token is picked. The stopping criteria, the streamer and the queueing of the next
pick then overlap it. They all run exactly as often as in transformers' loop; only the last step can be wasted.
"""

from typing import NamedTuple

import torch

from hf_exq.engine.decoder import Decoder
from hf_exq.engine.request import Request
from hf_exq.engine.sampler import Sampler
from hf_exq.engine.stepper import Stepper
from hf_exq.engine.workspace import Workspace, borrow

# A prompt with more KV than this is not made to fit beside the last call's.
LARGE_PROMPT_BYTES = 256 << 20


class Generated(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None
    logits: tuple[torch.Tensor, ...] | None


def generate(decoder: Decoder, request: Request) -> Generated:
    with borrow(decoder) as workspace:
        embeds = request.inputs.get("inputs_embeds")
        prompt = request.input_ids if embeds is None else embeds
        token_bytes = sum(4 * layer.heads.kv_heads * layer.heads.size for layer in decoder.layers)
        if request.cache_is_returned or prompt.shape[0] * prompt.shape[1] * token_bytes > LARGE_PROMPT_BYTES:
            workspace.storage.release()
        generated = _loop(decoder, workspace, request)
    if request.streamer is not None:
        request.streamer.end()
    return generated


def _loop(decoder: Decoder, workspace: Workspace, request: Request) -> Generated:
    config, sequences = request.config, request.input_ids
    scores: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
    raw: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pad = request.pad_token if any(hasattr(criterion, "eos_token_id") for criterion in request.criteria) else None
    pad = None if pad is None or len(sequences) == 1 else pad.to(sequences.device)
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    max_length = request.criteria.max_length or torch.inf
    pick = Sampler(request, decoder.kernels)

    logits = request.prefill()
    stepper = Stepper(decoder, workspace, request)
    while True:
        logits = logits[:, -1].to(sequences.device, torch.float32, copy=True)
        tokens, processed = pick(sequences, logits)
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        if sequences.shape[1] + 1 < max_length:
            stepper.start(tokens)

        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        finished = finished | request.criteria(sequences, scores).bool()
        pick.raise_if_failed()
        if request.streamer is not None:
            request.streamer.put(tokens.cpu())
        if finished.cpu().all():
            break
        if not stepper.running:
            stepper.start(tokens)
        logits = stepper.finish()

    if request.cache_is_returned:
        workspace.stream.synchronize()
        workspace.storage.hand_back(stepper.length)
    return Generated(sequences, scores, raw)
