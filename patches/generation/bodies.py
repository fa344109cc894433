"""Runs the forwards of our models on the engine or the fused training step, from the embedding to the last norm.

That serves every caller above the body: a user's own loop, beam search, a trainer and any head. The stock classes'
`forward` is wrapped, because subclasses would change what PEFT and users see, and a `forward` set on the
instance would be a reference cycle that stops `del model` from freeing memory.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.engine.calls.forward import forward as fused_forward
from hf_exq.engine.calls.layers.paged import unpage_for_compiler
from hf_exq.engine.calls.rows import Padding
from hf_exq.engine.generation import lookahead
from hf_exq.engine.model.architectures import FAMILIES
from hf_exq.engine.model.decoder import require_stock_body
from hf_exq.engine.model.outer import VISION_MODELS
from hf_exq.engine.runtime.state import body_uses_engine, on_engine
from hf_exq.nn.provenance import code_of_class
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import library
from hf_exq.ops.linear.op import is_traced
from hf_exq.patching import Patcher
from hf_exq.training import forward as training
from hf_exq.training.loss import Scoring, scoring

_MASK = "attention_mask"


class _Declined(Exception):
    """A body that was given a `Padding` needs real masks after all."""


def _may_fuse(arguments: dict[str, Any]) -> bool:
    given = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    find = library.find_cuda if torch.is_grad_enabled() else library.find  # The CPU trains on transformers' own code.
    return isinstance(given, torch.Tensor) and not is_traced(given) and find(given.device) is not None


def _fused(body: Any, arguments: dict[str, Any], stock: Callable[..., Any], current: Scoring | None) -> Any:
    """Returns the body's output. If stock code has to run, logs why and returns None."""
    if not torch.is_grad_enabled():
        return on_engine(body, lambda: fused_forward(body, arguments))

    def on_stock_code(**options: Any) -> Any:
        mask = options.get(_MASK)
        return stock(body, **options | {_MASK: mask.mask if isinstance(mask, Padding) else mask})

    try:
        return training.forward(body, arguments, on_stock_code, current.loss.scored if current else None)
    except Unsupported as reason:
        return reason.report()


def _is_stock(body: Any) -> bool:
    try:
        require_stock_body(body)
    except Unsupported:
        return False
    return True


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            unpage_for_compiler()
            return stock(self, *args, **kwargs)
        output, current = None, scoring.get()
        current = current if current and current.loss.body is self else None
        if current:  # Gemma 4's body would drop the columns for which no logits are wanted.
            kwargs.pop("logits_to_keep", None)
        if body_uses_engine(self) and _may_fuse(arguments := dict(zip(names, args, strict=False), **kwargs)):
            output = _fused(self, arguments, stock, current)
        if output is None and isinstance(kwargs.get(_MASK), Padding):
            raise _Declined
        output = stock(self, *args, **kwargs) if output is None else output
        if current:
            current.hidden = output[0]
        return output

    return forward


def _wrap_vision_model(stock: Callable[..., Any], body_forward: Any, token_types: str) -> Callable[..., Any]:
    """Stops a vision model from building 4D masks. If its body does need them, the whole forward runs again."""
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        body = self.language_model
        if not torch.compiler.is_compiling() and body_uses_engine(body) and type(body).forward is body_forward:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            if _may_fuse(arguments) and _is_stock(body) and not code_of_class(type(self)).replaced:
                padding = Padding(arguments.get(_MASK), arguments.get(token_types))
                with contextlib.suppress(_Declined):
                    return stock(self, **arguments | {_MASK: padding})
        return stock(self, *args, **kwargs)

    return forward


def _wrap_base_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the step that the sampling loop has already started, if the call asks for exactly that step."""
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_expected = not torch.compiler.is_compiling() and lookahead.is_expected(self)
        if is_expected and (output := lookahead.answer(dict(zip(names, args, strict=False), **kwargs))) is not None:
            return output
        return stock(self, *args, **kwargs)

    return forward


def _modeling(folder: str) -> Any:
    return importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")


def install(patch: Patcher) -> None:
    for folder, family in FAMILIES.items():
        outer = getattr(_modeling(folder), f"{family.name}Model")
        body = getattr(_modeling(folder), f"{family.name}TextModel", outer)
        patch(body, "forward", body_forward := _wrap_base_model(_wrap(body.forward)))
        if family.images:
            patch(outer, "forward", _wrap_vision_model(outer.forward, body_forward, family.images.argument))
        if outer is not body:
            patch(outer, "forward", _wrap_base_model(outer.forward))
    for folder, name in VISION_MODELS.items():
        outer = getattr(_modeling(folder), f"{name}Model")
        patch(outer, "forward", _wrap_base_model(outer.forward))
