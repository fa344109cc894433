"""Runs transformers' server on a socket and a model of ours."""

import asyncio
import functools
import logging
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from hf_exq.patches.serving import Source, run_server
from hf_exq.scratch import scratch_folder
from hf_exq.serve.model import load_for_serving
from hf_exq.serve.routes import restrict

GRACE_SECONDS = 3  # for the answers under way when the server is told to stop


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn says how many answers it cut off as it stopped, and then gives a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(
    name: str, tokenizer: Any, load: Callable[..., Any], room_after: Callable[[int], int], listener: socket.socket
) -> None:
    """The two functions are those of `load_for_serving`. They must pickle, as the model may get its own process."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            restrict(self.config.app, name)
            self.config.timeout_graceful_shutdown = GRACE_SECONDS
            logging.getLogger("uvicorn.error").addFilter(_is_news)
            await super().startup([listener])
            host, port = listener.getsockname()[:2]
            print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

    # The model's process is ended abruptly, so this one removes any layers that went to disk.
    with scratch_folder() as scratch:
        prepare = functools.partial(load_for_serving, load, room_after, offload_folder=str(scratch))
        run_server(Source(name, tokenizer, prepare), Server)
