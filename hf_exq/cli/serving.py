"""The work of `hf-exq serve`."""

import asyncio
import functools
import logging
import socket
import tempfile

import uvicorn

from hf_exq.cli.endpoints import restrict
from hf_exq.cli.inputs import read_adapter_config, read_context_length, read_tokenizer
from hf_exq.cli.served_model import load_for_serving
from hf_exq.patches.serving import Source, run_server

GRACE_SECONDS = 3  # for the answers under way when the server is told to stop


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn says how many answers it cut off as it stopped, and then gives a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(name: str, adapter: str | None, listener: socket.socket) -> None:
    # All that can be refused without the weights comes before they are read.
    context = read_context_length(name)
    if adapter is not None:
        read_adapter_config(adapter)
    tokenizer = read_tokenizer(name, adapter)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            restrict(self.config.app, name)
            self.config.timeout_graceful_shutdown = GRACE_SECONDS
            logging.getLogger("uvicorn.error").addFilter(_is_news)
            await super().startup([listener])
            host, port = listener.getsockname()[:2]
            print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

    # The model's process is ended abruptly, so this one removes any layers that went to disk.
    with tempfile.TemporaryDirectory(prefix="hf-exq-") as scratch:
        load = functools.partial(load_for_serving, name, adapter, context, offload_folder=scratch)
        run_server(Source(name, tokenizer, load), Server)
