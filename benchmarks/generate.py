"""Loading and `generate()` on a Llama-3-8B-shaped GPTQ checkpoint with random weights, beside dense bf16.

A rate is 128 tokens over the time for 160 new tokens less the time for 32, each the best of two calls.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks import llama
from benchmarks.timing import machine, replay_microseconds, seconds
from hf_exq import ExqConfig

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


class Case(NamedTuple):
    name: str
    rows: int = 1
    prompt: int = 128
    samples: bool = False


CASES = [
    Case("Batch 1"),
    Case("Batch 1, sampling, streamed", samples=True),
    Case("Batch 1 after 8,192 tokens", prompt=8192),
    Case("Batch 8", rows=8),
    Case("Batch 32", rows=32),
    Case("Batch 64", rows=64),
]


class Collector:
    """A streamer that takes each token to the host."""

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.tokens += tokens.flatten().tolist()

    def end(self) -> None:
        self.tokens.clear()


def call_seconds(model: Any, case: Case, tokens: int, **options: Any) -> float:
    ids = torch.randint(30000, (case.rows, case.prompt), device="cuda")
    options |= SAMPLING | {"streamer": Collector()} if case.samples else {"do_sample": False}
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    return seconds(lambda: model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options))


def rate(model: Any, case: Case, **options: Any) -> float:
    call_seconds(model, case, 4, **options)
    long, short = (min(call_seconds(model, case, tokens, **options) for _ in range(2)) for tokens in (160, 32))
    return case.rows * 128 / (long - short)


def step_bytes(model: Any, case: Case) -> int:
    """What one step must read: every weight but the embedding, and the keys and values at the mean timed length."""
    config = model.config
    weights = sum(tensor.nbytes for name, tensor in model.named_parameters() if "embed_tokens" not in name)
    token = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + case.rows * (case.prompt + 96) * token


def read_bandwidth() -> float:
    """Bytes a second, summing 4 GiB."""
    values = torch.randn(1 << 30, device="cuda")
    return 1e6 * values.nbytes / replay_microseconds(values.sum)


@torch.no_grad()
def prefill_milliseconds(models: list[Any]) -> list[float]:
    """The best of 6, taking turns, since the card's clocks fall as it heats."""
    ids = torch.randint(30000, (1, 2048), device="cuda")
    rounds = [[seconds(lambda model=model: model(ids, logits_to_keep=1)) for model in models] for _ in range(6)]
    return [1e3 * min(times) for times in zip(*rounds, strict=True)]


def load(folder: Path, **options: Any) -> Any:
    options = {"speculate": False} | options  # random weights fall into loops, which would be guessed
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=ExqConfig(**options), device_map="cuda")


def report_load(folder: Path) -> Any:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    models, size = [], (folder / "model.safetensors").stat().st_size
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    time = seconds(lambda: models.append(load(folder)))
    peaks = (torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved)
    print(f"Load of {size / 1e9:.2f} GB: {time:.1f} s, peak {peaks[0] / size:.3f} x its size", end=" ")
    print(f"({peaks[1] / size:.3f} x reserved)")
    return models[0]


def report_memory(model: Any) -> None:
    rng, marks = random.Random(0), []
    for call in range(1, 201):
        case = Case("", rng.choice([1, 1, 1, 2, 3, 4, 8, 13, 16, 32, 47, 64]))
        call_seconds(model, case._replace(prompt=rng.randint(1, 2048 // case.rows)), rng.randint(1, 12))
        if call % 25 == 0:
            marks.append(f"{torch.cuda.memory_allocated() / 1e9:.2f} ({torch.cuda.memory_reserved() / 1e9:.2f})")
    print("GB allocated (reserved) after every 25 of 200 mixed calls:", ", ".join(marks))


def report_rate(label: str, model: Any, case: Case, bandwidth: float) -> None:
    tokens = rate(model, case)
    read = step_bytes(model, case) * tokens / case.rows
    print(f"| {label} | {case.name} | {tokens:,.1f} | {read / 1e9:,.0f} | {read / bandwidth:.0%} |", flush=True)


def run(folder: Path) -> None:
    bandwidth = read_bandwidth()
    print(f"{machine()}; memory reads at {bandwidth / 1e9:,.0f} GB/s\n")
    model = report_load(folder)
    first, second = (call_seconds(model, CASES[0], 160) for _ in range(2))
    print(f"First call {first:.2f} s, second {second:.2f} s")
    report_memory(model)

    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(llama.config()).eval()
    print("Prefill of 2,048 tokens: {:.1f} ms, dense bf16 {:.1f} ms".format(*prefill_milliseconds([model, dense])))
    print("\n| Model | Case | Tokens/s | GB/s | Share of the floor |\n|---|---|---|---|---|")
    for case in CASES:
        report_rate("hf-exq", model, case, bandwidth)
    report_rate("Dense bf16", dense, CASES[0], bandwidth)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llama.write_checkpoint(Path(folder), llama.config())
        run(Path(folder))


if __name__ == "__main__":
    main()
