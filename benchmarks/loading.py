"""Benchmarks of loading and quantizing checkpoints, and of models that are large for their card."""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks import models
from benchmarks.options import Options, Table
from benchmarks.shapes import LLAMA, MIXTURE, config_of
from benchmarks.timing import (
    HAS_GPU,
    first_token_seconds,
    now,
    peak_bytes,
    prompt,
    rate,
    reset_memory,
    seconds,
)
from hf_exq import ExqConfig
from hf_exq.disk import cache

FLOAT_FORMATS = {  # with their names in the tests' packers
    "NF4, nested": "bnb nested in bf16", "NF4": "bnb", "NVFP4": "ct nvfp4", "MXFP4": "ct mxfp4",
    "FP8": "ct fp8 by channel",
}  # fmt: skip


def loading(options: Options) -> Table:
    """The time to load a GPTQ checkpoint from the page cache."""
    yield "Shape", "Load, s"
    for shape in options.shapes or (LLAMA, MIXTURE, "qwen3.6-35b-a3b"):
        folder = models.checkpoint(options, shape)
        reset_memory()
        yield shape, f"{seconds(models.load, folder):.1f}"


def _write_floats(folder: Path, config: Any, format: str) -> None:
    from tests.loading.float_packing import FORMATS  # Only the tests can write every one of these formats.

    settings, encode = FORMATS[format]
    encoded, tensors = functools.cache(lambda shape: encode(0.02 * torch.randn(shape))[0]), {}
    for name, parameter in models.build_dense(config, "meta").named_parameters():
        own = encoded(parameter.shape) if "_proj" in name else {"weight": torch.ones_like(parameter, device="cpu")}
        tensors |= {name.removesuffix("weight") + suffix: tensor.clone() for suffix, tensor in own.items()}
    config.quantization_config = settings
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def floats(options: Options) -> Table:
    """GPU memory after loading each float format. The vocabulary is tiny, so that no dense weight hides a change."""
    folder = options.folder / "floats"
    yield "Checkpoint", "Memory over the file's size"
    for name, format in FLOAT_FORMATS.items():
        _write_floats(folder, config_of("llama-3.2-1b", options.tiny, vocab_size=256), format)
        reset_memory()
        model = models.load(folder)
        held = torch.cuda.memory_allocated() if HAS_GPU else math.nan
        del model
        yield name, f"{held / (folder / 'model.safetensors').stat().st_size:.3f}"


def quantizing(options: Options) -> Table:
    """The time and memory to quantize a dense checkpoint, which takes 16 GB of --folder."""
    folder = models.checkpoint(options, quantized=False)

    def figures(config: ExqConfig, has_rate: bool = False) -> tuple[str, ...]:
        reset_memory()
        started = now()
        with mock.patch.dict(os.environ, {cache.LIMIT_VARIABLE: "0"}):
            model = models.load(folder, config)
        cost = f"{now() - started:.1f}", f"{peak_bytes() / 1e9:.2f}"
        return *cost, f"{rate(options, model, prompt(options)):,.0f}" if has_rate else ""

    yield "Options", "Time, s", "Peak memory, GB", "Tokens/s"
    # The first row also pays for the process's first use of the kernels and of cuBLAS.
    rounded = ExqConfig(calibration=None, quantize_head=True, speculate=False)
    yield "`calibration=None, quantize_head=True`", *figures(rounded, has_rate=True)
    yield '`calibration="quick"`', *figures(ExqConfig(calibration="quick"))


@contextlib.contextmanager
def _small_card() -> Iterator[None]:
    """Holds torch to what an 8 GB card has beside a CUDA context and a desktop."""
    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(7.2 * 2**30 / torch.cuda.mem_get_info()[1])
        yield


def _load_figures(source: Path | str) -> tuple[str, str]:
    reset_memory()
    return f"{seconds(models.load, source, ExqConfig()):.1f}", f"{peak_bytes() / 1e9:.2f}"


def second_load(options: Options) -> Table:
    """The first load of a dense checkpoint, and the second, which reads the weights that the first has kept."""
    source = options.model or models.checkpoint(options, quantized=False)
    yield "Load", "Time, s", "Peak memory, GB"
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as empty,
        mock.patch.object(cache, "cache_folder", lambda: Path(empty)),
        mock.patch.dict(os.environ, {cache.LIMIT_VARIABLE: ""}),
    ):
        for name in ("First", "Second"):
            yield name, *_load_figures(source)
    with mock.patch.dict(os.environ, {cache.LIMIT_VARIABLE: "0"}), _small_card():
        yield "First, within 7.2 GiB", *_load_figures(source)


def _offloading_map(folder: Path, limit: int) -> dict[str, int | str]:
    """Returns a device map that keeps the first layers within the limit. accelerate offloads the others."""
    model, device = models.load(folder), 0 if HAS_GPU else "cpu"
    packed = sum(each.nbytes for name, each in model.named_parameters() if name.endswith(".qweight"))
    kept = len(model.model.layers) * (0.8 * limit - 2 * model.lm_head.weight.nbytes) / packed
    others = ["lm_head", *(f"model.{name}" for name, _ in model.model.named_children() if name != "layers")]
    layers = {f"model.layers.{index}": device if index < kept else "cpu" for index in range(len(model.model.layers))}
    return dict.fromkeys(others, device) | layers


def _limited(options: Options, shape: str, gib: int, context: int, offloads: bool = False) -> tuple[str, ...]:
    folder, limits = models.checkpoint(options, shape), {0: gib << 30} if HAS_GPU else {}
    device_map = _offloading_map(folder, gib << 30) if offloads else "auto"
    reset_memory()
    model = models.load(folder, device_map=device_map, max_memory=limits | {"cpu": 64 << 30})
    prefill = first_token_seconds(options, model, 2048)
    tokens = rate(options, model, prompt(options, 1, context), steps=2 if offloads else 64)
    return f"{context:,}", f"{tokens:.1f}", f"{1e3 * prefill:,.0f}", "" if offloads else f"{peak_bytes() / 2**30:.2f}"


def large(options: Options) -> Table:
    """Models under a `max_memory`, and a 70B with an adapter."""
    yield "Model", "Prompt", "Tokens/s", "Prefill of 2,048, ms", "Peak memory, GiB"
    yield f"{LLAMA} in 3 GiB, the rest pinned", *_limited(options, LLAMA, 3, 128)
    yield "The same, the rest offloaded by accelerate", *_limited(options, LLAMA, 3, 128, offloads=True)
    yield "qwen3.6-35b-a3b in 8 GiB, the rest pinned", *_limited(options, "qwen3.6-35b-a3b", 8, 8192)
    model = models.with_adapter(models.build(config_of("llama-2-70b", options.tiny)), models.lora(64))
    tokens = rate(options, model, prompt(options, 1, 4096))
    yield "llama-2-70b with an fp32 adapter of rank 64", "4,096", f"{tokens:.1f}", "", f"{peak_bytes() / 2**30:.2f}"
