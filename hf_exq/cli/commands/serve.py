"""Serve a model and its adapters through OpenAI's API."""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import socket
from functools import partial
from pathlib import Path

from hf_exq.cli.imports import uncollected
from hf_exq.cli.options import add_draft, add_model, add_tool_format, positive
from hf_exq.disk.scratch import scratch_folder
from hf_exq.log import warn_once
from hf_exq.scheduler.jobs import CPU_BATCH_SIZE, GPU_BATCH_SIZE, SchedulerLimits
from hf_exq.serve.api.access import ANY, Access, host_name, is_loopback
from hf_exq.serve.process.launch import model_process
from hf_exq.serve.protocol.limits import STALL_SECONDS

PACKAGES = ("fastapi", "prometheus_client", "uvicorn")  # the packages of the [serve] extra
KEY_VARIABLE = "HF_EXQ_API_KEY"
MAX_BATCH_SIZE = 512  # the largest batch that runs as a CUDA graph


def _number(lowest: int, highest: int, text: str) -> int:
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise argparse.ArgumentTypeError(f"expected a number from {lowest} to {highest}, not {text!r}")
    return int(text)


def _gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return math.ceil(float(text) * 2**30)
    raise argparse.ArgumentTypeError(f"expected a number of GiB, such as 8 or 0.5, not {text!r}")


def _folder(text: str) -> Path:
    if not os.path.isdir(path := os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"there is no folder {text!r}")
    return Path(os.path.realpath(path))


def _allowed_host(text: str) -> str:
    if name := ANY if text == ANY else host_name(text):
        return name
    raise argparse.ArgumentTypeError(f"expected a host's name, such as llm.example.com, not {text!r}")


def _allowed_origin(text: str) -> str:
    """Normalizes an origin to the form that browsers send."""
    origin = text.lower().removesuffix("/")
    if origin != ANY and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise argparse.ArgumentTypeError(f"expected an origin, such as https://chat.example.com, not {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add, port, batch_size = parser.add_argument, partial(_number, 0, 65535), partial(_number, 1, MAX_BATCH_SIZE)
    add(
        "--adapter", action="append", default=[], metavar="[NAME=]PATH",
        help="a PEFT adapter's Hub id or folder: for requests whose model is NAME, or else for MODEL; may be repeated",
    )  # fmt: skip
    add(
        "--adapter-dir", type=_folder, metavar="DIR",
        help="serve each subfolder's LoRA by its name; it is loaded when asked for, and again if it changes",
    )  # fmt: skip
    add("--served-model-name", metavar="NAME", help="what requests call MODEL; default: MODEL, as it was typed")
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=port, default=8000, help="0 takes any free one; default: %(default)s")
    add(
        "--api-key", action="append", metavar="KEY",
        help=f"a key that requests must have; may be repeated; default: those in ${KEY_VARIABLE}, with commas between",
    )  # fmt: skip
    add("--no-api-key", action="store_true", help="let anyone in, even on an address other than loopback")
    add(
        "--allow-host", action="append", default=[], type=_allowed_host, metavar="NAME",
        help="a name by which a proxy on this machine calls the server; may be repeated",
    )  # fmt: skip
    add(
        "--allow-origin", action="append", default=[], type=_allowed_origin, metavar="ORIGIN",
        help="an origin whose pages may call the server, such as http://localhost:3000; may be repeated",
    )  # fmt: skip
    add("--kv-bits", type=int, choices=(16, 8, 4), default=16, help="bits of the KV cache; default: %(default)s")
    add(
        "--kv-memory", type=_gibibytes, metavar="GIB",
        help="the KV cache's limit; default: most of a GPU's free memory, or a quarter of the free RAM",
    )  # fmt: skip
    add(
        "--max-batch-size", type=batch_size, default=0, metavar="N",
        help=f"sequences at once; default: {GPU_BATCH_SIZE} on a GPU, and {CPU_BATCH_SIZE} on a CPU",
    )  # fmt: skip
    add(
        "--no-speculate", dest="speculate", action="store_false",
        help="never draft tokens with the checkpoint's prediction layer or from a request's own text",
    )  # fmt: skip
    add(
        "--stall-timeout", type=positive, default=STALL_SECONDS, metavar="SECONDS",
        help="the time without progress after which /health fails; default: %(default)s",
    )  # fmt: skip
    add_draft(parser)
    add_tool_format(parser)


def _keys(arguments: argparse.Namespace) -> list[str]:
    in_environment = os.environ[KEY_VARIABLE].split(",") if KEY_VARIABLE in os.environ else []
    keys = [key.strip() for key in arguments.api_key or in_environment]
    if not all(keys):
        raise ValueError(f"An API key is empty. Give one, or leave out --api-key and unset {KEY_VARIABLE}.")
    if keys and arguments.no_api_key:
        raise ValueError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLE}. Leave one out.")
    return keys


def _listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Cannot listen: {error.strerror}. Choose another --port or --host.") from None
    # Each token must go out at once, and asyncio sets TCP_NODELAY only on sockets that it creates.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if not is_loopback(address := listener.getsockname()[0]):
        if not may_be_public:
            listener.close()
            raise ValueError(
                f"Anyone who can reach {address} could use the server. Give it a key with --api-key or {KEY_VARIABLE}, "
                "or add --no-api-key if that is what you want."
            )
        warn_once(f"the server has no encryption, so anyone on the way to {address} can read requests and their keys.")
    return listener


def run(arguments: argparse.Namespace) -> int:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        command = f"pip install {' '.join(missing)}"
        raise RuntimeError(f"Serving needs hf-exq's [serve] extra. To add what is missing: {command}")
    own_names = [arguments.host.lower(), socket.gethostname().lower()]
    access = Access(_keys(arguments), [*own_names, *arguments.allow_host], arguments.allow_origin)
    with (
        # The port is bound first, so that a taken port is reported before the model loads.
        _listen(arguments.host, arguments.port, bool(access.keys) or arguments.no_api_key) as listener,
        scratch_folder() as scratch,  # The model's process gets killed, so this one removes its offloaded layers.
        model_process() as pipe,
    ):
        with uncollected():
            from hf_exq.cli import served
            from hf_exq.cli.inputs import read_draft, read_inputs
            from hf_exq.serve.process.worker import Setup

        name, (bare, named) = arguments.served_model_name or arguments.model, served.split_adapters(arguments.adapter)
        inputs = read_inputs(arguments.model, bare, arguments.dtype, generating=True)
        inputs.check_generates("serve", decoder_only=True)
        served.check_adapters(name, inputs.adapter, named, folder := arguments.adapter_dir)
        draft = read_draft(arguments.draft, inputs)
        load = partial(served.load_served, inputs, named, draft, arguments.speculate, offload_folder=str(scratch))
        limits = SchedulerLimits(arguments.max_batch_size, kv_bytes=arguments.kv_memory, kv_bits=arguments.kv_bits)
        with contextlib.suppress(OSError):  # The model's process has ended, which `serve` reports.
            pipe.send(
                Setup(load, inputs.tokenizer, limits, served.adapter_names(inputs, name, named, folder), bool(folder))
            )

        from hf_exq.serve.server import serve

        catalog = served.build_catalog(inputs, name, named, folder, arguments.tool_format)
        serve(catalog, pipe, listener, access, arguments.stall_timeout)
    return 0
