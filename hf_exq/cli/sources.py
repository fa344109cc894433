"""Resolves a name on the command line to a model or an adapter, in a folder, a GGUF file or on the Hub."""

import os
from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from hf_exq.formats.gguf.adapters import FILE_NAME, is_adapter
from hf_exq.formats.repository import is_weight_file
from hf_exq.loading.files.gguf import GgufRepository, find_gguf, has_only_gguf, names_gguf
from hf_exq.loading.files.repository import Repository
from hf_exq.patches.adapters.gguf.loading import outline_config
from hf_exq.patches.adapters.gguf.sources import find_gguf_adapter
from hf_exq.patches.adapters.loading import files

ADAPTER_WEIGHTS = (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)


def _check_name(name: str) -> None:
    # transformers would report these as malformed Hub ids.
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file, and not a GGUF model. Name the folder that holds it.")
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1):
        raise ValueError(f"There is no folder {name}.")


def _check_rope(name: str, stored: dict[str, Any], config: Any) -> None:
    """Refuses a rope_scaling, as model cards say to add, that makes transformers drop the saved rope_parameters."""
    stored, used = stored.get("text_config") or stored, getattr(config.get_text_config(), "rope_parameters", None)
    if not (stored.get("rope_scaling") and isinstance(saved := stored.get("rope_parameters"), dict) and used):
        return
    for key in ("rope_theta", "partial_rotary_factor", "mrope_section"):
        if key in saved and key not in stored["rope_scaling"] and saved[key] != used.get(key):
            raise ValueError(
                f"{name}: rope_scaling in config.json hides rope_parameters, so its {key} of {saved[key]} would be "
                "lost. Move the settings of rope_scaling into rope_parameters."
            )


def open_model(name: str, revision: str | None = None, headers_in: Path | None = None) -> Repository:
    """Returns the repository that a name stands for. A GGUF file is downloaded, as `find_gguf` says."""
    model = Repository(name, {"revision": revision} if revision else {})
    if not names_gguf(name, {}):
        _check_name(name)
        # A repository of GGUF files can have a config.json too, but its name then says what it is.
        may_be_gguf = "gguf" in name.lower() or not (model.fetch(CONFIG_NAME) or model.fetch(ADAPTER_CONFIG_NAME))
        if not (may_be_gguf and has_only_gguf(model)):
            return model
    return find_gguf(name, None, model.hub_options, headers_in)


def read_config(model: Repository) -> Any:
    if isinstance(model, GgufRepository):
        return model.config()
    name = model.name
    _check_name(name)
    if os.path.isdir(name) and model.fetch(CONFIG_NAME) is None:
        raise ValueError(f"{name} has no {CONFIG_NAME}. Name the folder that the model was saved to.")
    stored = PreTrainedConfig.get_config_dict(name, **model.options)[0]
    if not isinstance(settings := stored.get("quantization_config"), dict | None):  # transformers' error is unclear.
        raise ValueError(f"{name}: quantization_config in config.json must be an object, not {settings!r}. Correct it.")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **model.options)
    _check_rope(name, stored, config)
    return config


def adapter_weights(adapter: str) -> Path:
    """Returns the adapter's weight file. After `read_adapter_config`, the config is in the same folder, or in it."""
    if in_gguf := find_gguf_adapter(adapter, {}):
        return in_gguf.file.path
    if (path := next(filter(None, map(Repository(adapter, {}).fetch, ADAPTER_WEIGHTS)), None)) is None:
        raise ValueError(f"{adapter} has no {' or '.join(ADAPTER_WEIGHTS)}.")
    return path


def read_adapter_config(adapter: str) -> Any:
    if in_gguf := find_gguf_adapter(adapter, {}):
        return outline_config(in_gguf)
    _check_name(adapter)
    if (path := Repository(adapter, {}).fetch(ADAPTER_CONFIG_NAME)) is None:
        raise ValueError(f"{adapter} has no {ADAPTER_CONFIG_NAME}. Name the folder that the adapter was saved to.")
    config = files.read_config(path)
    files.AdapterFiles(adapter_weights(adapter).parent, {}).check(has_config=False)
    return config


def _is_adapter(source: Repository) -> bool:
    """Tells an adapter from a model. As in transformers, a folder with both is a model, and a Hub repository is not."""
    name = source.name
    if isinstance(source, GgufRepository):
        return is_adapter(source.file)
    has_model = os.path.isfile(os.path.join(name, CONFIG_NAME)) and any(map(is_weight_file, os.listdir(name)))
    return not has_model and (source.fetch(ADAPTER_CONFIG_NAME) is not None or Path(name, FILE_NAME).is_file())


def find_model(
    name: str, adapter: str | None = None, headers_in: Path | None = None
) -> tuple[Repository, Any, str | None]:
    """Returns the model's repository, its config and the adapter. If `name` is an adapter, the model is its base."""
    if not _is_adapter(model := open_model(name, None, headers_in)):
        return model, read_config(model), adapter
    if adapter is not None:
        raise ValueError(f"{name} is an adapter, so it cannot be the base of {adapter}. Name a model in its place.")
    settings = read_adapter_config(name)
    base, revision = settings.base_model_name_or_path, settings.revision
    remedy = f"Correct base_model_name_or_path in its {ADAPTER_CONFIG_NAME}, or name both the base and the adapter."
    if isinstance(model, GgufRepository):
        remedy = "Name both the base and the adapter."
    if not base or not isinstance(base, str):
        raise ValueError(f"The adapter {name} names no base model. {remedy}")
    try:
        if _is_adapter(model := open_model(base, revision, headers_in)):
            raise ValueError("It is an adapter too.")
        return model, read_config(model), name
    except (OSError, ValueError) as error:
        raise ValueError(
            f"The adapter {name} names the base model {base}, which does not load. {remedy} {error}"
        ) from None
