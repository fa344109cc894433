"""Let `model.dtype` be that of a packed embedding, as it is that of a dense one.

transformers takes the first floating parameter's, which would be an adapter's fp32 factor, and saves it in the config.
"""

from typing import Any

import torch
from transformers import PreTrainedModel

from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.patching import Patcher


def install(patch: Patcher) -> None:
    stock: Any = PreTrainedModel.dtype

    def dtype(self: Any) -> torch.dtype:
        first = next((module for module in self.modules() if module._parameters), None)
        return first.compute_dtype if isinstance(first, QuantEmbedding) else stock.fget(self)

    patch(PreTrainedModel, "dtype", property(dtype, doc=stock.__doc__))
