"""Builds the kernels and graphs of steps with adapters at start-up, as each build would hold up running answers."""

import math
from array import array
from collections.abc import Sequence

import torch

from hf_exq.engine.runtime import runner as runners
from hf_exq.ops.linear.lora import BAND_RANKS, Term
from hf_exq.scheduler.adapters.slots import Linear
from hf_exq.scheduler.jobs import NO_DISTRIBUTION, End, Job, SchedulerLimits
from hf_exq.scheduler.model import EngineModel
from hf_exq.scheduler.scheduler import Scheduler

BLANK = "blank adapter"
LARGEST_BATCH = 16


def _blank_terms(linears: Sequence[Linear], dtype: torch.dtype) -> list[Term | None]:
    most = max(max(linear.inputs, linear.outputs) for linear in linears)
    zeros = {each: torch.zeros(BAND_RANKS * most, dtype=dtype, device=each) for each in {own.device for own in linears}}

    def factor(device: torch.device, *shape: int) -> torch.Tensor:
        return zeros[device][: math.prod(shape)].view(shape)

    return [
        Term(factor(device, BAND_RANKS, inputs), factor(device, outputs, BAND_RANKS), None, 1.0)
        for _, inputs, outputs, device in linears
    ]


def warm_up_adapters(model: EngineModel, runner: runners.Runner, limits: SchedulerLimits, has_stored: bool) -> None:
    """For stored adapters, it takes every size of prompt and small batch with a rank of 16 on all linears."""
    assert model.slots
    rounds = [[(2, 2)]]  # Each lists the lengths of its jobs' prompts and answers.
    if has_stored:
        model.slots.fill(BLANK, _blank_terms(model.linears, model.decoder.dtype))
        rounds = [[(length, 1)] for length in runner.kernels.prompt_buckets]
        rounds.append([(1, tokens) for tokens in range(1, LARGEST_BATCH + 1)])  # One ends at each step.
    adapter = BLANK if has_stored else next(iter(model.slots.ids))
    scheduler = Scheduler(model, runner, limits._replace(reuses_prefixes=False), None)
    for sizes in rounds:
        for length, tokens in sizes:
            scheduler.add(Job(-1, array("i", [0] * length), tokens, adapter=adapter))
        while scheduler.is_busy:
            for update in scheduler.step():
                if update.end is End.FAILED and update.error != NO_DISTRIBUTION:
                    raise RuntimeError(update.error)
    if has_stored:
        model.slots.empty(BLANK)
