"""`generate()` with LoRA on all linears of the Llama-3-8B shape, beside the same model without it.

Adapters are fp32, as `PeftModel` makes them, unless said otherwise. Rates are measured as in `benchmarks.generate`.
"""

import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from benchmarks import llama
from benchmarks.generate import Case, call_seconds, load, rate
from benchmarks.timing import machine

MIXED = [f"r16-{index}" for index in range(8)]


def with_adapters(base: Any) -> Any:
    def config(rank: int) -> LoraConfig:
        return LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)

    with torch.device("cuda"):
        model = get_peft_model(base, config(64), "r64")
        model.add_adapter("r64-bf16", config(64), autocast_adapter_dtype=False)
        for name in MIXED:
            model.add_adapter(name, config(16))
    for name, parameter in model.named_parameters():
        if ".r64-bf16." in name:
            parameter.data = parameter.data.bfloat16()
    return model.eval()


def run(base: Any) -> Any:
    one, sixteen = Case("Batch 1"), Case("Batch 16", rows=16)
    base_rates = {case: rate(base, case) for case in (one, sixteen)}
    model = with_adapters(base)
    print(f"{machine()}\n\n| Adapter | Case | Tokens/s | Of the base's rate |\n|---|---|---|---|")

    def report(label: str, case: Case, tokens: float) -> None:
        print(f"| {label} | {case.name} | {tokens:,.1f} | {tokens / base_rates[case]:.1%} |", flush=True)

    for case, tokens in base_rates.items():
        report("None", case, tokens)
    for label, name in (("Rank 16", MIXED[0]), ("Rank 64", "r64"), ("Rank 64, bf16", "r64-bf16")):
        model.set_adapter(name, inference_mode=True)
        report(label, one, rate(model, one))
    report("8 of rank 16", sixteen, rate(model, sixteen, adapter_names=MIXED * 2))

    added = []
    for name in (MIXED[0], "r64") * 3:
        model.set_adapter(name, inference_mode=True)
        switched, unchanged = (call_seconds(model, one, 4) for _ in range(2))
        added.append(f"{1e3 * (switched - unchanged):.1f}")
    print("\nMilliseconds added to the call after a switch:", ", ".join(added))

    rng, added = random.Random(0), []
    call_seconds(model, sixteen._replace(prompt=8), 4, adapter_names=MIXED * 2)  # the bucket's graph
    for _ in range(9):
        names = rng.choices([*MIXED, "__base__"], k=16)
        new, repeated = (call_seconds(model, sixteen._replace(prompt=8), 4, adapter_names=names) for _ in range(2))
        added.append(1e3 * (new - repeated))
    print(f"By a new mix of adapters: {statistics.median(added):.1f} in the median, {max(added):.1f} at most")
    return model


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        llama.write_checkpoint(Path(folder), llama.config())
        run(load(Path(folder)))


if __name__ == "__main__":
    main()
