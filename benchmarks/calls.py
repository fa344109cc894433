"""The calls that users make beyond a plain `generate()`, on the Llama-3-8B shape, beside `fast_decode=False`.

Prompts have lengths that the process has not seen, as a user's do. A rate is 128 steps over the time for 132 new
tokens less the time for 4, each the best of two calls; a slow path takes 16 steps.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import llama
from benchmarks.generate import load
from benchmarks.timing import machine, seconds

GREEDY = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}
_used_lengths: set[int] = set()


def unseen(around: int) -> int:
    lengths = (around + sign * distance for distance in itertools.count(1, 2) for sign in (-1, 1))
    length = next(length for length in lengths if length not in _used_lengths)
    _used_lengths.add(length)
    return length


def prompt(rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, 30000, (rows, length), device="cuda")


def call_seconds(model: Any, ids: torch.Tensor, tokens: int, **options: Any) -> float:
    options = {"attention_mask": torch.ones_like(ids)} | GREEDY | options
    return seconds(lambda: model.generate(input_ids=ids, max_new_tokens=tokens, **options))


def rate(model: Any, ids: torch.Tensor | None = None, **options: Any) -> float:
    ids = prompt(1, 128) if ids is None else ids

    def best(tokens: int) -> float:
        return min(call_seconds(model, ids, tokens, **options) for _ in range(2))

    short = best(4)
    steps = 128 if (best(8) - short) / 4 < 0.012 else 16
    return len(ids) * steps / (best(4 + steps) - short)


def first_token_ms(model: Any, around: int, calls: int = 5) -> float:
    return 1e3 * statistics.median(call_seconds(model, prompt(1, unseen(around)), 1) for _ in range(calls))


def turn_ms(model: Any) -> float:
    """The median over turns of 60 to 68 tokens, each of which continues the last one's returned cache."""
    options = GREEDY | {"return_dict_in_generate": True}
    outputs, times = [model.generate(prompt(1, 16384), max_new_tokens=2, **options)], []
    for length in range(60, 69):
        text = torch.cat([outputs[0].sequences, prompt(1, length)], dim=1)
        more = options | {"input_ids": text, "past_key_values": outputs.pop().past_key_values, "max_new_tokens": 1}
        times.append(seconds(lambda more=more: outputs.append(model.generate(**more))))
    return 1e3 * statistics.median(times)


def padded_prompts_ms(model: Any) -> float:
    """The better of two calls, the second one token shorter."""
    times = []
    for length in (2048, 2047):
        mask = (torch.arange(length) >= 128 * torch.arange(16)[:, None]).long().cuda()
        times.append(call_seconds(model, prompt(16, length), 1, attention_mask=mask))
    return 1e3 * min(times)


@torch.no_grad()
def own_loop(model: Any, waits: bool) -> float:
    """If it `waits`, each token goes to the host before the next step is queued."""
    outputs = [model(prompt(1, 128))]

    def steps() -> None:
        for _ in range(32):
            token = outputs[0].logits[:, -1:].argmax(-1)
            if waits:
                token.item()
            outputs[0] = model(token, past_key_values=outputs[0].past_key_values)

    return 32 / min(seconds(steps) for _ in range(2))


def long_prompt(model: Any) -> str:
    torch.cuda.reset_peak_memory_stats()
    times = [call_seconds(model, prompt(1, length), 1) for length in (32768, 32767, 32765)]
    return ", ".join(f"{time:.2f}" for time in times) + f" s; {torch.cuda.max_memory_allocated() / 1e9:.2f} GB"


MEASURES: dict[str, Callable[[Any], float | str]] = {
    "Greedy, tokens/s": rate,
    "First token after about 100, ms": lambda model: first_token_ms(model, 100),
    "First token after about 600, ms": lambda model: first_token_ms(model, 600),
    "First token after about 2,000, ms": lambda model: first_token_ms(model, 2000),
    "Three prompts of about 32,768 tokens": long_prompt,  # the first has cuDNN plan its shapes
    "First token of a 64-token turn after 16,384, ms": turn_ms,
    "16 left-padded prompts of 128 to 2,048 tokens, ms": padded_prompts_ms,
    "A user's own loop, tokens/s": lambda model: own_loop(model, waits=False),
    "The same, reading each token": lambda model: own_loop(model, waits=True),
    "Static cache, tokens/s": lambda model: rate(model, cache_implementation="static", disable_compile=True),
    "4 beams, steps/s": lambda model: rate(model, num_beams=4),
    "Top-p alone, tokens/s": lambda model: rate(model, do_sample=True, temperature=0.7, top_p=0.9, top_k=0),
    "Min-p, tokens/s": lambda model: rate(model, do_sample=True, min_p=0.05, top_k=0),
}


def run(model: Any) -> None:
    for name, measure in MEASURES.items():
        figure = measure(model)
        print(f"| {name} | {figure if isinstance(figure, str) else f'{figure:,.1f}'} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llama.write_checkpoint(Path(folder), llama.config())
        for fast_decode in (True, False):
            print(f"\n{machine()}\n\n| Call | fast_decode={fast_decode} |\n|---|---|")
            run(load(Path(folder), fast_decode=fast_decode))


if __name__ == "__main__":
    main()
