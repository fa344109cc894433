"""What a client may ask of the server: text, from its one model.

transformers' app is made for a user's own desktop. It has routes that load and drop models, and it hands fields of a
request to `generate()` and to the chat template, whose arguments can name a repository or hold code.
"""

import inspect
import json
from typing import Any

from fastapi import Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

TEXT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
SAMPLING_SETTINGS = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size",
    "min_new_tokens", "max_new_tokens",
)  # fmt: skip
_MEDIA = ("image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file")


def _check_settings(text: object) -> None:
    settings = json.loads(text) if isinstance(text, str) else None
    if not isinstance(settings, dict):
        raise ValueError("generation_config must be a string that holds a JSON object.")
    for name, value in settings.items():
        if name not in SAMPLING_SETTINGS:
            raise ValueError(f"generation_config cannot set {name}, only {', '.join(SAMPLING_SETTINGS)}.")
        if not isinstance(value, int | float):
            raise ValueError(f"{name} in generation_config must be a number, true or false.")


def _check_template_variables(variables: object) -> None:
    if not isinstance(variables, dict):
        raise ValueError("chat_template_kwargs must be an object.")
    if arguments := variables.keys() & inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters:
        raise ValueError(f"chat_template_kwargs cannot set {min(arguments)}, only the template's own variables.")


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ValueError("messages must be a list of objects, each with a role.")


def _refuse_media(items: object) -> None:
    """transformers would drop them, and answer as if they had not been sent."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            if item.get("type") in _MEDIA:
                raise ValueError(f"This server takes only text, and the request has a part of type {item['type']}.")
            _refuse_media(item.get("content"))


async def _check_request(request: Request) -> None:
    body = await request.json()
    if not isinstance(body, dict):
        raise ValueError("The request must be a JSON object.")
    if body.get("generation_config") is not None:
        _check_settings(body["generation_config"])
    _check_template_variables(body.get("chat_template_kwargs", {}))
    if request.url.path.endswith("/chat/completions"):
        _check_messages(body.get("messages"))
    _refuse_media(body.get("messages"))
    _refuse_media(body.get("input"))


def _report(request: Request, error: Exception) -> JSONResponse:
    """In OpenAI's shape. Of transformers' own, the `openai` client shows only the status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:  # a chat template raises on turns that it does not take
        status, message = 400 if isinstance(error, ValueError | TemplateError) else 500, str(error)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)


def restrict(app: Any, name: str) -> None:
    """Keeps only the routes named here, so that one added by a later transformers is not exposed unseen."""
    endpoints = {route.path: route.endpoint for route in app.routes}
    app.routes.clear()
    for path in TEXT_ROUTES:
        app.post(path, dependencies=[Depends(_check_request)])(endpoints[path])
    app.get("/health")(endpoints["/health"])
    # transformers 5.17 would list every model in the user's Hub cache.
    listing = {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "hf-exq"}]}
    app.get("/v1/models")(lambda: listing)
    for kind in (HTTPException, ValueError, TemplateError, Exception):  # only the last is also logged
        app.add_exception_handler(kind, _report)
