"""Let `pipeline(..., quantization_config=ExqConfig())` load its model with that config.

`pipeline` keeps keywords that it does not know for the task, and would load the model without the config. Programs bind
the function by name, often before they import hf_exq, so a wrapper of it would be missed. `load_model`, which it calls,
is wrapped instead, and takes the config from the keywords of that call.
"""

import functools
import inspect
from typing import Any

from transformers import pipelines

from hf_exq.nn.linear import has_quantized_layers
from hf_exq.patches.loading.routing import as_options, may_be_ours
from hf_exq.patching import Patcher

_KEY = "quantization_config"


def _take_options(keywords: dict[str, Any]) -> Any:
    return keywords.pop(_KEY) if as_options(keywords.get(_KEY)) else None


def _keywords_of_pipeline(name: str = "kwargs") -> dict[str, Any]:
    """Return the `**kwargs`, or another dictionary of keywords, of the innermost running call of `pipeline`."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(pipelines) and frame.f_code.co_name == "pipeline"):
        frame = frame.f_back
    return frame.f_locals.get(name, {}) if frame else {}


def share_gguf_keywords() -> dict[str, Any]:
    """Move a GGUF file and our config into `model_kwargs`, which reach the config and the tokenizer too."""
    own, shared = _keywords_of_pipeline(), _keywords_of_pipeline("model_kwargs")
    if not ((own | shared).get("gguf_file") and may_be_ours(own | shared)):
        return {}
    moved = {key: own.pop(key) for key in ("gguf_file", _KEY) if key in own and key not in shared}
    shared |= moved
    return moved


def install(patch: Patcher) -> None:
    stock_load, stock_init = pipelines.load_model, pipelines.Pipeline.__init__

    @functools.wraps(stock_load)
    def load_model(*args: Any, **kwargs: Any) -> Any:
        if options := _take_options(_keywords_of_pipeline()):
            if kwargs.get(_KEY) not in (None, options):
                raise ValueError(f"pipeline() got a {_KEY}, and another in model_kwargs. Pass only one.")
            kwargs[_KEY] = options
        return stock_load(*args, **kwargs)

    @functools.wraps(stock_init)
    def initialise(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if _take_options(kwargs) and not has_quantized_layers(model):
            raise ValueError(
                f"A pipeline cannot apply a {_KEY} to a model that is already loaded. "
                "Pass the model's name or folder, or give the config to from_pretrained."
            )
        stock_init(self, model, *args, **kwargs)

    patch(pipelines, "load_model", load_model)
    patch(pipelines.Pipeline, "__init__", initialise)
