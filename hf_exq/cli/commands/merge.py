"""Merge a LoRA adapter into a quantized model, and save the result with its tokenizer and side files."""

import argparse
import gc
from typing import Any

from hf_exq.cli.commands.quantize import FORMATS
from hf_exq.cli.options import add_column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [BASE] ADAPTER OUT"
    parser.add_argument(
        "base",
        metavar="BASE",
        help="a Hub id, a folder or a GGUF file; a dense model is quantized as it loads "
        "(default: the one that the adapter names)",
    )
    parser.add_argument("adapter", metavar="ADAPTER", help="a LoRA: a Hub id, a folder or a GGUF file")
    # With nargs="?" on BASE, argparse would misread the words on both sides of an option. `run` shifts them instead.
    parser.add_argument("out", metavar="OUT", help="a new or empty folder").required = False
    parser.add_argument(
        "--bits",
        type=int,
        choices=(4, 8, 16),
        help="8 (the default) widens the adapted layers, and is nearly exact; 16 writes a dense model; "
        "4 keeps the base's size, adds noise, and reports how much",
    )
    parser.add_argument(
        "--calibration", metavar="FILE", help="merge in 4 bits, calibrated on this text, .jsonl or .csv"
    )
    parser.add_argument(
        "--format", choices=FORMATS,
        help="gguf is for llama.cpp and Ollama. Default: gguf for a GGUF base, except in 16 bits; else as for quantize",
    )  # fmt: skip
    add_column(parser)


def _merged(inputs: Any, options: dict[str, Any]) -> Any:
    import torch

    from hf_exq.cli.loading import load_model
    from hf_exq.log import logger
    from hf_exq.merging.checks import NeedsHostMemory

    try:
        return load_model(inputs).merge_and_unload(progressbar=True, **options)
    except NeedsHostMemory:
        logger.warning("hf-exq: the merged model does not fit the GPUs, so it is loaded again and merged on the CPU.")
    gc.collect()
    torch.cuda.empty_cache()
    return load_model(inputs, device_map="cpu").merge_and_unload(progressbar=True, **options)


def run(arguments: argparse.Namespace) -> int:
    from peft import PeftType

    from hf_exq.cli.inputs import read_inputs
    from hf_exq.cli.output import staged_folder
    from hf_exq.cli.side_files import check_fits_gguf, find_side_files, save_model
    from hf_exq.cli.sources import read_adapter_config
    from hf_exq.corpus.files import read_calibration
    from hf_exq.corpus.tokens import token_stream

    sources = arguments.base, arguments.adapter
    if arguments.out is None:
        arguments.adapter, arguments.out = sources
        sources = arguments.adapter, None

    # Every check that needs no weights comes before they are loaded.
    if arguments.calibration is not None and arguments.bits not in (None, 4):
        raise ValueError(f"Only a merge in 4 bits is calibrated. Leave out --calibration for --bits {arguments.bits}.")
    if arguments.bits == 16 and arguments.format not in (None, "gguf"):
        raise ValueError(f"--bits 16 writes a dense model, which {arguments.format} cannot hold. Leave out --format.")
    settings = read_adapter_config(arguments.adapter)
    if (kind := PeftType(settings.peft_type)) != PeftType.LORA:
        raise ValueError(f"{arguments.adapter} is of the kind {kind.value}, and only a LoRA can be merged.")
    inputs = read_inputs(*sources, arguments.dtype, settings.task_type == "CAUSAL_LM")
    inputs.check_holds_no_adapter()
    format = arguments.format or ("gguf" if inputs.gguf and arguments.bits != 16 else None)
    if format == "gguf":
        check_fits_gguf(inputs)
    options: dict[str, Any] = {} if arguments.bits is None else {"bits": arguments.bits}
    if arguments.calibration is not None:
        inputs.check_reads_text("--calibration")
        texts = read_calibration(arguments.calibration, arguments.column)
        token_stream(texts, inputs.tokenizer)  # This fails early if the template refuses a chat.
        options |= {"calibration": texts, "tokenizer": inputs.tokenizer}

    with staged_folder(arguments.out) as folder:
        side_files = find_side_files(inputs)
        save_model(_merged(inputs, options), inputs, side_files, folder, format)
    print(f"Wrote {arguments.out}")
    return 0
