"""Quantize a dense model and save it as GPTQ, with its tokenizer."""

import argparse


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
    from hf_exq.cli.convert import convert

    convert(arguments)
    return 0
