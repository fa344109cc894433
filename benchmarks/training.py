"""Benchmarks of loading and training LoRA adapters."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn

from benchmarks import models
from benchmarks.options import Options, Table, has_peer
from benchmarks.shapes import HYBRID, LLAMA, MIXTURE, config_of
from benchmarks.timing import DEVICE, HAS_GPU, now, peak_bytes, prompt, reset_memory, seconds
from hf_exq.engine.runtime.state import enable_engine

CHECKPOINTING = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
CASES: dict[str, list[tuple[int, int, int | None, int]]] = {  # rows, tokens, the limit in GB, and how many steps
    LLAMA: [
        (1, 512, None, 8), (1, 2048, None, 8), (4, 2048, None, 8), (1, 8192, None, 8), (4, 2048, 9, 8),
        (1, 80000, 24, 1),
    ],
    MIXTURE: [(1, 2048, None, 8)],
    HYBRID: [(1, 2048, None, 8)],
}  # fmt: skip


def _bitsandbytes_linear(inputs: int, outputs: int) -> nn.Module:
    """Returns a layer with QLoRA's settings: NF4 in blocks of 64, with double quantization."""
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(inputs, outputs, False, torch.bfloat16, quant_type="nf4", device="meta")
    dense = 0.02 * torch.randn(outputs, inputs, dtype=torch.bfloat16, device=DEVICE)
    layer.weight = bnb.nn.Params4bit(dense, requires_grad=False, quant_type="nf4", module=layer)
    return layer.to(DEVICE)


def _checkpointed(options: Options, shape: str = LLAMA, **settings: Any) -> Any:
    base = models.build(config_of(shape, options.tiny), **settings)
    base.gradient_checkpointing_enable(**CHECKPOINTING)
    return base


def _steps(base: Any, batches: list[torch.Tensor]) -> tuple[str, str]:
    """Returns the median time and the peak memory of forward, backward and AdamW, under bf16 autocast."""
    model = models.with_adapter(base, models.lora(16, init_lora_weights=True)).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4, fused=True)
    times = []
    reset_memory()
    try:
        for ids in batches:
            started = now()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(now() - started)
    finally:
        model.unload()
    return f"{1e3 * statistics.median(times[len(times) // 4 :]):,.0f}", f"{peak_bytes() / 1e9:.2f}"


@contextlib.contextmanager
def _held_to(gigabytes: float | None) -> Iterator[None]:
    if not (gigabytes and HAS_GPU):
        yield
        return
    reset_memory()
    torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / torch.cuda.get_device_properties().total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def training(options: Options) -> Table:
    """Steps that each have a new length. The cells are empty if memory ran out."""
    yield "Rows × tokens", "Step, ms", "Peak memory, GB"  # noqa: RUF001
    for shape in options.shapes or CASES:
        base = _checkpointed(options, shape)
        for rows, tokens, gigabytes, steps in CASES.get(shape, CASES[HYBRID]):
            try:
                with _held_to(gigabytes):
                    cells = _steps(base, [prompt(options, rows, tokens, -less) for less in options.repeats(steps)])
            except torch.OutOfMemoryError:
                cells = "", ""
            yield f"{shape}, {rows} × {tokens:,}" + (f" in {gigabytes} GB" if gigabytes else ""), *cells  # noqa: RUF001
        del base


def training_peers(options: Options) -> Table:
    """A step of 2,048 tokens, beside transformers' layers and bitsandbytes."""
    base, batches = _checkpointed(options), [prompt(options, 1, 2048)] * len(options.repeats(12))
    yield "Base", "Step, ms", "Peak memory, GB"
    yield "hf-exq", *_steps(base, batches)
    enable_engine(base, False)
    yield "hf-exq on transformers' layers", *_steps(base, batches)
    del base
    if has_peer("bitsandbytes", "bitsandbytes"):
        base = _checkpointed(options, make_linear=_bitsandbytes_linear)
        base.is_loaded_in_4bit = True  # PEFT looks for this mark of from_pretrained's.
        yield "bitsandbytes NF4, the rest left in bf16", *_steps(base, batches)
        prepare_model_for_kbit_training(base, **CHECKPOINTING)
        yield "bitsandbytes NF4, after `prepare_model_for_kbit_training`", *_steps(base, batches)


def _adapter_load(options: Options, shape: str) -> tuple[str, ...]:
    folder = models.write_adapter(
        options.folder / f"{shape}-rank-64", config_of(shape, options.tiny), 64, torch.bfloat16
    )
    base, started = models.build(config_of(shape, options.tiny)), now()
    adapted = PeftModel.from_pretrained(base, folder)
    through_peft = now() - started
    adapted.unload()
    reset_memory()
    size = (folder / "adapter_model.safetensors").stat().st_size
    return shape, f"{size / 1e6:,.0f}", f"{through_peft:.2f}", f"{seconds(base.load_adapter, str(folder)):.2f}"


def adapter_loading(options: Options) -> Table:
    """The time to load a bf16 adapter of rank 64 from the page cache."""
    # PEFT imports bitsandbytes on its first use, which is no part of a load.
    get_peft_model(nn.Sequential(nn.Linear(1, 1)), LoraConfig(target_modules=["0"]))
    yield "Shape", "File, MB", "`PeftModel.from_pretrained`, s", "`load_adapter`, s"
    for shape in options.shapes or (LLAMA, "llama-2-70b"):
        yield _adapter_load(options, shape)
