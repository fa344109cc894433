"""Merge a LoRA adapter into a model's 4-bit weights, and save the result with its tokenizer and side files."""

import argparse

from hf_exq.cli.options import add_column, add_dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a Hub id or a folder; a dense model is quantized as it loads")
    parser.add_argument("adapter", metavar="ADAPTER", help="a PEFT adapter: a Hub id or a folder")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--calibration", metavar="FILE", help="text, .jsonl or .csv like the adapter's data, with which less is lost"
    )
    add_column(parser)
    add_dtype(parser)


def run(arguments: argparse.Namespace) -> int:
    from peft import PeftType

    from hf_exq.calibration.merging import merge_on_text
    from hf_exq.cli.inputs import read_adapter_config, read_inputs
    from hf_exq.cli.loading import load_model
    from hf_exq.cli.output import staged_folder
    from hf_exq.cli.side_files import find_side_files, save_model
    from hf_exq.corpus.files import read_calibration
    from hf_exq.corpus.tokens import token_stream

    # All that can be refused without the weights comes before they are read.
    settings = read_adapter_config(arguments.adapter)
    if (kind := PeftType(settings.peft_type)) != PeftType.LORA:
        raise ValueError(f"{arguments.adapter} is of the kind {kind.value}, and only a LoRA can be merged.")
    inputs = read_inputs(arguments.base, arguments.adapter, arguments.dtype, settings.task_type == "CAUSAL_LM")
    inputs.check_holds_no_adapter()
    texts = None
    if arguments.calibration is not None:
        inputs.check_reads_text("--calibration")
        texts = read_calibration(arguments.calibration, arguments.column)
        token_stream(texts, inputs.tokenizer)  # the template may refuse a chat

    with staged_folder(arguments.out) as folder:
        side_files = find_side_files(inputs)
        adapted = load_model(inputs)
        model = merge_on_text(adapted, texts, inputs.tokenizer) if texts else adapted.merge_and_unload(progressbar=True)
        save_model(model, inputs, side_files, folder)
    print(f"Wrote {arguments.out}")
    return 0
