"""Merge a LoRA adapter into a model's 4-bit weights, and save the result as GPTQ, with its tokenizer."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a Hub id or a folder; a dense model is quantized as it loads")
    parser.add_argument("adapter", metavar="ADAPTER", help="a PEFT adapter: a Hub id or a folder")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--calibration", metavar="FILE", help="UTF-8 text like the adapter's, with which less is lost")


def run(arguments: argparse.Namespace) -> int:
    from peft import PeftType

    from hf_exq.calibration.merging import merge_on_text
    from hf_exq.calibration.texts import check_texts
    from hf_exq.cli.inputs import read_adapter_config, read_context_length, read_text, read_tokenizer
    from hf_exq.cli.loading import load_model
    from hf_exq.cli.output import staged_folder

    base, adapter, out, calibration = arguments.base, arguments.adapter, arguments.out, arguments.calibration
    # All that can be refused without the weights comes before they are read.
    if (kind := read_adapter_config(adapter).peft_type) != PeftType.LORA:
        raise ValueError(f"{adapter} is of the kind {PeftType(kind).value}, and only a LoRA can be merged.")
    read_context_length(base)
    tokenizer = read_tokenizer(base, adapter)
    texts = None if calibration is None else [read_text(calibration)]
    if texts:
        check_texts(texts)

    with staged_folder(out) as folder:
        adapted = load_model(base, adapter)
        model = merge_on_text(adapted, texts, tokenizer) if texts else adapted.merge_and_unload(progressbar=True)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Wrote {out}")
    return 0
