"""Benchmarks on the CPU. Contenders take turns, so that a change in the machine's load meets them all."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model

from benchmarks import models
from benchmarks.gguf_files import random_file, write_gguf
from benchmarks.options import Options, Table, figure, has_peer
from benchmarks.timing import STEPS, generate_seconds, prompt, rate_after_long_prompt, seconds
from hf_exq import ExqConfig, QuantLinear
from hf_exq.formats.packed import PackedWeight
from hf_exq.ops.layout import from_kernel

Linear = Callable[[torch.Tensor], torch.Tensor]
Generate = Callable[[torch.Tensor, int], float]  # from a prompt and a number of new tokens to seconds
LONG = 4096
FILES = ("smollm2-1.7b:Q4_K_M", "mixture-7b-a1b:Q4_0")
HEADER = ("Backend", "Decoding, tokens/s", "Prefill of 512, tokens/s")


def _load(options: Options) -> Any:
    return models.load(models.trained_model(options), ExqConfig(calibration=None, speculate=False), device_map="cpu")


def _llama_cpp(path: Path) -> tuple[Generate, Callable[[torch.Tensor, int], float]]:
    """Returns its `Generate`, and a function that gives the seconds of only the steps after a prompt."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    peer = Llama(
        str(path), n_ctx=LONG + 256, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def steps_after(ids: torch.Tensor, steps: int) -> float:
        peer.reset()
        peer.eval(ids[0].tolist())
        return sum(seconds(peer.eval, [5]) for _ in range(steps))

    return lambda ids, tokens: seconds(steps_after, ids, tokens - 1), steps_after


def _decoding(options: Options, run: Generate, rows: int = 1) -> float:
    ids, steps = prompt(options, rows, 16).cpu(), options.size(64)
    run(ids, 2)
    return len(ids) * steps / (run(ids, 1 + steps) - run(ids, 1))


def _prefill(options: Options, run: Generate) -> float:
    return (ids := prompt(options, 1, 512).cpu()).numel() / run(ids, 1)


def _in_turns(options: Options, measures: list[Callable[[], float]], count: int = 5) -> list[str]:
    rounds = [[each() for each in measures] for _ in options.repeats(count)]
    return [figure(statistics.median(own)) for own in zip(*rounds, strict=True)]


def _beside_llama_cpp(options: Options, model: Any, file: Callable[[], Path], has_long: bool = False) -> Table:
    long, steps = prompt(options, 1, LONG).cpu(), options.size(STEPS)
    runs: dict[str, Generate] = {"hf-exq": partial(generate_seconds, model)}
    after_long: list[Callable[[], float]] = [partial(rate_after_long_prompt, options, model, long)]
    if has_peer("llama.cpp", "llama_cpp"):
        runs["llama.cpp"], steps_after = _llama_cpp(file())
        after_long.append(lambda: steps / steps_after(long, steps))
    columns = [
        _in_turns(options, [partial(job, options, run) for run in runs.values()]) for job in (_decoding, _prefill)
    ]
    yield from zip(runs, *columns, *([_in_turns(options, after_long, 3)] if has_long else []), strict=True)


def cpu(options: Options) -> Table:
    """Decoding and prefill of --model, beside llama-cpp-python at Q4_0 on as many threads."""
    model = _load(options)
    yield *HEADER, "Decoding after 4,096, tokens/s"
    yield from _beside_llama_cpp(options, model, partial(write_gguf, options.folder / "cpu.gguf", model.config), True)


def cpu_gguf(options: Options) -> Table:
    """The same, with both on one GGUF file. Its --shapes are such as smollm2-1.7b:Q4_K_M."""
    yield HEADER
    for name in options.shapes or FILES:
        path = random_file(options, name)
        model = models.load(path.parent, gguf_file=path.name, device_map="cpu")
        for backend, *figures in _beside_llama_cpp(options, model, path.absolute):
            yield f"{name}, {backend}", *figures


def cpu_uses(options: Options) -> Table:
    """Decoding of --model with a LoRA, in a batch, and beside a busy process."""
    adapted = get_peft_model(_load(options), models.lora(16)).eval()
    plain = partial(generate_seconds, _load(options))

    def beside_another_process() -> float:
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as busy:
            try:
                return _decoding(options, plain)
            finally:
                busy.kill()

    uses: dict[str, Callable[[], float]] = {
        "One sequence": partial(_decoding, options, plain),
        "With a LoRA of rank 16, in fp32": partial(_decoding, options, partial(generate_seconds, adapted)),
        "Eight sequences": partial(_decoding, options, plain, rows=8),
        "One, while another process takes a core": beside_another_process,
    }
    yield "Use", "Tokens/s"
    yield from zip(uses, _in_turns(options, list(uses.values())), strict=True)


def _torch_int4(weight: PackedWeight) -> Linear:
    """Returns PyTorch's own int4 kernel on the same codes. It multiplies in bf16, the one dtype that it vectorizes."""
    scales, codes = weight.scales.float(), torch._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 1)
    grid = torch.stack([scales.T, ((8 - weight.zeros.float()) * scales).T], dim=2).bfloat16().contiguous()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x.bfloat16(), codes, weight.group_size, grid).to(x.dtype)


def _multiply(linears: list[Linear], inputs: list[torch.Tensor]) -> None:
    for linear, x in zip(linears, inputs, strict=True):
        linear(x)


@torch.no_grad()
def cpu_matmul(options: Options) -> Table:
    """Milliseconds for all linears of --model's layers, beside PyTorch's int4 kernel and dense ones."""
    ours = [module for module in _load(options).modules() if isinstance(module, QuantLinear)]
    weights, counts = [from_kernel(each.kernel_weight) for each in ours], options.rows or [1, 4, 32]
    int4 = [_torch_int4(weight) for weight in weights]
    yield "Rows", *map(str, counts)
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        dense = [partial(torch.nn.functional.linear, weight=each.dequantize().to(dtype)) for each in weights]
        contenders: dict[str, list[Any]] = {"hf-exq": ours, "PyTorch int4": int4, "Dense": dense}
        cells: dict[str, list[str]] = {name: [] for name in contenders}
        for rows in counts:
            inputs = [torch.randn(rows, each.in_features, dtype=dtype) for each in ours]
            rounds = [[seconds(_multiply, own, inputs) for own in contenders.values()] for _ in options.repeats(5)]
            for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
                cells[name].append(f"{1e3 * statistics.median(times):.1f}")
        yield from ((f"{name}, {label}", *own) for name, own in cells.items())
