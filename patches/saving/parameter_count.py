"""Let `num_parameters()` count a quantized layer's weights, not the words that hold them.

transformers does so for bitsandbytes alone, by the parameter's class.
"""

import functools
from typing import Any

from transformers import PreTrainedModel

from hf_exq.nn.linear import uncounted_weights
from hf_exq.nn.mapped import mapped_embeddings
from hf_exq.patching import Patcher


def install(patch: Patcher) -> None:
    stock = PreTrainedModel.num_parameters

    @functools.wraps(stock)
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False, *args: Any, **kwargs: Any
    ) -> int:
        count = stock(self, only_trainable, exclude_embeddings, *args, **kwargs)
        if only_trainable:
            return count
        tables = () if exclude_embeddings else mapped_embeddings(self).values()
        return count + uncounted_weights(self, exclude_embeddings) + sum(each.weight.numel() for each in tables)

    patch(PreTrainedModel, "num_parameters", num_parameters)
