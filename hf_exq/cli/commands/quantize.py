"""Quantize a dense model, or convert a quantized one, and save it with its tokenizer and side files."""

import argparse
import contextlib
import dataclasses
import time
from pathlib import Path

from hf_exq.cli.options import add_column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or a LoRA, as a Hub id or a folder")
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
        "--format", choices=("gptq", "awq", "compressed-tensors"),
        help="default: one that vLLM reads. With it, a quantized MODEL is converted without loss or not at all",
    )  # fmt: skip
    parser.add_argument("--eval", metavar="FILE", help="compare with the dense model on this file's first 8,192 tokens")
    add_column(parser)


def run(arguments: argparse.Namespace) -> int:
    from hf_exq import ExqConfig
    from hf_exq.cli.commands.dense_merge import with_adapter_merged
    from hf_exq.cli.commands.evaluate import compare, cut_windows
    from hf_exq.cli.inputs import read_inputs
    from hf_exq.cli.loading import load_model
    from hf_exq.cli.model_card import describe_readers, other_readers, write_card
    from hf_exq.cli.output import staged_folder
    from hf_exq.cli.side_files import find_side_files, save_model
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
            save_model(model, inputs, side_files, folder, quantization_format=arguments.format)
            settings = model.config.quantization_config.to_dict()
            has_experts = any(isinstance(each, Experts | QuantExperts) for each in model.modules())
            readers = other_readers(settings, has_experts, obstacle := model.hf_quantizer.vllm_obstacle)
            write_card(folder, Path(arguments.out).resolve().name, inputs.loading_class.__name__, settings, readers)
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            del model
        seconds = time.perf_counter() - started
        print(f"Wrote {arguments.out}: {size / 2**20:,.1f} MiB of weights, in {seconds:.0f} s", flush=True)
        if windows is not None:
            scores = compare(inputs, dataclasses.replace(inputs, name=arguments.out, revision=None), windows)
            print(
                f"On {windows.numel():,} tokens of {arguments.eval}: perplexity {scores.perplexity:.2f} "
                f"(dense {scores.dense_perplexity:.2f}), KL {scores.kl:.4f}"
            )
    print(describe_readers(readers, obstacle))
    return 0
