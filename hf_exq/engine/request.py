"""One greedy or sampling call of `generate()`, and whether the fused step can honour it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hf_exq.engine.decoder import Decoder
from hf_exq.nn.kv_cache import QuantizedKVCache, QuantizedLayer, QuantizedSlidingLayer
from hf_exq.nn.stock import Unsupported
from hf_exq.ops.attention import HEAD_SIZES, UNQUANTIZED

_UNDERSTOOD_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}
_UNDERSTOOD_INPUTS |= {"tokenizer", "assistant_tokenizer"}  # generate() passes these on, and no model reads them
# The caches that the step can stand in for, with their full and their sliding layers.
_CACHE_LAYERS = {
    DynamicCache: (DynamicLayer, DynamicSlidingWindowLayer),
    QuantizedKVCache: (QuantizedLayer, QuantizedSlidingLayer),
}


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

    @property
    def cache_bits(self) -> int:
        return self.cache.bits if isinstance(self.cache, QuantizedKVCache) else UNQUANTIZED

    def require_supported(self, decoder: Decoder) -> None:
        if self.config.output_attentions or self.config.output_hidden_states:
            raise Unsupported("hidden states or attention weights were asked for")
        for name, value in self.inputs.items():
            if name not in _UNDERSTOOD_INPUTS and value is not None and value is not False:
                raise Unsupported(f"generate() was given {name}")
        if not self.inputs.get("use_cache"):
            raise Unsupported("use_cache is False")
        _require_plain_cache(self.cache, decoder)
        size, sizes = decoder.layers[0].heads.size, HEAD_SIZES[self.cache_bits]
        if size not in sizes:
            raise Unsupported(f"heads have size {size}, and with a {self.cache_bits}-bit cache only {sizes} are fused")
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
    if type(cache) not in _CACHE_LAYERS:
        raise Unsupported(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unsupported("the cache is offloaded")
    full, sliding = _CACHE_LAYERS[type(cache)]
    if cache.layers and len(cache.layers) != len(decoder.layers):
        raise Unsupported("the cache has another number of layers than the model")
    for stored, layer in zip(cache.layers, decoder.layers, strict=False):
        slides_alike = (
            type(stored) is sliding
            and stored.sliding_window == layer.heads.window
            and stored.sliding_window > 1
            and not stored.record_past
        )
        if type(stored) is not full and not slides_alike:
            raise Unsupported(f"the cache has a {type(stored).__name__} that keeps other tokens than the model reads")
