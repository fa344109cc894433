"""What the commands read before any weights, so that a mistake is refused at once."""

import os
import sys
from typing import Any

from peft import PeftConfig
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import has_file

from hf_exq.calibration.texts import open_tokenizer

_MOST_CHARACTERS = 1 << 23  # more than calibration accepts or evaluation reads


def _check_name(name: str) -> None:
    # transformers would report these as malformed Hub ids.
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file. Name the folder that holds it.")
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1):
        raise ValueError(f"There is no folder {name}.")


def read_context_length(name: str) -> int:
    _check_name(name)
    if os.path.isdir(name) and not has_file(name, "config.json"):
        raise ValueError(f"{name} has no config.json. If it is an adapter, name its base model and add --adapter.")
    settings = PreTrainedConfig.get_config_dict(name)[0].get("quantization_config")
    if not isinstance(settings, dict | None):  # transformers would fail on it without naming it
        raise ValueError(f"{name}: quantization_config in config.json must be an object, not {settings!r}. Correct it.")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    return getattr(config, "max_position_embeddings", None) or sys.maxsize


def room_after(context: int, length: int) -> int:
    """The most tokens that can follow a prompt of this length."""
    if length == 0:
        raise ValueError("The prompt is empty.")
    if length >= context:
        raise ValueError(f"The prompt's {length:,} tokens fill the model's context of {context:,}. Shorten it.")
    return context - length


def adapter_weights_name(adapter: str) -> str:
    for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME):
        if has_file(adapter, name):
            return name
    raise ValueError(f"{adapter} has no {SAFETENSORS_WEIGHTS_NAME} or {WEIGHTS_NAME}.")


def read_adapter_config(adapter: str) -> Any:
    _check_name(adapter)
    config = PeftConfig.from_pretrained(adapter)
    adapter_weights_name(adapter)
    return config


def read_tokenizer(name: str, adapter: str | None = None) -> Any:
    """An adapter's own tokenizer wins: it has the tokens and the chat template that the adapter was trained on."""
    if adapter is not None and any(has_file(adapter, file) for file in ("tokenizer.json", "tokenizer.model")):
        name = adapter
    problem = f"{name} has no usable tokenizer. Copy in the tokenizer files of the model it was made from."
    return open_tokenizer(name, problem, (ValueError,))


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as that.") from None
    if not text.strip():
        raise ValueError(f"{path} has no text.")
    return text
