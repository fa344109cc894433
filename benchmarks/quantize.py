"""Quantizing a dense Llama-3-8B-shaped checkpoint with random weights: time, memory, and what an 8-bit head gains.

The time on texts is for 4 layers, and is extrapolated to all. The checkpoint takes 16 GB in the temporary folder.
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar, set_verbosity_error

from benchmarks import generate, llama
from benchmarks.timing import machine
from hf_exq import ExqConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 1024}
TEXT_LAYERS = 4


def write_dense(folder: Path, config: LlamaConfig) -> None:
    """A shard for each layer. They repeat one layer's values, as drawing and copying more would only take longer."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    values: dict[str, torch.Tensor] = {}
    shards: dict[str, dict[str, torch.Tensor]] = {}
    for name, parameter in skeleton.named_parameters():
        layer, role = name.split(".", 3)[2:] if ".layers." in name else ("rest", name)
        if role not in values:
            noise = 0.02 * torch.randn(parameter.shape, dtype=torch.bfloat16, device=DEVICE)
            values[role] = (noise + (parameter.ndim == 1)).cpu()
        shards.setdefault(f"model-{layer}.safetensors", {})[name] = values[role]
    for file, tensors in shards.items():
        save_file(tensors, folder / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(config.vocab_size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def load(label: str, folder: Path, options: ExqConfig, **changes: int) -> tuple[Any, float]:
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=options, device_map=DEVICE, **changes)
    size, peak = model.get_memory_footprint(), ""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        peak = f", peak {allocated / 1e9:.2f} GB = {allocated / size:.2f} x ({reserved / size:.2f} x reserved)"
    seconds = time.perf_counter() - started
    print(f"{label}: {seconds:.1f} s, result {size / 1e9:.2f} GB{peak}", flush=True)
    return model, seconds


def report_rate(model: Any) -> None:
    if DEVICE == "cuda":
        print(f"  {generate.rate(model, generate.CASES[0]):.1f} tokens/s at batch 1", flush=True)


def run(folder: Path, config: LlamaConfig, tokens: int) -> None:
    # This load also pays for the process's first use of the kernels and of cuBLAS.
    report_rate(
        load("Rounded, 8-bit head", folder, ExqConfig(calibration=None, quantize_head=True, speculate=False))[0]
    )
    report_rate(load("Default, dense head", folder, ExqConfig(speculate=False))[0])
    text = " ".join(map(str, torch.randint(config.vocab_size, (tokens,)).tolist()))
    label = f"{TEXT_LAYERS} layers on {tokens:,} tokens"
    seconds = load(label, folder, ExqConfig(calibration=[text]), num_hidden_layers=TEXT_LAYERS)[1]
    print(f"  extrapolated to {config.num_hidden_layers}: {seconds * config.num_hidden_layers / TEXT_LAYERS:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a dry run at tiny sizes, which needs no GPU")
    is_tiny = parser.parse_args().tiny
    if DEVICE == "cpu" and not is_tiny:
        parser.error("this needs a CUDA GPU; --tiny runs without one")
    disable_progress_bar()
    set_verbosity_error()  # a table of the layers that are left out
    print(machine() if DEVICE == "cuda" else "CPU")
    config = llama.config("llama-3-8b", **TINY, num_hidden_layers=5) if is_tiny else llama.config()
    with tempfile.TemporaryDirectory() as folder:
        write_dense(Path(folder), config)
        run(Path(folder), config, 2048 if is_tiny else 64 * 512)


if __name__ == "__main__":
    main()
