"""Run the inference forwards of our models on the engine, from the embedding to the last norm.

That serves every caller above it: a user's own loop, beam search, assisted generation and any head. A `forward` set on
the instance would be a reference cycle, so `del model` would free nothing until a collection, and other classes would
change what PEFT and users see. So the stock classes' `forward` is wrapped.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.engine.architectures import FAMILIES
from hf_exq.engine.forward import forward as fused_forward
from hf_exq.engine.paged_layer import unpage_for_compiler
from hf_exq.engine.switch import is_fusing_body, on_engine
from hf_exq.ops import library
from hf_exq.ops.linear import is_plain_inference
from hf_exq.patches.groups import Patcher


def _wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            unpage_for_compiler()
        elif is_fusing_body(self):
            arguments = dict(zip(names, args, strict=False), **kwargs)
            given = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
            if isinstance(given, torch.Tensor) and is_plain_inference(given) and library.find(given.device):
                output = on_engine(self, lambda: fused_forward(self, arguments))
                if output is not None:
                    return output
        return stock(self, *args, **kwargs)

    return forward


def install(patch: Patcher) -> None:
    for model_type, family in FAMILIES.items():
        source = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        body = getattr(source, f"{family.NAME}Model")
        patch(body, "forward", _wrap(body.forward))
