"""The model families that the engine runs. Each file, named by its `model_type`, describes one decoder layer."""

from typing import Any

from hf_exq.engine.architectures import llama, mistral, qwen2, qwen3
from hf_exq.nn.stock import Unsupported

FAMILIES: dict[str, Any] = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}


def family_of(config: Any) -> Any:
    if config.model_type not in FAMILIES:
        raise Unsupported(f"only {', '.join(FAMILIES)} are fused, and this model is {config.model_type}")
    return FAMILIES[config.model_type]
