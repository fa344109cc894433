"""A drop-in 4-bit backend for Hugging Face transformers."""

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

if not os.path.isdir(os.path.join(__path__[0], "patches")):  # Without symlinks, it is beside the package.
    __path__.append(os.path.dirname(__path__[0]))

from hf_exq import patching as _patching
from hf_exq.patches import first_use as _first_use

if TYPE_CHECKING:
    from hf_exq.config import ExqConfig
    from hf_exq.engine.runtime.state import release_memory
    from hf_exq.nn.kv_cache import QuantizedKVCache
    from hf_exq.nn.linear import QuantLinear

__all__ = ["ExqConfig", "QuantLinear", "QuantizedKVCache", "enable", "release_memory"]

_HOMES = {
    "ExqConfig": "config",
    "QuantLinear": "nn.linear",
    "QuantizedKVCache": "nn.kv_cache",
    "release_memory": "engine.runtime.state",
}
_PATCHES = {"QuantLinear": _patching.FOR_LAYERS, "QuantizedKVCache": ("generation",)}
_importing = threading.RLock()  # transformers cannot be imported by two threads at once.

_first_use.wait_for_first_use()


def enable() -> None:
    """Make `from_pretrained` load other tools' quantized checkpoints with hf-exq, without a `quantization_config`."""
    _first_use.install_patches()
    _patching.require("loading")
    from hf_exq.patches.loading import routing

    routing.takes_quantized_checkpoints = True


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command starts at once and `doctor` runs even if torch is broken."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_exq' has no attribute {name!r}")
    with _importing:
        if name == "ExqConfig":
            _first_use.install_patches()
        _patching.prepare(*_PATCHES.get(name, ()))
        try:
            return getattr(importlib.import_module(f"hf_exq.{_HOMES[name]}"), name)
        except (AttributeError, ImportError) as error:  # `from hf_exq import` would hide an AttributeError's cause.
            raise ImportError(f"hf_exq.{name} does not fit the installed {_patching.versions()}: {error}") from error


def __dir__() -> list[str]:
    return [*globals(), *__all__]
