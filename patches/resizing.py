"""Let `resize_token_embeddings` work on a packed embedding, which becomes dense, as a packed head does by itself.

transformers writes the new rows into the old module's weight, so `_get_resized_embeddings` is given a dense copy.
"""

import functools
from typing import Any

from accelerate.utils import has_offloaded_params
from transformers import PreTrainedModel

from hf_exq.log import warn_once
from hf_exq.nn.embedding import QuantEmbedding, has_packed_tie, record_tie
from hf_exq.nn.fully_sharded import refuse_if_fully_sharded
from hf_exq.patching import Patcher


def install(patch: Patcher) -> None:
    stock = PreTrainedModel._get_resized_embeddings

    @functools.wraps(stock)
    def resized(self: Any, old_embeddings: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(old_embeddings, QuantEmbedding):
            return stock(self, old_embeddings, *args, **kwargs)
        refuse_if_fully_sharded(self, "resizing a packed embedding")
        if has_offloaded_params(old_embeddings):
            raise ValueError("An offloaded embedding cannot be resized. Keep it on the GPU, in the device_map.")
        dense = stock(self, old_embeddings.to_dense(), *args, **kwargs)
        if dense.num_embeddings == old_embeddings.num_embeddings:
            return old_embeddings
        warn_once("resizing makes the packed embedding and the head dense, which takes more memory.")
        if has_packed_tie(self):
            record_tie(self, True)
        return dense

    patch(PreTrainedModel, "_get_resized_embeddings", resized)
