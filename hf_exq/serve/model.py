"""The model behind the server, in whichever process transformers runs it."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch

DEFAULT_TOKENS = 1024  # the server's own, which transformers 5.17 forgets when a request has a generation_config


def load_for_serving(load: Callable[..., Any], room_after: Callable[[int], int], **placement: Any) -> Any:
    """`room_after` gives the most tokens that can follow a prompt of some length, or refuses that prompt."""
    model = load(**placement)
    model.generation_config.num_beams = 1  # beams cannot stream
    stock, busy = model.generate, threading.Lock()
    # transformers 5.17 leaves its thread running after Ctrl-C, and Python aborts if it exits while that is in torch.
    atexit.register(lambda: busy.locked() and os._exit(128 + signal.SIGINT))

    def generate_within_context(input_ids: torch.Tensor, **options: Any) -> Any:
        """Past its context a model writes nonsense or, if it has a table of positions, takes the GPU down."""
        room = room_after(input_ids.shape[1])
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
