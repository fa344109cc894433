"""One model's perplexity on each path, over the first 16 windows of 512 tokens of a text.

The last row is stock transformers in fp32 with the same weights.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

from benchmarks.timing import machine
from hf_exq import ExqConfig

WINDOWS, LENGTH = 16, 512


@torch.no_grad()
def by_forward(model: Any, windows: torch.Tensor, rows: int = 1) -> torch.Tensor:
    losses = [cross_entropy(model(ids).logits[:, :-1].float().mT, ids[:, 1:]) for ids in windows.split(rows)]
    return torch.stack(losses).mean()


def read_windows(model: str, text: Path) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(text.read_text("utf-8"), return_tensors="pt").input_ids
    return ids[0, : WINDOWS * LENGTH].view(WINDOWS, LENGTH)


def follow_text(model: Any, batch: torch.Tensor, observe: Callable[[int, torch.Tensor], None], **options: Any) -> None:
    """Makes `generate()` write `batch`. `observe` gets each position and the scores for it."""

    def follow(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        observe(ids.shape[1], scores)
        return torch.zeros_like(scores).scatter_(1, batch[:, ids.shape[1], None], 1.0)

    options |= {"do_sample": False, "eos_token_id": [], "logits_processor": LogitsProcessorList([follow])}
    model.generate(batch[:, :1], attention_mask=torch.ones_like(batch[:, :1]), max_length=LENGTH, **options)


def by_decoding(model: Any, windows: torch.Tensor, rows: int) -> torch.Tensor:
    losses = []
    for batch in windows.split(rows):
        follow_text(model, batch, lambda at, scores, batch=batch: losses.append(cross_entropy(scores, batch[:, at])))
    return torch.stack(losses).mean()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a quantized checkpoint")
    parser.add_argument("text", type=Path)
    options = parser.parse_args(arguments)
    windows = read_windows(options.model, options.text).cuda()

    def load(fast_decode: bool) -> Any:
        config = ExqConfig(fast_decode=fast_decode)
        return AutoModelForCausalLM.from_pretrained(options.model, quantization_config=config, device_map="cuda")

    fused, stock = load(True), load(False)
    print(f"{machine()}; {fused.dtype}\n\n| Path | Perplexity |\n|---|---|")
    for path, loss in {
        "Decode steps, batch 8": lambda: by_decoding(fused, windows, 8),
        "Decode steps, batch 16": lambda: by_decoding(fused, windows, 16),
        "One forward of 512 tokens, as a graph": lambda: by_forward(fused, windows),
        "Four windows in one forward": lambda: by_forward(fused, windows, 4),
        "`fast_decode=False`": lambda: by_forward(stock, windows),
        "Dense fp32": lambda: by_forward(stock.dequantize(torch.float32), windows),
    }.items():
        print(f"| {path} | {loss().exp():.3f} |", flush=True)


if __name__ == "__main__":
    main()
