"""The benchmark of mixtures that keep their experts in host memory, and those in use on the card."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import models, routing
from benchmarks.options import Options, Table, figure
from benchmarks.timing import GREEDY, HAS_GPU, first_token_seconds, prompt, rate, reset_memory
from hf_exq import release_memory
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.ops.launch import pinned
from hf_exq.placement import pinning
from hf_exq.placement.caching import expert_cache_statistics

LIMIT = 8 << 30
RECENT_SHARE = 0.75
# Greedy tokens from random weights fall into loops, whose experts would all be hits.
AT_RANDOM = {"do_sample": True, "temperature": 100.0, "top_k": 0}


def _uncached_bytes(model: Any) -> float:
    """Returns the bytes that a token reads from pinned experts if none is cached."""
    stacks = [each for each in model.modules() if isinstance(each, ExpertStack) and pinned.holds(each.qweight)]
    return sum(each.qweight[0].nbytes for each in stacks) * model.config.get_text_config().num_experts_per_tok


def figures(options: Options, model: Any, share: float | None) -> Iterator[str]:
    """Yields a row's cells. The share is measured on a text that the model has generated."""
    routing.set_routing(model, prompt(options, 1, 512), share)
    release_memory(model)  # This drops the graph that the routers' text has left.
    reset_memory()
    tokens = rate(options, model, prompt(options), **AT_RANDOM)
    before, steps, first = expert_cache_statistics(model), options.size(256), prompt(options, 1, 1)
    text = model.generate(first, attention_mask=torch.ones_like(first), max_new_tokens=steps, **GREEDY | AT_RANDOM)
    hits, misses, bus_bytes, _ = (now - then for now, then in zip(expert_cache_statistics(model), before, strict=True))
    prefill = first_token_seconds(options, model, 2048)
    peak = torch.cuda.max_memory_reserved() if HAS_GPU else math.nan
    yield f"{routing.measured_share(model, text):.0%}"
    yield figure(tokens)
    yield f"{hits / (hits + misses):.0%}" if hits + misses else ""
    yield f"{(bus_bytes / steps if hits + misses else _uncached_bytes(model)) / 1e6:,.0f}"
    yield f"{1e3 * prefill:,.0f}"
    yield f"{peak / 2**30:.2f}"


def without_cache() -> contextlib.AbstractContextManager[Any]:
    """Within the block, a load keeps as many whole layers on the card as fit, and has no cache."""
    return mock.patch.object(pinning, "_can_cache", lambda budget: False)


def expert_cache(options: Options) -> Table:
    """Mixtures within 8 GiB, with choices that recur and with uniform ones."""
    yield (
        "Model and routing", "Choices in the last-used quarter", "Tokens/s", "Hits", "Bus, MB a token",
        "Prefill of 2,048, ms", "Peak reserved, GiB",
    )  # fmt: skip
    limits = ({0: LIMIT} if HAS_GPU else {}) | {"cpu": 64 << 30}
    for shape in options.shapes or ("qwen3.6-35b-a3b", "qwen4-35b-a3b"):
        folder = models.checkpoint(options, shape)
        reset_memory()
        model = models.load(folder, device_map="auto", max_memory=limits)
        yield f"{shape}, recurring", *figures(options, model, RECENT_SHARE)
        yield f"{shape}, uniform", *figures(options, model, None)
        del model
        reset_memory()
        with without_cache():
            model = models.load(folder, device_map="auto", max_memory=limits)
        yield f"{shape}, uniform, whole layers and no cache", *figures(options, model, None)
        del model
