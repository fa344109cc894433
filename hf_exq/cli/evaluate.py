"""How far a quantized model's predictions are from the dense model's."""

import gc
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM
from transformers.utils.logging import tqdm

from hf_exq import ExqConfig
from hf_exq.cli.inputs import read_text

WINDOWS, WINDOW = 16, 512


class Scores(NamedTuple):
    perplexity: float
    dense_perplexity: float
    kl: float  # the mean over tokens of KL(dense ‖ quantized), in nats


def cut_windows(path: str, tokenizer: Any, context: int) -> torch.Tensor:
    """The text's first whole windows, or all of it if it fills none. Each has the start token, if there is one."""
    ids = tokenizer(read_text(path)[: 32 * WINDOWS * WINDOW], verbose=False)["input_ids"]
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    if len(ids) < 2:
        raise ValueError(f"{path} has too little text to evaluate on: it needs at least 2 tokens.")
    step = min(WINDOW, context, len(ids)) - len(start)
    firsts = range(len(start), len(ids) - step + 1, step)[:WINDOWS]
    return torch.tensor([start + ids[first : first + step] for first in firsts])


def _logits(name: str, windows: torch.Tensor, label: str, **options: Any) -> Iterator[torch.Tensor]:
    gc.collect()
    torch.cuda.empty_cache()  # "auto" plans with the memory that is free
    dtype = "auto" if torch.cuda.is_available() else torch.float32  # few CPUs are quick in 16 bits
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map="auto", trust_remote_code=False, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise ValueError(f"{name} lacks dense weights such as {min(report['missing_keys'])}, so there is no baseline.")
    for window in tqdm(windows, desc=f"Scoring the {label} model"):
        with torch.no_grad():
            logits = model(input_ids=window[None].to(model.device), use_cache=False).logits[0].cpu()
        yield logits


def compare(dense: str, quantized: str, windows: torch.Tensor) -> Scores:
    """The models are loaded one after the other. What does not fit of the dense one is offloaded."""
    ours = list(_logits(quantized, windows, "quantized", quantization_config=ExqConfig()))
    totals = torch.zeros(3, dtype=torch.float64)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = _logits(dense, windows, "dense", offload_folder=scratch)
        for window, *pair in zip(windows, ours, theirs, strict=True):
            predicted, expected = (logits.float().log_softmax(1) for logits in pair)
            losses = [nll_loss(each[:-1], window[1:]) for each in (predicted, expected)]
            totals += torch.stack([*losses, kl_div(predicted, expected, reduction="batchmean", log_target=True)])
    loss, dense_loss, kl = totals / len(windows)
    return Scores(loss.exp().item(), dense_loss.exp().item(), kl.item())
