"""Stream a model's answer to a prompt, then report speed and memory."""

import argparse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder; a dense model is quantized as it loads")
    parser.add_argument("prompt", metavar="PROMPT", help="goes through the chat template, if the model has one")
    parser.add_argument("--adapter", help="a PEFT adapter: a Hub id or a folder")
    parser.add_argument("--max-new-tokens", type=_positive, default=256, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    from hf_exq.cli.answer import answer

    answer(arguments.model, arguments.prompt, arguments.adapter, arguments.max_new_tokens)
    return 0
