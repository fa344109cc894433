"""Adapter load times, and a QLoRA training step beside bitsandbytes, on models with random weights.

The models are built on the GPU, where the 70B shape needs 45 GB. Adapter files are read from the page cache.
"""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import save_file
from torch import nn

from benchmarks import llama, shapes
from benchmarks.shapes import exq_linear
from benchmarks.timing import machine, seconds

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TOKENS, LIGER_TOKENS = 2048, 8192
TRAINED_RANK = 16
LOADED_RANK = 64
WARM_STEPS, TIMED_STEPS = 3, 9


def nf4_linear(inputs: int, outputs: int, device: Any) -> nn.Module:
    """QLoRA's settings: NF4 in blocks of 64, with double quantization."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(inputs, outputs, False, torch.bfloat16, quant_type="nf4", device="meta")
    dense = 0.02 * torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device)
    layer.weight = bnb.nn.Params4bit(dense, requires_grad=False, quant_type="nf4", module=layer)
    return layer.to(device)


def projections(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if name.endswith(tuple(LINEARS))]


def build(shape: str, make_linear: Callable[[int, int, Any], nn.Module]) -> Any:
    return shapes.build(llama.config(shape), make_linear)


def write_adapter(model: nn.Module, folder: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, linear in projections(model):
        for factor, shape in (("A", (LOADED_RANK, linear.in_features)), ("B", (linear.out_features, LOADED_RANK))):
            values = 0.01 * torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values.cpu()
    LoraConfig(r=LOADED_RANK, target_modules=LINEARS, task_type="CAUSAL_LM").save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return tensors


def report_loads(shape: str) -> None:
    model = build(shape, exq_linear)
    with tempfile.TemporaryDirectory() as folder:
        tensors = write_adapter(model, Path(folder))

        def timed(load: Callable[[], object]) -> float:
            time = seconds(load)
            loaded = model.model.layers[-1].mlp.down_proj.lora_B["default"].weight
            torch.testing.assert_close(loaded.cpu().bfloat16(), next(reversed(tensors.values())), rtol=0, atol=0)
            return time

        adapted = []
        through_peft = timed(lambda: adapted.append(PeftModel.from_pretrained(model, folder)))
        adapted.pop().unload()
        torch.cuda.empty_cache()
        through_transformers = timed(lambda: model.load_adapter(folder))
    size = sum(tensor.nbytes for tensor in tensors.values())
    print(f"| {shape} | {size / 1e6:,.0f} MB | {through_peft:.2f} s | {through_transformers:.2f} s |", flush=True)


def report_step(label: str, base: Any, tokens: int = TOKENS, **lora: Any) -> None:
    """Forward, backward and AdamW, under bf16 autocast."""
    config = LoraConfig(**{"r": TRAINED_RANK, "target_modules": LINEARS} | lora, task_type="CAUSAL_LM")
    with torch.device("cuda"):
        model = get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4, fused=True)
    ids = torch.randint(base.config.vocab_size, (1, tokens), device="cuda")
    losses = []

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    time = statistics.median([seconds(step) for _ in range(WARM_STEPS + TIMED_STEPS)][WARM_STEPS:])
    peak = torch.cuda.max_memory_allocated()
    print(f"| {label} | {1e3 * time:.0f} ms | {peak / 1e9:.2f} GB | {losses[0]:.2f} to {losses[-1]:.2f} |", flush=True)
    model.unload()


def report_steps() -> None:
    print(f"\nA step of {TOKENS:,} tokens on llama-3-8b, rank {TRAINED_RANK} on all linears, gradient checkpointing\n")
    print("| Base | Step | Peak memory | Loss |\n|---|---|---|---|")
    checkpointing = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    report_step("hf-exq", prepare_model_for_kbit_training(build("llama-3-8b", exq_linear), **checkpointing))
    base = build("llama-3-8b", nf4_linear)
    base.is_loaded_in_4bit = True  # as from_pretrained marks it, for PEFT
    base.gradient_checkpointing_enable(**checkpointing)
    report_step("bitsandbytes, the rest left in bf16", base)
    prepare_model_for_kbit_training(base, **checkpointing)
    report_step("bitsandbytes, after `prepare_model_for_kbit_training`", base)


def report_liger() -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    print(f"\nThe same step with {LIGER_TOKENS:,} tokens\n\n| Base | Step | Peak memory | Loss |\n|---|---|---|---|")
    base = build("llama-3-8b", exq_linear)
    prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
    report_step("hf-exq", base, LIGER_TOKENS)
    apply_liger_kernel_to_llama(model=base)
    report_step("hf-exq and Liger", base, LIGER_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=["loads", "steps", "liger"], help="the steps need bitsandbytes; liger runs only if named"
    )
    only = parser.parse_args().only
    print(machine())
    # PEFT imports bitsandbytes, where installed, on its first use. That is no part of a load.
    get_peft_model(nn.Sequential(nn.Linear(1, 1)), LoraConfig(target_modules=["0"]))
    if only in (None, "loads"):
        print(f"\nLoading a rank-{LOADED_RANK} bf16 adapter on all linears\n")
        print("| Shape | File | `PeftModel.from_pretrained` | `model.load_adapter` |\n|---|---|---|---|")
        for shape in ("llama-3-8b", "llama-2-70b"):
            report_loads(shape)
    if only in (None, "steps"):
        report_steps()
    if only == "liger":
        report_liger()


if __name__ == "__main__":
    main()
