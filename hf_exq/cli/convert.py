"""The work of `hf-exq quantize`."""

import argparse
import time

from transformers import AutoConfig

from hf_exq import ExqConfig
from hf_exq.cli.evaluate import compare, cut_windows
from hf_exq.cli.inputs import read_context_length, read_text, read_tokenizer
from hf_exq.cli.loading import load_model
from hf_exq.cli.output import staged_folder


def _options(arguments: argparse.Namespace) -> ExqConfig:
    calibration: str | list[str] | None = None if arguments.no_calibration else "self"
    if arguments.calibration is not None:
        calibration = [read_text(arguments.calibration)]
    return ExqConfig(
        arguments.bits, arguments.group_size, calibration=calibration, quantize_head=arguments.quantize_head
    )


def convert(arguments: argparse.Namespace) -> None:
    name, options = arguments.model, _options(arguments)
    context, tokenizer = read_context_length(name), read_tokenizer(name)
    if getattr(AutoConfig.from_pretrained(name, trust_remote_code=False), "quantization_config", None):
        raise ValueError(f"{name} is already quantized. Name the dense model that it was made from.")
    windows = None if arguments.eval is None else cut_windows(arguments.eval, tokenizer, context)

    started = time.perf_counter()
    with staged_folder(arguments.out) as folder:
        model = load_model(name, options=options)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        del model
    print(
        f"Wrote {arguments.out}: {size / 2**20:,.1f} MiB of weights, in {time.perf_counter() - started:.0f} s",
        flush=True,
    )
    if windows is not None:
        scores = compare(name, arguments.out, windows)
        print(
            f"On {windows.numel():,} tokens of {arguments.eval}: perplexity {scores.perplexity:.2f} "
            f"(dense {scores.dense_perplexity:.2f}), KL {scores.kl:.4f}"
        )
