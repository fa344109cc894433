"""Run `transformers serve` on a model that we load.

`Serve` takes no quantization config but bitsandbytes', no adapter and no socket, and starts its app as soon as it has
built it. So while it runs, two classes that it looks up are replaced: its loader and uvicorn's server.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.utils.logging import tqdm

from hf_exq.patches.groups import Patcher

LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"  # one class in 5.17
_Stock: Any = getattr(model_manager, LOADER)


class Source(NamedTuple):
    """It must pickle: transformers 5.27 sends the loader to a process of the model's own."""

    name: str
    tokenizer: Any
    load_model: Callable[[], Any]


class SourceLoader(_Stock):
    """Whatever name it is asked for, it gives the source's model."""

    source: Source

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.source = SourceLoader.source  # on the instance, to be pickled with it
        super().__init__(*args, **kwargs)

    def load_processor(self, *args: Any, **kwargs: Any) -> Any:
        return self.source.tokenizer

    _load_processor = load_processor  # its name in 5.17

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, reported as leaked when this process is stopped
        try:
            return self.source.load_model()
        except Exception:
            model_manager.logger.disabled = not sys.flags.dev_mode  # the command reports it, without a traceback
            raise


def run_server(source: Source, server_class: type) -> None:
    """Returns once the server has stopped. `server_class` stands in for `uvicorn.Server`."""
    with (
        mock.patch.object(SourceLoader, "source", source, create=True),
        mock.patch.object(model_manager, LOADER, SourceLoader),
        mock.patch("uvicorn.Server", server_class),
    ):
        Serve(force_model=source.name)


def install(patch: Patcher) -> None:
    """Sets nothing, as `run_server` does that. If these were renamed, upstream would load a model of its own."""
    patch.needs(_Stock, "_load_model", "load_processor" if LOADER == "ModelLoader" else "_load_processor")
