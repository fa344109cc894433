"""Merge a LoRA adapter into a model's 4-bit weights, and save the result as GPTQ, with its tokenizer."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="a Hub id or a folder; a dense model is quantized as it loads")
    parser.add_argument("adapter", metavar="ADAPTER", help="a PEFT adapter: a Hub id or a folder")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--calibration", metavar="FILE", help="UTF-8 text like the adapter's, with which less is lost")


def run(arguments: argparse.Namespace) -> int:
    from hf_exq.cli.merging import write_merged

    write_merged(arguments.base, arguments.adapter, arguments.out, arguments.calibration)
    return 0
