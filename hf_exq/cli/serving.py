"""The work of `hf-exq serve`."""

import asyncio
import atexit
import functools
import logging
import os
import signal
import socket
import threading
from typing import Any

import torch
import uvicorn

from hf_exq.cli.endpoints import restrict
from hf_exq.cli.inputs import check_prompt_length, read_adapter_config, read_context_length, read_tokenizer
from hf_exq.cli.loading import load_model
from hf_exq.patches.serving import Source, run_server

DEFAULT_TOKENS = 1024  # the server's own, which transformers 5.17 forgets when a request has a generation_config
GRACE_SECONDS = 3  # for the answers under way when the server is told to stop


def load_for_serving(name: str, adapter: str | None, context: int) -> Any:
    model = load_model(name, adapter)
    model.generation_config.num_beams = 1  # beams cannot stream
    stock, busy = model.generate, threading.Lock()
    # transformers 5.17 leaves its thread running after Ctrl-C, and Python aborts if it exits while that is in torch.
    atexit.register(lambda: busy.locked() and os._exit(128 + signal.SIGINT))

    def generate_within_context(input_ids: torch.Tensor, **options: Any) -> Any:
        """Past its context a model writes nonsense or, if it has a table of positions, takes the GPU down."""
        check_prompt_length(input_ids.shape[1], context)
        room = context - input_ids.shape[1]
        settings = vars(options["generation_config"]) if "generation_config" in options else options
        asked = settings.get("max_new_tokens")
        settings["max_new_tokens"] = min(DEFAULT_TOKENS if asked is None else asked, room)
        with busy:
            return stock(input_ids=input_ids, **options)

    model.generate = generate_within_context
    # A missing compiler then shows at the start, and no request waits for the kernels to build.
    prompt = torch.ones(1, 1, dtype=torch.long, device=model.device)
    model.generate(prompt, attention_mask=prompt, min_new_tokens=2, max_new_tokens=2)
    return model


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn says how many answers it cut off as it stopped, and then gives a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def serve(name: str, adapter: str | None, listener: socket.socket) -> None:
    # All that can be refused without the weights comes before they are read.
    context = read_context_length(name)
    if adapter is not None:
        read_adapter_config(adapter)
    source = Source(name, read_tokenizer(name, adapter), functools.partial(load_for_serving, name, adapter, context))

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            restrict(self.config.app, name)
            self.config.timeout_graceful_shutdown = GRACE_SECONDS
            logging.getLogger("uvicorn.error").addFilter(_is_news)
            await super().startup([listener])
            host, port = listener.getsockname()[:2]
            print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)

    run_server(source, Server)
