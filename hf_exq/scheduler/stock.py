"""Runs one job through `generate()`: for models off the engine, and for what the scheduler cannot do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from transformers import LogitsProcessorList, StoppingCriteriaList

from hf_exq.engine.calls.forward import CACHE
from hf_exq.nn.kv_cache import QuantizedKVCache
from hf_exq.ops.attention.paged import UNQUANTIZED
from hf_exq.scheduler.jobs import NO_DISTRIBUTION, End, Job, Sampling, Score, Update
from hf_exq.scheduler.scores import ROWS_AT_ONCE, Logprobs, logprobs_of

# These override the model's generation config, because the job's own settings take their place.
_NEUTRAL = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0,
    "min_new_tokens": None, "suppress_tokens": None, "stop_strings": None, "eos_token_id": None, "max_length": None,
    "temperature": None, "top_k": None, "top_p": None, "min_p": None, "typical_p": None, "top_h": None,
    "epsilon_cutoff": None, "eta_cutoff": None, "prompt_lookup_num_tokens": None, "return_dict_in_generate": False,
    "cache_implementation": None,  # A static cache would take the memory of the whole context for every answer.
}  # fmt: skip


def _warpers(sampling: Sampling, config: Any) -> list[Any]:
    """Returns the sampling filters in generate()'s order. The model's config supplies those that a job lacks."""
    settings = [
        (transformers.TemperatureLogitsWarper, float(sampling.temperature), 1),
        (transformers.TopHLogitsWarper, config.top_h, None),
        (transformers.TopKLogitsWarper, sampling.top_k, 0),
        (transformers.TopPLogitsWarper, sampling.top_p, 1),
        (transformers.MinPLogitsWarper, sampling.min_p, 0),
        (transformers.TypicalLogitsWarper, sampling.typical_p, 1),
        (transformers.EpsilonLogitsWarper, config.epsilon_cutoff, 0),
        (transformers.EtaLogitsWarper, config.eta_cutoff, 0),
    ]
    return [kind(value) for kind, value, off in settings if value not in (None, off)]


class _Chooser:
    """A logits processor that samples with the job's own generator, and rules out all but the chosen token."""

    def __init__(
        self, job: Job, config: Any, emit: Callable[[Update], None], prompt_scores: list[Score] | None
    ) -> None:
        self._job, self._emit, self._prompt_scores, sampling = job, emit, prompt_scores, job.sampling
        self._processors = []
        if sampling.no_repeat_ngram_size:
            self._processors.append(transformers.NoRepeatNGramLogitsProcessor(sampling.no_repeat_ngram_size))
        self._processors += _warpers(sampling, config) if sampling.temperature else []
        self._generator: torch.Generator | None = None
        self._bias: torch.Tensor | None = None
        self.has_ended = False

    def _adjusted(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        job, sampling = self._job, self._job.sampling
        if self._bias is None:
            self._bias = torch.zeros_like(scores)
            if sampling.bias:
                biased, values = zip(*sampling.bias, strict=True)
                self._bias.index_add_(1, tokens.new_tensor(biased), scores.new_tensor([values]))
        scores = scores + self._bias
        if sampling.repetition_penalty != 1:
            scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(tokens, scores)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = tokens[0, len(job.prompt) :].bincount(minlength=scores.shape[1])
            scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        if job.constraint is not None and (allowed := job.constraint.allowed()) is not None:
            bits = np.unpackbits(np.frombuffer(allowed, np.uint8), bitorder="little")
            scores.masked_fill_(torch.from_numpy(bits[: scores.shape[1]] == 0).to(scores.device), -torch.inf)
        elif not job.may_end:
            scores[:, list(job.end_tokens)] = -torch.inf
        for processor in self._processors:
            scores = processor(tokens, scores)
        return scores

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self.has_ended or self._job.is_cancelled:  # generate() may run a step ahead of its criteria.
            return scores
        job, adjusted = self._job, self._adjusted(input_ids, scores)
        if not adjusted.max().isfinite():
            raise FloatingPointError(NO_DISTRIBUTION)
        if job.sampling.temperature:
            self._generator = self._generator or torch.Generator(scores.device).manual_seed(job.sampling.seed)
            token = torch.multinomial(adjusted.softmax(-1), 1, generator=self._generator)[0]
        else:
            token = adjusted.argmax(-1)
        score = None if job.best_count is None else Logprobs.of(logprobs_of(scores), token, job.best_count).listed()[0]
        update = job.accept(int(token), score)._replace(prompt_scores=self._prompt_scores)
        self.has_ended, self._prompt_scores = update.end is not None, None
        self._emit(update)
        return torch.full_like(scores, -torch.inf).index_fill_(1, token, 0)

    def should_stop(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        return torch.full((len(input_ids),), self.has_ended or self._job.is_cancelled, device=input_ids.device)


def _score_prompt(model: Any, job: Job, ids: torch.Tensor) -> list[Score]:
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise ValueError("A prompt cannot be scored with an adapter that adds virtual tokens to it.")
    scores: list[Score] = []
    cache, start = None, 0
    while len(scores) < ids.shape[1] - 1 and not job.is_cancelled:
        end = min(len(scores) + 2 * ROWS_AT_ONCE, ids.shape[1] - 1)
        output = model(input_ids=ids[:, start:end], use_cache=True, **({} if cache is None else {CACHE: cache}))
        logits = output.logits[0, len(scores) - end :]
        chosen = ids[0, len(scores) + 1 : end + 1].to(logits.device)
        scores += Logprobs.of(logprobs_of(logits), chosen, job.best_count or 0).listed()
        if (cache := output.get(CACHE)) is not None:  # A model that returns no cache starts over.
            start = end
    return scores


@torch.no_grad()
def generate(model: Any, job: Job, kv_bits: int, emit: Callable[[Update], None]) -> None:
    """Emits each token as it is drawn. The last update has an end, unless the job is cancelled or this raises."""
    device = "cpu" if model.device.type == "meta" else model.device  # "meta" means an offloaded weight.
    ids = torch.tensor([(job.prompt + job.answer).tolist()], device=device)  # The scheduler may have begun the answer.
    prompt_scores = _score_prompt(model, job, ids) if job.scores_prompt and not job.answered else None
    chooser = _Chooser(job, model.generation_config, emit, prompt_scores)
    options: dict[str, Any] = {"attention_mask": torch.ones_like(ids)}
    options |= transformers.BatchFeature(job.images or {}).to(device, model.dtype)
    if kv_bits != UNQUANTIZED:
        options[CACHE] = QuantizedKVCache(model.config, kv_bits)
    model.generate(
        input_ids=ids,
        max_new_tokens=job.max_tokens - job.answered,
        logits_processor=LogitsProcessorList([chooser]),
        stopping_criteria=StoppingCriteriaList([chooser.should_stop]),
        **_NEUTRAL | options,
    )
    if not (chooser.has_ended or job.is_cancelled):  # The model's max_time can stop it early.
        emit(Update(job.id, None, End.LENGTH))
