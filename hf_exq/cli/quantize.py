"""Quantize a dense model and save it as GPTQ, with its tokenizer."""

import argparse
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    method = parser.add_mutually_exclusive_group()
    method.add_argument("--calibration", metavar="FILE", help="UTF-8 text; by default the model samples its own")
    method.add_argument("--no-calibration", action="store_true", help="round to nearest, which is fastest")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4, help="default: %(default)s")
    parser.add_argument("--group-size", type=int, metavar="N", help="default: 128, or what divides a layer's width")
    parser.add_argument(
        "--quantize-head", type=int, choices=(4, 8), nargs="?", const=8, default=False,
        help="quantize the output head too, by default to 8 bits",
    )  # fmt: skip
    parser.add_argument("--eval", metavar="FILE", help="compare with the dense model on this text's first 8,192 tokens")


def run(arguments: argparse.Namespace) -> int:
    from transformers import AutoConfig

    from hf_exq import ExqConfig
    from hf_exq.cli.evaluate import compare, cut_windows
    from hf_exq.cli.inputs import read_context_length, read_text, read_tokenizer
    from hf_exq.cli.loading import load_model
    from hf_exq.cli.output import staged_folder

    name = arguments.model
    calibration: str | list[str] | None = None if arguments.no_calibration else "self"
    if arguments.calibration is not None:
        calibration = [read_text(arguments.calibration)]
    options = ExqConfig(
        arguments.bits, arguments.group_size, calibration=calibration, quantize_head=arguments.quantize_head
    )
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
    return 0
