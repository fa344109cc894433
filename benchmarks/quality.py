"""Benchmarks of accuracy, on a small model with real weights and on real text."""

import argparse
import difflib
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

from benchmarks import models
from benchmarks.generate import new_cache
from benchmarks.options import Options, Table
from benchmarks.timing import DEVICE, GREEDY, prompt
from hf_exq import ExqConfig


def text_of(options: Options, path: Path | None) -> str:
    if path:
        return path.read_text(encoding="utf-8")
    if options.tiny:
        return models.words(prompt(options, 1, 1, offset=100)[0].tolist())
    raise ValueError("This benchmark needs prose, such as WikiText-2. Give it --text, and --train-text if it trains.")


def windows_of(options: Options, path: Path | None, count: int | None = None) -> torch.Tensor:
    """Returns the first `count` runs of 512 tokens of a text, or all of them."""
    tokenizer, length = AutoTokenizer.from_pretrained(models.trained_model(options)), options.size(512)
    ids = tokenizer(text_of(options, path), return_tensors="pt", verbose=False).input_ids[0]
    return ids.unfold(0, length, length)[: count and options.size(count)].to(DEVICE)


def _quantized(options: Options, dtype: Any = torch.float32, **settings: Any) -> Any:
    return models.load(models.trained_model(options), ExqConfig(**settings), dtype=dtype)


def _decode(model: Any, batch: torch.Tensor, observe: Callable[[int, torch.Tensor], None], **settings: Any) -> None:
    """Makes `generate()` write `batch`, one token a step. `observe` gets each position and the scores for it."""

    def follow(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        observe(ids.shape[1], scores)
        return torch.zeros_like(scores).scatter_(1, batch[:, ids.shape[1], None], 1.0)

    settings |= GREEDY | {"attention_mask": torch.ones_like(batch[:, :1]), "logits_processor": [follow]}
    model.generate(batch[:, :1], max_length=batch.shape[1], **settings)


def _decoding_loss(model: Any, windows: torch.Tensor, rows: int) -> torch.Tensor:
    losses = []
    for batch in windows.split(rows):
        _decode(model, batch, lambda at, scores, batch=batch: losses.append(cross_entropy(scores, batch[:, at])))
    return torch.stack(losses).mean()


@torch.no_grad()
def _forward_loss(model: Any, windows: torch.Tensor, rows: int = 1) -> torch.Tensor:
    losses = [cross_entropy(model(ids).logits[:, :-1].float().mT, ids[:, 1:]) for ids in windows.split(rows)]
    return torch.stack(losses).mean()


def perplexity(options: Options) -> Table:
    """One model's perplexity on each path through the code. Needs --text."""
    windows = windows_of(options, options.text, 16)
    fused, stock = (_quantized(options, "auto", calibration=None, fast_decode=fast) for fast in (True, False))
    yield "Path", "Perplexity"
    for rows in (8, 16):
        yield f"Decode steps at batch {rows}", f"{_decoding_loss(fused, windows, rows).exp():.2f}"
    yield "A forward of one window", f"{_forward_loss(fused, windows).exp():.2f}"
    yield "A forward of four windows", f"{_forward_loss(fused, windows, 4).exp():.2f}"
    yield "`fast_decode=False`", f"{_forward_loss(stock, windows).exp():.2f}"
    yield "The same weights, dense in fp32", f"{_forward_loss(stock.dequantize(torch.float32), windows).exp():.2f}"


def kl(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(kl_div(actual, expected, reduction="batchmean", log_target=True))


def kv_quality(options: Options) -> Table:
    """How far a quantized KV cache moves the predictions. Needs --text."""
    model, windows = _quantized(options, torch.float16), windows_of(options, options.text, 16)
    exact: dict[int, torch.Tensor] = {}  # the 16-bit cache's predictions, by position

    def measure(bits: int) -> tuple[float, int]:
        cache, divergences = new_cache(model, bits), []

        def compare(position: int, scores: torch.Tensor) -> None:
            actual = scores.log_softmax(1)
            divergences.append(kl(actual, exact.setdefault(position, actual)))

        _decode(model, windows, compare, past_key_values=cache)
        size = sum(each.untyped_storage().nbytes() for layer in cache.layers for each in (layer.keys, layer.values))
        return statistics.mean(divergences), size

    _, full_size = measure(16)
    yield "Bits", "Mean KL from the 16-bit cache", "Share of its bytes"
    for bits in (8, 4):
        divergence, size = measure(bits)
        yield str(bits), f"{divergence:.2g}", f"{size / full_size:.1%}"


def _train(
    options: Options, base: Any, text: Path | None, name: str, rank: int = 16, targets: Any = "all-linear",
    rate: float = 2e-4,
) -> Path:  # fmt: skip
    """Trains an adapter for 48 steps of one window, and returns its folder. One that is there already is reused."""
    if (folder := options.folder / (name + "-tiny" * options.tiny)).exists():
        return folder
    windows = windows_of(options, text).cpu()
    set_seed(0)
    base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    model = get_peft_model(base, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM"))
    arguments = TrainingArguments(
        str(options.folder), max_steps=options.size(48), learning_rate=rate, lr_scheduler_type="constant",
        per_device_train_batch_size=1, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in windows])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    model.save_pretrained(folder)
    return folder


def _losses(options: Options, dtype: torch.dtype, is_fused: bool) -> list[float]:
    windows, steps = windows_of(options, options.train_text), options.size(200)
    set_seed(0)
    base = _quantized(options, dtype, calibration=None, fast_decode=is_fused)
    model = models.with_adapter(base, models.lora(16, init_lora_weights=True, lora_alpha=32)).train()
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4), []
    for ids in itertools.islice(itertools.cycle(windows.split(1)), steps):
        losses.append((loss := model(input_ids=ids, labels=ids, use_cache=False).loss).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def loss_curve(options: Options) -> Table:
    """The training loss over 200 steps of one window, on the fused step and off it. Needs --train-text."""
    curves = [_losses(options, *each) for each in ((torch.bfloat16, True), (torch.bfloat16, False))]
    curves.append(_losses(options, torch.float32, False))
    yield "Steps", "The fused step", "transformers' layers", "Those, in fp32"
    for first in range(0, len(curves[0]), block := len(curves[0]) // 4):
        yield f"{first + 1} to {first + block}", *(f"{statistics.mean(each[first:][:block]):.4f}" for each in curves)


def nf4_adapter(options: Options) -> Table:
    """The loss with an adapter that was trained on an NF4 base, on that base and others. Needs both texts."""
    windows = windows_of(options, options.text, 16)
    adapter = _train(options, _quantized(options, codes="nf4"), options.train_text, "nf4-adapter")
    cases: dict[str, dict[str, Any]] = {
        '`codes="nf4"`': {"codes": "nf4"},
        "`symmetric=False`": {"symmetric": False},
        "`symmetric=False, calibration=None`": {"symmetric": False, "calibration": None},
    }
    yield "Base", "Loss", "With an adapter trained on the first"
    for name, settings in cases.items():
        alone = _forward_loss(base := _quantized(options, **settings), windows)
        yield name, f"{alone:.3f}", f"{_forward_loss(PeftModel.from_pretrained(base, adapter), windows):.3f}"


def _save(model: Any, folder: Path) -> Path:
    """Saves a model with its dense tensors in bf16, as the source's are. They run in fp32, which a CPU does faster."""
    model.bfloat16().save_pretrained(folder)
    return folder


def _load(folder: Path) -> Any:
    return models.load(folder, dtype=torch.float32)


@torch.no_grad()
def _predictions(model: Any, windows: torch.Tensor) -> list[torch.Tensor]:
    return [model(ids, use_cache=False).logits[0].log_softmax(1) for ids in windows.split(1)]


def _merge_figures(base: Path, adapter: Path, windows: torch.Tensor, widths: list[int]) -> list[tuple[str, ...]]:
    """Returns the KL from the adapted model, its share and the file's size: for the base, and then for each merge."""
    expected = _predictions(PeftModel.from_pretrained(_load(base), adapter), windows)

    def score(model: Any, folder: Path) -> tuple[float, float]:
        megabytes = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
        return statistics.mean(map(kl, _predictions(model, windows), expected)), megabytes

    scores = [score(_load(base), base)]
    for bits in widths:
        with tempfile.TemporaryDirectory() as scratch:
            saved = _save(PeftModel.from_pretrained(_load(base), adapter).merge_and_unload(bits=bits), Path(scratch))
            if bits == 16:
                scores.append(score(AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32).to(DEVICE), saved))
            else:
                scores.append(score(_load(saved), saved))
    return [(f"{own:.5f}", f"{own / scores[0][0]:.1%}", f"{megabytes:.0f}") for own, megabytes in scores]


def merging(options: Options) -> Table:
    """How far a merged model is from the adapted one. Needs both texts."""
    base = _save(_quantized(options), options.folder / "merging-base")
    nf4 = _save(_quantized(options, codes="nf4"), options.folder / "merging-nf4")
    # Each adapter is scored on the other's kind of text. The code is from Python's standard library.
    prose = _train(options, _load(base), options.train_text, "prose")
    code = _train(options, _load(base), Path(argparse.__file__), "code", 8, ["q_proj", "v_proj"], 1e-3)
    scored = {prose: windows_of(options, Path(difflib.__file__), 8), code: windows_of(options, options.text, 8)}
    yield "Model", "`prose`: KL", "Of the effect", "MB", "`code`: KL", "Of the effect", "MB"
    for folder, widths, names in (
        (base, [8, 16, 4], ["The base", "Merged in 8 bits, the default", "Merged in 16 bits", "Merged in 4 bits"]),
        (nf4, [8], ["An NF4 base", "That, merged in 8 bits"]),
    ):
        columns = [_merge_figures(folder, adapter, windows, widths) for adapter, windows in scored.items()]
        yield from ((name, *left, *right) for name, left, right in zip(names, *columns, strict=True))
