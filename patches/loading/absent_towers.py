"""Builds a vision model without its tower, for a GGUF file whose language model has no class of its own."""

import functools
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from hf_exq.formats.gguf.families import ABSENT_MODULES
from hf_exq.patching import Patcher


class AbsentTower(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("This model came from a GGUF file, which has no vision tower. Use its safetensors release.")


def install(patch: Patcher) -> None:
    stock = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name in getattr(self.config, ABSENT_MODULES, ()):
            if hasattr(self, name):
                setattr(self, name, AbsentTower())
        return stock(self, *args, **kwargs)

    patch(PreTrainedModel, "post_init", post_init)
