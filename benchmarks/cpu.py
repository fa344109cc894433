"""Benchmarks on the CPU. Contenders take turns, so that a change in the machine's load meets them all."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import models
from benchmarks.gguf_files import write_gguf
from benchmarks.options import Options, Table, has_peer
from benchmarks.timing import generate_seconds, prompt, seconds
from hf_exq import ExqConfig, QuantLinear
from hf_exq.formats.packed import PackedWeight
from hf_exq.ops.layout import from_kernel

Linear = Callable[[torch.Tensor], torch.Tensor]
Generate = Callable[[torch.Tensor, int], float]  # from a prompt and a number of new tokens to seconds


def _load(options: Options) -> Any:
    return models.load(models.trained_model(options), ExqConfig(calibration=None, speculate=False), device_map="cpu")


def _llama_cpp(options: Options, config: Any) -> Generate:
    from llama_cpp import Llama

    path, threads = write_gguf(options.folder / "cpu.gguf", config), torch.get_num_threads()
    peer = Llama(str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)

    def run(ids: list[int], tokens: int) -> None:
        peer.reset()
        peer.eval(ids)
        for _ in range(tokens - 1):
            peer.eval(ids[:1])

    return lambda ids, tokens: seconds(run, ids[0].tolist(), tokens)


def cpu(options: Options) -> Table:
    """Decoding and prefill of --model, beside llama-cpp-python on as many threads."""
    model = _load(options)
    contenders: dict[str, Generate] = {"hf-exq": functools.partial(generate_seconds, model)}
    if has_peer("llama.cpp", "llama_cpp"):
        contenders["llama.cpp"] = _llama_cpp(options, model.config)

    def rates(run: Generate) -> tuple[float, float]:
        short, long, steps = prompt(options, 1, 16).cpu(), prompt(options, 1, 512).cpu(), options.size(64)
        run(short, 2)
        return steps / (run(short, 1 + steps) - run(short, 1)), long.numel() / run(long, 1)

    rounds = [{name: rates(run) for name, run in contenders.items()} for _ in options.repeats(3)]
    yield "Backend", "Decoding, tokens/s", "Prefill of 512, tokens/s"
    for name in contenders:
        yield name, *(f"{statistics.median(each[name][column] for each in rounds):,.0f}" for column in range(2))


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
        dense = [functools.partial(torch.nn.functional.linear, weight=each.dequantize().to(dtype)) for each in weights]
        contenders: dict[str, list[Any]] = {"hf-exq": ours, "PyTorch int4": int4, "Dense": dense}
        cells: dict[str, list[str]] = {name: [] for name in contenders}
        for rows in counts:
            inputs = [torch.randn(rows, each.in_features, dtype=dtype) for each in ours]
            rounds = [[seconds(_multiply, own, inputs) for own in contenders.values()] for _ in options.repeats(5)]
            for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
                cells[name].append(f"{1e3 * statistics.median(times):.1f}")
        yield from ((f"{name}, {label}", *own) for name, own in cells.items())
