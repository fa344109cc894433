"""A drop-in 4-bit backend for Hugging Face transformers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_exq.engine.workspace import release_memory
    from hf_exq.integration.config import ExqConfig
    from hf_exq.nn.kv_cache import QuantizedKVCache
    from hf_exq.nn.linear import QuantLinear
    from hf_exq.patches.loading.routing import enable

__all__ = ["ExqConfig", "QuantLinear", "QuantizedKVCache", "enable", "release_memory"]

_HOMES = {
    "ExqConfig": "integration.config",
    "QuantLinear": "nn.linear",
    "QuantizedKVCache": "nn.kv_cache",
    "enable": "patches.loading.routing",
    "release_memory": "engine.workspace",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command starts at once and `doctor` runs even if torch is broken."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_exq' has no attribute {name!r}")
    importlib.import_module("hf_exq.patches")
    return getattr(importlib.import_module(f"hf_exq.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
