"""Models that are large for their card, on GPTQ checkpoints with random weights.

Two shapes run under a `max_memory`. The Llama-2-70B shape generates with a rank-64 adapter after 4,096 tokens; its
checkpoint takes 37 GB of the temporary folder.
"""

import argparse
import functools
import gc
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import calls, llama, shapes
from benchmarks.generate import Case, load, rate
from benchmarks.timing import machine
from hf_exq import ExqConfig

CONTEXT = 4096


def start_afresh() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak() -> str:
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return f"{allocated / 2**30:.2f} GiB ({reserved / 2**30:.2f} reserved)"


@torch.no_grad()
def limited(folder: Path, gpu_gib: int, context: int, has_peer: bool = False) -> None:
    """The peer is accelerate's offloading, which a hand-written map gets."""
    ids = torch.randint(30000, (1, 128), device="cuda")
    whole = load(folder)
    expected, children = whole(ids).logits.cpu(), dict(whole.model.named_children())
    share = 1 - (0.8 * (gpu_gib << 30) - 2 * whole.lm_head.weight.nbytes) / shapes.packed_bytes(whole)
    layers = len(children.pop("layers"))
    by_hand = {f"model.{name}": 0 for name in children} | {"lm_head": 0}
    by_hand |= {f"model.layers.{at}": "cpu" if layers - at <= share * layers else 0 for at in range(layers)}
    del whole, children
    print("| Rest in | Load | Peak | Largest logit error | Prefill of 2,048 | Tokens/s |\n|---|---|---|---|---|---|")
    for place, device_map in (("Pinned memory", "auto"), ("accelerate", by_hand))[: 1 + has_peer]:
        start_afresh()
        options = {"quantization_config": ExqConfig(speculate=False), "max_memory": {0: gpu_gib << 30, "cpu": 64 << 30}}
        started = time.perf_counter()
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, **options)
        loading, error = time.perf_counter() - started, (model(ids).logits.cpu().float() - expected).abs().max()
        prefill = calls.first_token_ms(model, 2048, calls=1 if device_map is by_hand else 3)
        text, steps = calls.prompt(1, 128 if device_map is by_hand else context), 2 if device_map is by_hand else 64
        _, short, long = (calls.call_seconds(model, text, tokens) for tokens in (2, 2, 2 + steps))
        figures = f"{loading:.1f} s | {peak()} | {error:.3g} | {prefill:,.0f} ms | {steps / (long - short):.1f}"
        print(f"| {place} | {figures} |", flush=True)
        del model


def adapted(folder: Path) -> None:
    start_afresh()
    base = load(folder)
    config = LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    with torch.device("cuda"):
        model = get_peft_model(base, config).eval()
    tokens = rate(model, Case("", prompt=CONTEXT))
    print(f"Rank 64 in fp32, after {CONTEXT:,} tokens: {tokens:.1f} tokens/s, peak {peak()} with loading", flush=True)


RUNS = {
    "llama-3-8b": functools.partial(limited, gpu_gib=3, context=128, has_peer=True),
    "qwen3.6-35b-a3b": functools.partial(limited, gpu_gib=8, context=8192),
    "llama-2-70b": adapted,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, help="one of the shapes")
    only = parser.parse_args().only
    print(machine())
    for shape in [only] if only else RUNS:
        print(f"\n{shape}\n")
        with tempfile.TemporaryDirectory() as folder:
            llama.write_checkpoint(Path(folder), shapes.CONFIGS.get(shape, functools.partial(llama.config, shape))())
            RUNS[shape](Path(folder))


if __name__ == "__main__":
    main()
