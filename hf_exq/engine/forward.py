"""The forward of a model's body, from tokens to the last hidden states, on the engine."""

import itertools
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from hf_exq.engine.call import Call
from hf_exq.nn.stock import Unsupported

CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
# Callers pass these on, and no body reads them.
IDLE_ARGUMENTS = {"cache_position", "num_items_in_batch", "shift_labels", "tokenizer", "assistant_tokenizer"}


def require_no_others(arguments: dict[str, Any], known: set[str], caller: str) -> None:
    for name, value in arguments.items():
        if name not in known and value is not None and (value is not False or name == "is_causal"):
            raise Unsupported(f"{caller} was given {name}")


class Forward:
    """Making one raises `Unsupported` if the stock code has to run. By then only the embedding may have been called."""

    _KNOWN = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "inputs_embeds", "use_cache"}
    _KNOWN |= {"return_dict", "output_hidden_states", *IDLE_ARGUMENTS}

    def __init__(self, body: Any, arguments: dict[str, Any]) -> None:
        config = body.config

        def option(name: str) -> Any:
            return getattr(config, name, None) if arguments.get(name) is None else arguments[name]

        if option("output_attentions"):
            raise Unsupported("attention weights were asked for")
        require_no_others(arguments, self._KNOWN, "the model")
        self._every_layer, self._returns_dict = option("output_hidden_states") or False, option("return_dict")
        if self._every_layer is not False and (
            self._every_layer is not True or getattr(config, "tie_last_hidden_states", None) is False
        ):
            raise Unsupported("only some hidden states were asked for")
        ids, embedded = arguments.get("input_ids"), arguments.get("inputs_embeds")
        given: Any = ids if embedded is None else embedded
        if (ids is None) == (embedded is None) or given.ndim != 2 + (ids is None) or not given.numel():
            raise Unsupported("the input is not a batch of tokens or of embeddings")

        cache = arguments["cache"] if arguments.get("cache") is not None else arguments.get("past_key_values")
        if cache is None and option("use_cache"):
            cache = DynamicCache(config=config)
        elif cache is not None and not option("use_cache"):
            raise Unsupported("a cache was given with use_cache=False")
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        self._cache, self._call = cache, Call(body, cache, *given.shape[:2], mask, positions)
        self._call.cache.require_room(self._call.length)
        if cache is None and mask is None and positions is not None:
            steps = {later - earlier for row in self._call.positions for earlier, later in itertools.pairwise(row)}
            if steps - {1}:
                raise Unsupported("position_ids packs several sequences into a row")
        self._embedded = body.embed_tokens(ids) if embedded is None else embedded
        self._call.require_embedded(self._embedded)

    def run(self) -> Any:
        call = self._call
        with call.engine.borrow(call.decoder) as runner:
            options = {"every_layer": self._every_layer, "keeps": self._cache is not None}
            states, history = call.run(runner, call.cache.read(), self._embedded, **options)
        call.cache.write(history)
        output = BaseModelOutputWithPast(
            last_hidden_state=states[-1],
            hidden_states=tuple(states) if self._every_layer else None,
            **{CACHE: self._cache},
        )
        return output.to_tuple() if self._returns_dict is False else output


def can_launch(tensor: torch.Tensor) -> bool:
    """A step copies its batch from the host, which a capture would not repeat."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
