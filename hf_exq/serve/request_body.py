"""What a client's request may hold, and its OpenAI meaning in the terms of transformers' server.

That server hands fields of a request to `generate()` and to the chat template, whose arguments can name a repository
or hold code.
"""

import inspect
import json
from typing import Any

from transformers import PreTrainedTokenizerBase

_SAMPLING_SETTINGS = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size",
    "min_new_tokens", "max_new_tokens",
)  # fmt: skip
_MEDIA = ("image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file")


def _read_settings(text: object) -> dict[str, Any]:
    try:
        settings = json.loads(text) if isinstance(text, str) else None
    except ValueError as error:
        raise ValueError(f"generation_config is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError("generation_config must be a string that holds a JSON object.")
    for name, value in settings.items():
        if name not in _SAMPLING_SETTINGS:
            raise ValueError(f"generation_config cannot set {name}, only {', '.join(_SAMPLING_SETTINGS)}.")
        if not isinstance(value, int | float):
            raise ValueError(f"{name} in generation_config must be a number, true or false.")
    return settings


def _check_template_variables(variables: object) -> None:
    if not isinstance(variables, dict):
        raise ValueError("chat_template_kwargs must be an object.")
    if arguments := variables.keys() & inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters:
        raise ValueError(f"chat_template_kwargs cannot set {min(arguments)}, only the template's own variables.")


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str | list | None)


def _refuse_media(items: object) -> None:
    """transformers would drop them, and answer as if they had not been sent."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            if item.get("type") in _MEDIA:
                raise ValueError(f"This server takes only text, and the request has a part of type {item['type']}.")
            _refuse_media(item.get("content"))


def accept(given: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """The body to pass on. A ValueError says why there is none."""
    body = {name: value for name, value in given.items() if value is not None}
    settings = _read_settings(body.pop("generation_config", "{}"))
    _check_template_variables(body.get("chat_template_kwargs", {}))
    messages = body.get("messages")
    if is_chat and not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise ValueError("messages must be a list of objects, each with a role and its text.")
    _refuse_media(messages)
    _refuse_media(body.get("input"))

    if body.get("temperature"):  # alone, it would leave a greedy model greedy
        settings.setdefault("do_sample", True)
    if settings:
        body["generation_config"] = json.dumps(settings)
    if isinstance(body.get("logit_bias"), dict):  # OpenAI's are whole numbers, which transformers refuses
        body["logit_bias"] = {token: float(bias) for token, bias in body["logit_bias"].items()}
    # transformers 5.17 ignores the first of these, and streams /v1/responses unasked.
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    return {"stream": False} | body
