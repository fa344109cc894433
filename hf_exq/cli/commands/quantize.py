"""Quantize a dense model, or convert a quantized one, and save it with its tokenizer and side files."""

import argparse
import contextlib
import time
from pathlib import Path
from typing import Any

from hf_exq.cli.options import add_column

FORMATS = ("gptq", "awq", "compressed-tensors", "gguf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or a LoRA, as a Hub id, a folder or a GGUF file")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    method = parser.add_mutually_exclusive_group()
    method.add_argument(
        "--calibration", metavar="FILE", help="text, .jsonl or .csv; by default the model samples its own"
    )
    method.add_argument("--quick", action="store_true", help="calibrate on little text, as a load on a CPU does")
    method.add_argument("--no-calibration", action="store_true", help="round to nearest, which is fastest")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4, help="default: %(default)s")
    parser.add_argument("--group-size", type=int, metavar="N", help="default: 128, or what divides every width")
    parser.add_argument(
        "--quantize-head", type=int, choices=(4, 8), nargs="?", const=8, default=False,
        help="quantize the output head too, by default to 8 bits",
    )  # fmt: skip
    zero_points = parser.add_mutually_exclusive_group()
    zero_points.add_argument("--symmetric", action="store_const", const=True, help="no zero points, the default")
    zero_points.add_argument(
        "--asymmetric", action="store_const", const=False, dest="symmetric", help="a zero point for each group"
    )
    parser.add_argument(
        "--format", choices=FORMATS,
        help="gguf is for llama.cpp and Ollama. Default: one that vLLM reads, or gguf for a GGUF file. "
        "With it, a quantized MODEL is converted without loss or not at all",
    )  # fmt: skip
    parser.add_argument("--eval", metavar="FILE", help="compare with the dense model on this file's first 8,192 tokens")
    add_column(parser)


def _check_blocks_of_32(arguments: argparse.Namespace, config: Any) -> None:
    """Refuses what would be quantized, perhaps for an hour, to weights that GGUF cannot hold."""
    from hf_exq.formats.gguf.families import Kind, tensor_table

    if arguments.symmetric is False and 8 in (arguments.bits, arguments.quantize_head):
        raise ValueError("GGUF has no 8-bit type with zero points. Leave out --asymmetric, or change --format.")
    if (arguments.group_size or -1) > 0 and arguments.group_size % 32:
        raise ValueError("GGUF has blocks of 32 weights. Make --group-size a multiple of 32, or change --format.")
    for entry in tensor_table(config.get_text_config()):
        if entry.kind in (Kind.LINEAR, Kind.EXPERTS) and (inputs := entry.parts[entry.names[0]][-1]) % 32:
            raise ValueError(
                f"GGUF has blocks of 32 weights, and {entry.parameter} has {inputs} inputs. Change --format."
            )


def run(arguments: argparse.Namespace) -> int:
    from hf_exq import ExqConfig
    from hf_exq.cli.commands.dense_merge import with_adapter_merged
    from hf_exq.cli.commands.evaluate import compare, cut_windows
    from hf_exq.cli.inputs import read_inputs
    from hf_exq.cli.loading import load_model
    from hf_exq.cli.model_card import GGUF_READERS, describe_readers, other_readers, write_card
    from hf_exq.cli.output import staged_folder
    from hf_exq.cli.side_files import check_fits_gguf, find_side_files, save_model
    from hf_exq.corpus.files import read_calibration
    from hf_exq.nn.experts.module import QuantExperts
    from hf_exq.nn.experts.separate import Experts

    # Every check that needs no weights comes before they are loaded.
    inputs = read_inputs(arguments.model, dtype=arguments.dtype)
    inputs.check_holds_no_adapter()
    is_quantized = inputs.adapter is None and inputs.repository.settings(None)  # A base is checked when it is merged.
    if is_quantized and (arguments.format is None or arguments.eval is not None):
        raise ValueError(
            f"{inputs.name} is already quantized. Name the dense model that it was made from, or convert it with "
            "--format and no --eval."
        )
    if arguments.format == "awq" and (arguments.bits != 4 or arguments.quantize_head):
        raise ValueError("AWQ has 4 bits and a dense head. Leave out --bits and --quantize-head, or change --format.")
    format = arguments.format or ("gguf" if inputs.gguf else None)
    if format == "gguf":
        check_fits_gguf(inputs)
        if not is_quantized:
            _check_blocks_of_32(arguments, inputs.config)
    calibration: str | list | None = None if arguments.no_calibration else "quick" if arguments.quick else "thorough"
    if arguments.calibration is not None:
        inputs.check_reads_text("--calibration")
        calibration = read_calibration(arguments.calibration, arguments.column)
    options = ExqConfig(
        arguments.bits,
        arguments.group_size,
        calibration=calibration,
        quantize_head=arguments.quantize_head,
        symmetric=arguments.symmetric,
    )
    windows = None if arguments.eval is None else cut_windows(arguments.eval, arguments.column, inputs)

    started = time.perf_counter()
    with contextlib.ExitStack() as merge:
        with staged_folder(arguments.out) as folder:
            side_files = find_side_files(inputs)
            # The dense merge of an adapter outlives this block, as it is the baseline of --eval.
            inputs = merge.enter_context(with_adapter_merged(inputs, Path(arguments.out).resolve().parent))
            model = load_model(inputs, options)
            save_model(model, inputs, side_files, folder, format)
            method, readers, obstacle = "gguf", GGUF_READERS, model.hf_quantizer.vllm_obstacle
            loading_class = "AutoModelForCausalLM"
            if format != "gguf":
                settings = model.config.quantization_config.to_dict()
                has_experts = any(isinstance(each, Experts | QuantExperts) for each in model.modules())
                method, readers = settings["quant_method"], other_readers(settings, has_experts, obstacle)
                loading_class = inputs.loading_class.__name__
            write_card(folder, Path(arguments.out).resolve().name, loading_class, method, readers)
            size = sum(file.stat().st_size for file in folder.iterdir() if file.suffix in (".safetensors", ".gguf"))
            del model
        seconds = time.perf_counter() - started
        print(f"Wrote {arguments.out}: {size / 2**20:,.1f} MiB of weights, in {seconds:.0f} s", flush=True)
        if windows is not None:
            scores = compare(inputs, read_inputs(arguments.out, dtype=arguments.dtype), windows)
            print(
                f"On {windows.numel():,} tokens of {arguments.eval}: perplexity {scores.perplexity:.2f} "
                f"(dense {scores.dense_perplexity:.2f}), KL {scores.kl:.4f}"
            )
    print(describe_readers(readers, obstacle))
    return 0
