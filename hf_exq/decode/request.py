"""One greedy or sampling call of `generate()`, and whether the fused step can honour it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_exq.decode.decoder import Decoder
from hf_exq.nn.stock import Unsupported

_UNDERSTOOD_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}


class Request(NamedTuple):
    input_ids: torch.Tensor
    inputs: dict[str, Any]  # the model's other arguments, less the cache
    cache: Any
    cache_is_returned: bool
    prefill: Callable[[], torch.Tensor]  # fills the cache, and gives the logits of the prompt
    config: Any  # the GenerationConfig
    pad_token: torch.Tensor | None
    processors: Any
    criteria: Any
    streamer: Any

    def require_supported(self, decoder: Decoder) -> None:
        if self.config.output_attentions or self.config.output_hidden_states:
            raise Unsupported("hidden states or attention weights were asked for")
        for name, value in self.inputs.items():
            if name not in _UNDERSTOOD_INPUTS and value is not None and value is not False:
                raise Unsupported(f"generate() was given {name}")
        if not self.inputs.get("use_cache"):
            raise Unsupported("use_cache is False")
        _require_plain_cache(self.cache, decoder)
        self._require_left_padding()

    def _require_left_padding(self) -> None:
        mask, embeds = self.inputs.get("attention_mask"), self.inputs.get("inputs_embeds")
        past = self.cache.get_seq_length()
        if past and self.config.prefill_chunk_size:
            raise Unsupported("prefill_chunk_size was given with a filled cache")
        if mask is None:
            return
        given = (self.input_ids if embeds is None else embeds).shape[1]
        lengths = [given] if given > past else []
        lengths += [past + given] if embeds is None else []
        if mask.ndim != 2 or len(mask) != len(self.input_ids) or mask.shape[1] not in lengths:
            raise Unsupported("the attention mask does not cover the cache and the prompt")
        attended = mask.bool()
        if (attended[:, :-1] & ~attended[:, 1:]).any():
            raise Unsupported('the attention mask has padding after a token; use padding_side="left"')


def _require_plain_cache(cache: Any, decoder: Decoder) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unsupported(f"the cache is {'offloaded' if type(cache) is DynamicCache else f'a {type(cache).__name__}'}")
    if cache.layers and len(cache.layers) != len(decoder.layers):
        raise Unsupported("the cache has another number of layers than the model")
    for stored, layer in zip(cache.layers, decoder.layers, strict=False):
        slides_alike = (
            type(stored) is DynamicSlidingWindowLayer
            and stored.sliding_window == layer.heads.window
            and stored.sliding_window > 1
            and not stored.record_past
        )
        if type(stored) is not DynamicLayer and not slides_alike:
            raise Unsupported(f"the cache has a {type(stored).__name__} that keeps other tokens than the model reads")
