"""Choose our quantizer for checkpoints that name another method.

transformers refuses a `quantization_config` of one class for a checkpoint of another, and "gptq" and "awq" cannot be
registered twice. So `get_hf_quantizer` is wrapped: it sees a config with the checkpoint's settings taken out.
"""

import copy
import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from transformers import modeling_utils

from hf_exq.config import METHOD, ExqConfig
from hf_exq.formats.provenance import MARK, PRODUCER, is_our_save
from hf_exq.formats.readers.registry import is_readable_method
from hf_exq.formats.repository import CONFIG_KEYS
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.parallel.sharding import check_parallelism
from hf_exq.patching import Patcher, require
from hf_exq.plugin.quantizer import ExqQuantizer, LoadKeywords

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class LoadCall(NamedTuple):
    quantizer: ExqQuantizer
    embedded_settings: object | None


current_keywords: ContextVar[LoadKeywords | None] = ContextVar("current_keywords", default=None)
current_load: ContextVar[LoadCall | None] = ContextVar("current_load", default=None)
current_gguf: ContextVar[Checkpoint | None] = ContextVar("current_gguf", default=None)
takes_quantized_checkpoints = False  # set by `enable()`; without it, only our own saves load by themselves


def hub_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `from_pretrained` that say where to find the files."""
    return {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}


def as_options(value: object) -> ExqConfig | None:
    if isinstance(value, Mapping) and value.get("quant_method") == METHOD:
        return ExqConfig.from_dict(dict(value))
    return value if isinstance(value, ExqConfig) else None


def _is_taken_unasked(settings: object, *configs: Any) -> bool:
    """Whether we load these settings without an ExqConfig. A config object is the user's choice of another backend."""
    if not isinstance(settings, Mapping):
        return False
    is_marked = any(getattr(config, MARK, None) == PRODUCER for config in configs)
    return (takes_quantized_checkpoints or is_marked or is_our_save(settings)) and is_readable_method(settings)


def may_be_ours(kwargs: Mapping[str, Any]) -> bool:
    """Whether hf-exq may load the model, judging only by the keywords of `from_pretrained`."""
    config = kwargs.get("config")
    given = kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    return takes_quantized_checkpoints or as_options(given) is not None or _is_taken_unasked(given, config)


def install(patch: Patcher) -> None:
    stock = modeling_utils.get_hf_quantizer

    @functools.wraps(stock)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        current_load.set(None)
        sections = (config, config.get_text_config(decoder=True))
        embedded: Any = next(filter(None, (getattr(each, key, None) for each in sections for key in CONFIG_KEYS)), None)
        options = as_options(embedded if quantization_config is None else quantization_config)
        if as_options(embedded):  # pipeline() writes the options over the checkpoint's settings.
            embedded = None
        elif quantization_config is None and not kwargs.get("gguf_file") and _is_taken_unasked(embedded, *sections):
            options = ExqConfig()
        if options is None:
            return stock(config, quantization_config, *args, **kwargs)

        if kwargs.get("gguf_file"):
            require("loading.gguf")
            raise ValueError(f"ExqConfig needs the folder or Hub id that holds {kwargs['gguf_file']}. Pass it first.")
        check_parallelism(distributed := getattr(config, "distributed_config", None))
        if (getattr(distributed, "tp_size", None) or 1) > 1:
            require("tensor_parallel")
        for section in sections:
            for key in CONFIG_KEYS:
                vars(section).pop(key, None)
        options = copy.deepcopy(options)
        options._saved_as = None
        quantizer, config, device_map = stock(config, options, *args, **kwargs)
        quantizer.config, quantizer.keywords = config, current_keywords.get() or LoadKeywords()
        current_load.set(LoadCall(quantizer, embedded.to_dict() if hasattr(embedded, "to_dict") else embedded))
        return quantizer, config, device_map

    patch(modeling_utils, "get_hf_quantizer", get_hf_quantizer)
