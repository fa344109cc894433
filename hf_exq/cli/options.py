"""The arguments that several commands share."""

import argparse

from hf_exq.serve.text.formats import FORMATS

_DTYPES = ("auto", "float16", "bfloat16", "float32")
_SHORT_NAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", type=lambda name: _SHORT_NAMES.get(name, name), choices=_DTYPES, default="auto",
        help="the type of activations and dense weights; auto takes the checkpoint's, if the device runs it",
    )  # fmt: skip


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    meaning = (
        "a Hub id or a folder, of a model or an adapter; a GGUF file; or ID:TYPE, such as owner/name-GGUF:Q4_K_M. "
        "A dense model is quantized as it loads"
    )
    parser.add_argument("model", metavar="MODEL", help=meaning)


def add_draft(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--draft", metavar="MODEL", help="a much smaller model with the same tokens, to draft them")


def add_tool_format(parser: argparse.ArgumentParser) -> None:
    meaning = "how the model writes tool calls; default: as its response template or its chat template shows"
    parser.add_argument("--tool-format", choices=FORMATS, help=meaning)


def add_answering(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", help="an adapter: a Hub id, a folder or a GGUF file")
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help="default: what the context has room for")
    add_draft(parser)
    add_tool_format(parser)


def add_column(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--column", metavar="NAME", help="the column of a .jsonl or .csv; default: text or messages")
