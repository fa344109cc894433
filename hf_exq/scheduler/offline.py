"""Runs transformers' `generate_batch` on the scheduler."""

import time
from array import array
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hf_exq.log import logger
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention.long_runs import CHUNK_TOKENS
from hf_exq.scheduler.context import context_length
from hf_exq.scheduler.drafting import prompt_lookup
from hf_exq.scheduler.jobs import GPU_BATCH_SIZE, Job, Sampling, SchedulerLimits
from hf_exq.scheduler.memory import default_budget, free_bytes
from hf_exq.scheduler.model import EngineModel
from hf_exq.scheduler.scheduler import Scheduler
from hf_exq.scheduler.settings import other_setting, sampling_of, token_set


def _limits(model: EngineModel, sizes: Any) -> SchedulerLimits:
    """`sizes` is a ContinuousBatchingConfig, whose fields differ between releases, or None."""
    given = {name: value for name, value in (vars(sizes) if sizes else {}).items() if value is not None}
    budget = default_budget(model.decoder)
    if "max_memory_percent" in given:
        budget = int(free_bytes(model.decoder) * given["max_memory_percent"])
    if "num_blocks" in given:
        tokens = given["num_blocks"] * given.get("block_size", given.get("page_size"))
        budget = (tokens // model.format.page_tokens + 1) * sum(model.format.page_bytes)
        budget += 2 * given["num_blocks"] * model.format.state_bytes
    step_tokens = min(given.get("max_batch_tokens", CHUNK_TOKENS), CHUNK_TOKENS)
    batch_size = min(given.get("max_requests_per_batch", GPU_BATCH_SIZE), step_tokens)
    reuses_prefixes = given.get("allow_block_sharing", True)
    # There is only one client, so prefixes may be reused token by token.
    return SchedulerLimits(batch_size, step_tokens, budget, reuses_prefixes=reuses_prefixes, reuse_step=1)


def _sampling(config: Any, wants_logprobs: bool) -> Sampling:
    sampling = sampling_of(vars(config))
    if name := other_setting(vars(config)):
        raise Unsupported(f"generate_batch was given {name}")
    if sampling.no_repeat_ngram_size or sampling.typical_p < 1:
        raise Unsupported("generate_batch was given no_repeat_ngram_size or typical_p")
    if wants_logprobs and sampling not in (Sampling(), Sampling(temperature=1)):
        raise Unsupported("generate_batch was asked for log probabilities after sampling filters")
    if not (sampling.repetition_penalty > 0 and 0 <= sampling.top_p <= 1 and 0 <= sampling.min_p <= 1):
        raise ValueError("repetition_penalty must be above 0, and top_p and min_p from 0 to 1.")
    return sampling


def _prompt(tokens: Any, index: int, vocabulary: int) -> array:
    try:
        prompt = array("i", tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    except (TypeError, OverflowError):
        prompt = array("i")
    if not prompt or not 0 <= min(prompt) <= max(prompt) < vocabulary:
        raise ValueError(f"inputs[{index}] must be a list of one or more token ids, from 0 to {vocabulary - 1}.")
    return prompt


@torch.no_grad()
def generate_batch(
    model: Any, inputs: Any, config: Any, sizes: Any, max_new_tokens: int | None, timestamps: bool, progress_bar: bool
) -> dict[str, GenerationOutput]:
    """Returns the same keys, in the same order, as transformers. If it raises `Unsupported`, nothing has run."""
    config = config or model.generation_config
    sizes = sizes or getattr(config, "continuous_batching_config", None)
    wants_logprobs = getattr(sizes, "return_logprobs", False)
    sampling, engine = _sampling(config, wants_logprobs), EngineModel(model)
    text_config = model.config.get_text_config()
    limit = config.max_new_tokens if max_new_tokens is None else max_new_tokens
    if limit is not None and limit < 1:
        raise ValueError(f"max_new_tokens must be above 0, not {limit}.")
    ends = getattr(text_config, "eos_token_id", None) if config.eos_token_id is None else config.eos_token_id
    seed = getattr(sizes, "seed", None)
    if seed is None:
        seed = int(torch.randint(1 << 62, ())) if sampling.temperature else 0
    shared: dict[str, Any] = {
        "end_tokens": token_set(ends, engine.vocabulary),
        "min_tokens": config.min_new_tokens or 0,
        "best_count": 0 if wants_logprobs else None,
    }
    sampling = sampling._replace(bias=tuple(each for each in sampling.bias if 0 <= each[0] < engine.vocabulary))

    jobs: list[Job] = []
    outputs: list[GenerationOutput] = []
    for index, tokens in enumerate(inputs):
        prompt = _prompt(tokens, index, engine.vocabulary)
        count = limit or max(1, context_length(model.config) - len(prompt))
        if len(prompt) + count > engine.longest:
            raise Unsupported("a sequence may outgrow the context in which RoPE's frequencies are fixed")
        for suffix in [*(f"__child#{each}" for each in range((config.num_return_sequences or 1) - 1)), ""]:
            jobs.append(Job(len(jobs), prompt, count, sampling.for_choice(seed, len(jobs)), **shared))
            outputs.append(
                GenerationOutput(f"req_{index}{suffix}", prompt.tolist(), timestamps=[] if timestamps else None)
            )

    with engine.steady_runner() as runner, tqdm(total=len(jobs), unit="request", disable=not progress_bar) as progress:
        scheduler = Scheduler(engine, runner, _limits(engine, sizes), prompt_lookup(engine))
        for job in sorted(jobs, key=lambda job: job.prompt):  # Sorting puts shared prefixes next to each other.
            scheduler.add(job)
        while scheduler.is_busy:
            updates, now = scheduler.step(), time.perf_counter()
            for update in updates:
                output = outputs[update.job]
                output.lifespan = (output.lifespan[0] if output.generated_tokens else now, now)
                if update.token is not None:
                    output.generated_tokens.append(update.token)
                    output.logprobs += [update.score.chosen] if update.score else []
                    if timestamps:
                        output.timestamps.append(now)
                if update.end:
                    output.error = update.error
                    output.status = RequestStatus.FAILED if update.error else RequestStatus.FINISHED
                    progress.update()
    if failed := [output for output in outputs if output.error]:
        logger.error("hf-exq: %d requests failed. %s: %s", len(failed), failed[0].request_id, failed[0].error)
    return {output.request_id: output for output in outputs}
