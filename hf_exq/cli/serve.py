"""Serve one model through transformers' OpenAI-compatible server."""

import argparse
import importlib.util
import ipaddress
import socket
from functools import partial

from hf_exq.cli.options import add_dtype
from hf_exq.log import warn_once
from hf_exq.patches import groups

PACKAGES = ("fastapi", "openai", "uvicorn")  # the [serve] extra


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder; a dense model is quantized as it loads")
    parser.add_argument("--adapter", help="a PEFT adapter: a Hub id or a folder")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any free one; default: %(default)s")
    add_dtype(parser)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Cannot listen: {error.strerror}. Choose another --port or --host.") from None
    # Each token goes out at once. asyncio sees to that only on sockets of its own making.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if not ipaddress.ip_address(address := listener.getsockname()[0]).is_loopback:
        warn_once(f"the server has no authentication or encryption, and anyone who can reach {address} can use it.")
    return listener


def run(arguments: argparse.Namespace) -> int:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise RuntimeError(
            f"Serving needs hf-exq's [serve] extra. To add what is missing: pip install {' '.join(missing)}"
        )
    with _listen(arguments.host, arguments.port) as listener:  # first, so that a taken port wastes no load
        groups.require("serving")
        from hf_exq.cli.inputs import read_inputs
        from hf_exq.cli.loading import load_model
        from hf_exq.corpus.tokens import taking_plain_turns
        from hf_exq.serve.server import serve

        inputs = read_inputs(arguments.model, arguments.adapter, arguments.dtype, generating=True)
        inputs.check_generates("serve", decoder_only=True)
        serve(
            inputs.name, taking_plain_turns(inputs.tokenizer), partial(load_model, inputs), inputs.room_after, listener
        )
    return 0
