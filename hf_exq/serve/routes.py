"""The server's routes. transformers' app also has some that load and drop models."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from jinja2 import TemplateError

from hf_exq.serve.request_body import accept

_CHAT = "/v1/chat/completions"
_TEXT_ROUTES = (_CHAT, "/v1/completions", "/v1/responses")
Endpoint = Callable[[Request, dict], Awaitable[Any]]


def _checked(stock: Endpoint, is_chat: bool) -> Endpoint:
    async def endpoint(request: Request, body: dict) -> Any:
        return await stock(request, accept(body, is_chat))

    return endpoint


def _report(request: Request, error: Exception) -> JSONResponse:
    """In OpenAI's shape. Of transformers' own, the `openai` client shows only the status."""
    status, message, kind, headers = 400, str(error), "invalid_request_error", {}
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif not isinstance(error, ValueError | TemplateError):  # a chat template raises on turns that it does not take
        status, kind, headers = 500, "server_error", {"Connection": "close"}  # uvicorn closes it without saying so
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status, headers)


def restrict(app: Any, name: str) -> None:
    """Keeps only the routes named here, so that one added by a later transformers is not exposed unseen."""
    endpoints = {route.path: route.endpoint for route in app.routes}
    app.routes.clear()
    for path in _TEXT_ROUTES:
        app.post(path)(_checked(endpoints[path], is_chat=path == _CHAT))
    app.get("/health")(endpoints["/health"])
    # transformers 5.17 would list every model in the user's Hub cache.
    listing = {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "hf-exq"}]}
    app.get("/v1/models")(lambda: listing)
    for kind in (HTTPException, ValueError, TemplateError, Exception):  # only the last is also logged
        app.add_exception_handler(kind, _report)
