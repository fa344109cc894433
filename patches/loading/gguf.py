"""Load GGUF files through our own reader.

transformers has its own way with `gguf_file=`, which expands most files, takes no other quantizer, and drops settings
that change the answer. So it is never shown the file: it gets our config, no name and an empty state dict, and our
loader then fills the model. The Auto classes and `pipeline` read the config first, so they are wrapped too.
"""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import pipelines as stock_pipelines
from transformers.models.auto import auto_factory
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_exq.config import ExqConfig
from hf_exq.formats.gguf.families import ABSENT_MODULES
from hf_exq.formats.gguf.tokenizer import read_generation_config
from hf_exq.loading.files.gguf import GgufRepository, find_gguf, has_only_gguf, names_gguf
from hf_exq.loading.files.repository import Repository
from hf_exq.loading.files.tensors import TensorReader
from hf_exq.loading.tables import is_table_key, mapping_tables
from hf_exq.log import warn_once
from hf_exq.patches.auto_classes import classes_that_load
from hf_exq.patches.loading import pipelines, routing
from hf_exq.patching import Patcher

# These say where the files are, or are about code, which a GGUF file has none of.
_OF_THE_SOURCE = (*routing.HUB_OPTIONS, "gguf_file", "trust_remote_code", "code_revision", "_commit_hash")
_NOT_SETTINGS = ("dtype", "torch_dtype", "quantization_config")  # A config has such attributes, but must not take them.
_OF_POSITIONS = ("rope_parameters", "query_pre_attn_scalar", "sliding_window", "layer_types")


def requested_gguf(name: Any, kwargs: Mapping[str, Any]) -> GgufRepository | None:
    """Open the GGUF file that a call of `from_pretrained` asks for, unless it is for transformers to read."""
    if not isinstance(name, str | os.PathLike):
        return None
    given, name = kwargs.get("quantization_config"), os.fspath(name)
    if given is not None and routing.as_options(given) is None:
        return None
    choice, options = kwargs.get("gguf_file"), routing.hub_options(kwargs)
    if choice:
        is_wanted = routing.may_be_ours(kwargs)
    elif routing.may_be_ours(kwargs):
        is_wanted = names_gguf(name, options) or ("gguf" in name.lower() and has_only_gguf(Repository(name, options)))
    else:  # Unasked, we take only the names that transformers cannot open at all.
        is_wanted = names_gguf(name, options) and not any(
            Path(name, options.get("subfolder") or "").glob("*config.json")
        )
    return find_gguf(name, os.fspath(choice) if choice else None, options) if is_wanted else None


def _configured(source: GgufRepository, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the file's config with the keywords that are its settings, and the other keywords."""
    config = source.config()
    rest = {key: value for key, value in kwargs.items() if key not in _OF_THE_SOURCE}
    rest |= {"name_or_path": source.name, "return_unused_kwargs": True}
    return type(config).from_dict(config.to_diff_dict(), **rest)


def _config_to_load(source: GgufRepository, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (given := kwargs.pop("config", None)) is None:
        held = {key: kwargs.pop(key) for key in _NOT_SETTINGS if key in kwargs}
        config, rest = _configured(source, kwargs)
        return config, rest | held
    if not isinstance(given, PreTrainedConfig):
        given = AutoConfig.from_pretrained(given, trust_remote_code=False, **routing.hub_options(kwargs))
    own = source.config()
    if names := [name for name in _OF_POSITIONS if getattr(given, name, None) != getattr(own, name, None)]:
        warn_once(
            f"the given config differs from {source.name} in {' and '.join(names)}. transformers' own reader loses "
            "such settings. Unless that is meant, leave out `config`, or call hf_exq.enable() before you read it."
        )
    return given, {key: value for key, value in kwargs.items() if key not in _OF_THE_SOURCE}


def _model_class(cls: Any, config: Any, name: str) -> Any:
    """Return `cls`, or the class that it stands for. An Auto class would look for the repository's code."""
    if cls is AutoModelForCausalLM and hasattr(config, ABSENT_MODULES):  # transformers has only the vision class.
        cls = AutoModelForImageTextToText
    if issubclass(cls, PreTrainedModel) and isinstance(config, cls.config_class or PreTrainedConfig):
        return cls
    if not issubclass(cls, PreTrainedModel) and type(config) in cls._model_mapping:
        return auto_factory._get_model_class(config, cls._model_mapping)
    raise ValueError(
        f"{name} holds a {config.model_type} language model, which {cls.__name__} cannot load. Vision towers are not "
        "read from GGUF. Use AutoModelForCausalLM."
    )


def _load(cls: Any, source: GgufRepository, args: Any, kwargs: dict[str, Any]) -> Any:
    # An Auto class that was given an adapter's folder has put its base's name in place of that.
    adapter = dict(kwargs.pop("adapter_kwargs", None) or {})
    config, kwargs = _config_to_load(source, kwargs)
    model_class = _model_class(cls, config, source.name)
    checkpoint, state = source.checkpoint, {}
    if checkpoint.settings and kwargs.get("quantization_config") is None:
        kwargs["quantization_config"] = ExqConfig()
    if kwargs.get("quantization_config") is None:  # A dense file is quantized only on request.
        with TensorReader(checkpoint) as reader:
            state = {key: reader.read(key) for key in checkpoint.index if not is_table_key(key)}
    kwargs["generation_config"] = kwargs.get("generation_config") or read_generation_config(source.file)
    token = routing.current_gguf.set(checkpoint)
    try:
        with mapping_tables(checkpoint):
            loaded = model_class.from_pretrained(None, *args, config=config, state_dict=state, **kwargs)
    finally:
        routing.current_gguf.reset(token)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = source.name
    if path := adapter.pop("_adapter_model_path", None):
        model.load_adapter(path, kwargs.get("adapter_name", "default"), adapter_kwargs=adapter)
    return loaded


def _adapters_base(name: Any, kwargs: Mapping[str, Any]) -> GgufRepository | None:
    """Open the GGUF base of a local adapter. Only the Auto classes put a base's name in place of its adapter's."""
    if not name or not os.path.isfile(settings := Path(name, ADAPTER_CONFIG_NAME)) or Path(name, CONFIG_NAME).exists():
        return None
    try:
        base = json.loads(settings.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, TypeError, KeyError):  # The adapter's own load names the damage.
        return None
    return requested_gguf(base, kwargs)


def _reading_gguf(stock: Callable[..., Any]) -> Any:
    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        if source := requested_gguf(pretrained_model_name_or_path, kwargs):
            return _load(cls, source, args, kwargs)
        if issubclass(cls, PreTrainedModel) and (source := _adapters_base(pretrained_model_name_or_path, kwargs)):
            adapter = (kwargs.get("adapter_kwargs") or {}) | {"_adapter_model_path": pretrained_model_name_or_path}
            return _load(cls, source, args, kwargs | {"adapter_kwargs": adapter})
        return stock(cls, pretrained_model_name_or_path, *args, **kwargs)

    return classmethod(from_pretrained)


def _finding_nothing_in_gguf(stock: Callable[..., Any]) -> Any:
    """`pipeline` first looks for files in the model's folder, and would take a file's name for a malformed Hub id."""

    @functools.wraps(stock)
    def find(*args: Any, **kwargs: Any) -> Any:
        is_file = args and not os.path.isdir(name := str(args[0])) and names_gguf(name, {})
        return None if is_file else stock(*args, **kwargs)

    return find


def install(patch: Patcher) -> None:
    patch.needs(auto_factory, "_get_model_class")
    stock = AutoConfig.from_pretrained.__func__

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        if kwargs.get("_from_pipeline"):
            kwargs |= pipelines.share_gguf_keywords()
        if not (source := requested_gguf(pretrained_model_name_or_path, kwargs)):
            return stock(cls, pretrained_model_name_or_path, **kwargs)
        config, rest = _configured(source, {key: value for key, value in kwargs.items() if value != "auto"})
        rest |= {key: value for key, value in kwargs.items() if value == "auto"}
        return (config, rest) if kwargs.get("return_unused_kwargs") else config

    for name in {"find_adapter_config_file", "cached_file"} & vars(stock_pipelines).keys():
        patch(stock_pipelines, name, _finding_nothing_in_gguf(getattr(stock_pipelines, name)))
    patch(AutoConfig, "from_pretrained", classmethod(from_pretrained))
    for owner in classes_that_load():
        if not owner.__name__.startswith("AutoPeft"):  # Those are given an adapter, and call the others for its base.
            patch(owner, "from_pretrained", _reading_gguf(owner.from_pretrained.__func__))
