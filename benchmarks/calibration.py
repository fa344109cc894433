"""The benchmark of each calibration's accuracy, beside other quantizers."""

import functools
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import models
from benchmarks.gguf_models import run_program
from benchmarks.options import Options, Table, has_peer, skip
from benchmarks.quality import kl, windows_of
from benchmarks.timing import DEVICE, HAS_GPU
from hf_exq import ExqConfig, QuantLinear
from hf_exq.calibration.own_text import Budget

GROUP = 64
CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
Quantized = tuple[Any, float]  # a dense fp32 model with the quantized weights, and the bits of a weight in its blocks


def _expanded(model: Any) -> Quantized:
    """Counts codes and scales as a file holds them, without the kernels' padding."""
    layouts = [each.layout for each in model.get_decoder().modules() if isinstance(each, QuantLinear)]
    scale_bits = sum(each.groups * each.out_features * each.scale_row_bytes // 4 for each in layouts)
    sizes = [(each.in_features * each.out_features, each.bits) for each in layouts]
    bits = (scale_bits + sum(count * bits for count, bits in sizes)) / sum(count for count, _ in sizes)
    return model.dequantize(torch.float32).float(), bits


def ours(options: Options, **settings: Any) -> Quantized:
    return _expanded(models.load(models.trained_model(options), ExqConfig(**{"group_size": GROUP} | settings)))


def _run_gptqmodel(source: str, windows: list[list[int]], folder: str) -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    sys.stdout = sys.stderr  # Its log must stay out of the table.
    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=GROUP, offload_to_disk=False))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in windows], batch_size=8)
    model.save(folder)


def gptqmodel(options: Options) -> Quantized:
    """GPTQModel's defaults, on as many real tokens as ours writes. It patches transformers, so it has a process."""
    config = AutoConfig.from_pretrained(models.trained_model(options))
    tokens = Budget.of(
        config, models.build_dense(config, "meta").num_parameters(exclude_embeddings=True), True, HAS_GPU
    ).tokens
    windows = windows_of(options, options.train_text, tokens // 512).tolist()
    print(f"GPTQModel gets {512 * len(windows):,} tokens, where hf-exq writes {tokens:,}.", file=sys.stderr)
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        process.submit(_run_gptqmodel, models.trained_model(options), windows, folder).result()
        return _expanded(models.load(folder))


def _read_gguf(path: Path) -> Quantized:
    """Reads a file with the gguf package's decoders, through transformers."""
    linears = [each for each in GGUFReader(path).tensors if each.name.startswith("blk.") and len(each.shape) > 1]
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return model.to(DEVICE), 8 * sum(each.n_bytes for each in linears) / sum(each.n_elements for each in linears)


def exported(options: Options) -> Quantized:
    source = models.trained_model(options)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        model = models.load(source, ExqConfig(group_size=GROUP, calibration="thorough"))
        model.save_pretrained(folder, quantization_format="gguf")
        return _read_gguf(next(Path(folder).glob("*.gguf")))


def llama_cpp(options: Options, recipe: str) -> Quantized:
    """llama.cpp's own tools, without an importance matrix. They also quantize the embedding and the head."""
    source = models.trained_model(options)
    source = source if Path(source).is_dir() else snapshot_download(source, ignore_patterns=["*/*", "*.bin"])
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        dense, packed = Path(folder, "dense.gguf"), Path(folder, "packed.gguf")
        run_program(sys.executable, shutil.which(CONVERTER), source, "--outtype", "bf16", "--outfile", dense)
        run_program(QUANTIZER, dense, packed, recipe)
        return _read_gguf(packed)


@torch.no_grad()
def divergences(options: Options, model: Any) -> list[list[float]]:
    """Returns the KL from the dense model for each window of each text."""
    dense = AutoModelForCausalLM.from_pretrained(models.trained_model(options), dtype=torch.float32).to(DEVICE)
    texts = [windows_of(options, path, 16) for path in (options.text, *options.other_texts)]
    return [
        [kl(*(each(ids[None]).logits[0].log_softmax(1) for each in (model, dense))) for ids in own] for own in texts
    ]


def calibration(options: Options) -> Table:
    """Each calibration's KL from the dense model, and other quantizers'. Needs --text; GPTQModel, --train-text."""
    cases: dict[str, Callable[[Options], Quantized]] = {
        f"`{each!r}`".replace("'", '"'): functools.partial(ours, calibration=each)
        for each in ("thorough", "quick", None)
    }
    cases["NF4"] = functools.partial(ours, codes="nf4")
    if has_peer("GPTQModel", "gptqmodel"):
        cases["GPTQModel"] = gptqmodel
    if missing := [name for name in (CONVERTER, QUANTIZER) if not shutil.which(name)]:
        skip("llama.cpp", f"{missing[0]} is not on the PATH")
    else:
        cases |= {f"llama.cpp's {each}": functools.partial(llama_cpp, recipe=each) for each in ("Q4_K_M", "Q4_0")}
        cases['`"thorough"`, saved as GGUF'] = exported
    yield "Method", "Bits", *(path.stem if path else "Words" for path in (options.text, *options.other_texts))
    for name, quantize in cases.items():
        model, bits = quantize(options)
        yield name, f"{bits:.2f}", *(f"{statistics.mean(each):.3f}" for each in divergences(options, model))
        del model
