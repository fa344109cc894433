"""Computes the loss of a call with `labels` in chunks.

The model's own forward still runs, with no labels and for no logits. It makes its usual output, which then gets the
loss and the deferred logits.
"""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_exq.engine.model.architectures import FAMILIES, family_of
from hf_exq.engine.model.outer import VISION_MODELS
from hf_exq.engine.runtime.state import uses_engine
from hf_exq.nn.provenance import origin_of
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.launch import library
from hf_exq.ops.linear.op import is_traced
from hf_exq.patching import Patcher
from hf_exq.training.loss import Loss, Scoring, scoring

_LOSS_ARGUMENTS = ("labels", "shift_labels", "ignore_index")


def _require_stock_loss(model: Any, stock: Any, arguments: dict[str, Any]) -> None:
    has_own_loss = "loss_function" not in inspect.unwrap(stock).__code__.co_names
    if origin_of(stock).package != "transformers" or has_own_loss:
        raise Unsupported(f"a {type(model).__name__} computes its loss in its own way")
    if origin_of(model.loss_function) != ("transformers.loss.loss_utils", "ForCausalLMLoss"):
        raise Unsupported("the model's loss_function was replaced")
    if isinstance(kept := arguments.get("logits_to_keep"), torch.Tensor) or kept:
        raise Unsupported("both labels and logits_to_keep were given")


def _with_loss(model: Any, stock: Callable[..., Any], loss: Loss, arguments: dict[str, Any]) -> Any:
    others = {name: value for name, value in arguments.items() if name not in _LOSS_ARGUMENTS}
    no_columns = torch.empty(0, dtype=torch.int64, device=model.device)
    token = scoring.set(current := Scoring(loss))
    try:
        output = stock(model, **others | {"logits_to_keep": no_columns, "return_dict": True})
    finally:
        scoring.reset(token)
    total, logits = loss.of(current.hidden)
    if (router_loss := output.get("aux_loss")) is not None:
        owner = model if hasattr(model, "router_aux_loss_coef") else model.config.get_text_config()
        total = total + owner.router_aux_loss_coef * router_loss.to(total.device)
    output = dataclasses.replace(output, loss=total, logits=logits)
    returns_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
    return output if returns_dict else output.to_tuple()


def _can_fuse(model: Any) -> bool:
    return uses_engine(model) and library.find_cuda(model.device) is not None


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs) if args else kwargs
        if arguments.get("labels") is None or torch.compiler.is_compiling():
            return stock(self, *args, **kwargs)
        given = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
        if not isinstance(given, torch.Tensor) or is_traced(given) or not _can_fuse(self):
            return stock(self, *args, **kwargs)
        try:
            _require_stock_loss(self, stock, arguments)
            loss = Loss(self, given.shape[:2], arguments)
        except Unsupported as reason:
            reason.report()
        else:
            return _with_loss(self, stock, loss, arguments)
        return stock(self, *args, **kwargs)

    return forward


def _wrap_train(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing else would tell why a model of another family trains slowly."""

    @functools.wraps(stock)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if self.training and _can_fuse(self):
            try:
                family_of(self.config.get_text_config())
            except Unsupported as reason:
                reason.report()
        return result

    return train


def install(patch: Patcher) -> None:
    patch(PreTrainedModel, "train", _wrap_train(PreTrainedModel.train))
    for folder, name in ({folder: family.name for folder, family in FAMILIES.items()} | VISION_MODELS).items():
        modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        for role in ("ForCausalLM", "ForConditionalGeneration"):
            if model_class := vars(modeling).get(name + role):
                patch(model_class, "forward", _wrap(model_class.forward))
