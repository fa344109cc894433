"""Wrap `from_pretrained`, to record the keywords that a quantizer is not shown, and to look for side files.

transformers chooses a quantizer from config.json alone, so it would give random layers to a checkpoint whose settings
are only in a side file. After `enable()`, such a checkpoint gets an `ExqConfig`.
"""

import functools
from typing import Any

from transformers import PreTrainedModel

from hf_exq.config import ExqConfig
from hf_exq.loading.files.repository import Repository
from hf_exq.patches.loading import routing
from hf_exq.patching import Patcher
from hf_exq.plugin.quantizer import LoadKeywords


def _is_undecided(name: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call names a repository, and says nothing of quantization."""
    if name is None or kwargs.get("gguf_file"):
        return False
    return kwargs.get("quantization_config") is None and not hasattr(kwargs.get("config"), "quantization_config")


def install(patch: Patcher) -> None:
    stock = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if routing.takes_quantized_checkpoints and _is_undecided(name, kwargs):
            repository = Repository(str(name), routing.hub_options(kwargs))
            if repository.has_only_side_settings():
                kwargs["quantization_config"] = ExqConfig()
        keywords = LoadKeywords(
            leaves_dtype_open=(kwargs.get("dtype") or kwargs.get("torch_dtype")) in (None, "auto"),
            ignore_mismatched_sizes=bool(kwargs.get("ignore_mismatched_sizes")),
            max_memory=kwargs.get("max_memory"),
        )
        token = routing.current_keywords.set(keywords)
        try:
            return stock(cls, name, *args, **kwargs)
        finally:
            routing.current_keywords.reset(token)

    patch(PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
