"""Models that are large for their card, on GPTQ checkpoints with random weights.

The Llama-3-8B shape runs under a `max_memory` of 3 GiB. The Llama-2-70B shape generates with a rank-64 adapter after
4,096 tokens; its checkpoint takes 37 GB of the temporary folder. Rates are measured as in `benchmarks.generate`.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import llama
from benchmarks.generate import Case, call_seconds, load, rate
from benchmarks.timing import machine
from hf_exq import ExqConfig

LIMIT = 3 << 30
CONTEXT = 4096


def start_afresh() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak() -> str:
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return f"{allocated / 2**30:.2f} GiB ({reserved / 2**30:.2f} reserved)"


@torch.no_grad()
def offloaded(folder: Path) -> None:
    ids = torch.randint(30000, (1, 128), device="cuda")
    expected = load(folder, fast_decode=False)(ids).logits.cpu()  # fused layers would round differently
    print("| Offloaded to | Blocks on the GPU | Peak, loading | Peak, running | Largest logit error | Tokens/s |")
    print("|---|---|---|---|---|---|")
    for place, max_memory in (("CPU", {0: LIMIT, "cpu": 8 * LIMIT}), ("Disk", {0: LIMIT})):
        start_afresh()
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=ExqConfig(speculate=False), device_map="auto", max_memory=max_memory
        )
        loading = peak()
        torch.cuda.reset_peak_memory_stats()
        resident = [not block.mlp.up_proj.qweight.is_meta for block in model.model.layers]
        error = (model(ids).logits.cpu().float() - expected).abs().max()
        long, short = (call_seconds(model, Case(""), tokens) for tokens in (5, 1))
        blocks = f"{sum(resident)} of {len(resident)}"
        print(f"| {place} | {blocks} | {loading} | {peak()} | {error:.3g} | {4 / (long - short):.2f} |", flush=True)
        del model


def adapted(folder: Path) -> None:
    start_afresh()
    base = load(folder)
    config = LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    with torch.device("cuda"):
        model = get_peft_model(base, config).eval()
    tokens = rate(model, Case("", prompt=CONTEXT))
    print(f"Rank 64 in fp32, after {CONTEXT:,} tokens: {tokens:.1f} tokens/s, peak {peak()} with loading", flush=True)


RUNS = {"llama-3-8b": offloaded, "llama-2-70b": adapted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, help="one of the two shapes")
    only = parser.parse_args().only
    print(machine())
    for shape in [only] if only else RUNS:
        print(f"\n{shape}\n")
        with tempfile.TemporaryDirectory() as folder:
            llama.write_checkpoint(Path(folder), llama.config(shape))
            RUNS[shape](Path(folder))


if __name__ == "__main__":
    main()
