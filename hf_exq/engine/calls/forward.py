"""Runs the forward of a model's body on the engine, from tokens to the last hidden states."""

import functools
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from hf_exq.engine.calls.call import Call
from hf_exq.engine.calls.rows import Padding
from hf_exq.engine.model.architectures import family_of
from hf_exq.nn.stock import Unsupported

CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
# Callers pass these arguments on, but no body reads them.
IDLE_ARGUMENTS = {"cache_position", "num_items_in_batch", "shift_labels", "tokenizer", "assistant_tokenizer"}
_KNOWN = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "inputs_embeds", "use_cache"}
_KNOWN |= {"return_dict", "output_hidden_states", *IDLE_ARGUMENTS}


def require_no_others(arguments: dict[str, Any], known: set[str], caller: str) -> None:
    for name, value in arguments.items():
        if name not in known and value is not None and (value is not False or name == "is_causal"):
            raise Unsupported(f"{caller} was given {name}")


@functools.cache
def output_class(stock_forward: Any) -> Any:
    """Finds the forward's output class, which differs between families and releases. Annotations can be wrong."""
    function = inspect.unwrap(stock_forward)
    names = [name for name in function.__code__.co_names if name.endswith("OutputWithPast")]
    return function.__globals__[names[-1]] if names else BaseModelOutputWithPast


class BodyCall(NamedTuple):
    """The arguments of a body's forward, checked as far as inference and training agree."""

    config: Any
    arguments: dict[str, Any]
    given: torch.Tensor  # the tokens, or their embeddings
    cache: Any
    every_layer: bool  # whether each layer's input is wanted

    @classmethod
    def read(cls, body: Any, arguments: dict[str, Any], also_known: Collection[str] = ()) -> "BodyCall":
        config, option = body.config, functools.partial(_option, body.config, arguments)
        if option("output_attentions"):
            raise Unsupported("attention weights were asked for")
        if option("output_router_logits") and "output_router_logits" not in also_known:
            raise Unsupported("output_router_logits is set, in the call or in the model's config")
        every_layer = option("output_hidden_states") or False
        if every_layer and (every_layer is not True or getattr(config, "tie_last_hidden_states", None) is False):
            raise Unsupported("only some hidden states were asked for")
        ids, embedded = arguments.get("input_ids"), arguments.get("inputs_embeds")
        given: Any = ids if embedded is None else embedded
        if (ids is None) == (embedded is None) or given.ndim != 2 + (ids is None) or not given.numel():
            raise Unsupported("the input is not a batch of tokens or of embeddings")
        if given.is_cuda and torch.cuda.is_current_stream_capturing():  # A replay would not upload the batch again.
            raise Unsupported("a CUDA graph is being captured")
        cache = arguments["cache"] if arguments.get("cache") is not None else arguments.get("past_key_values")
        require_no_others(arguments, {*_KNOWN, *family_of(config).arguments, *also_known}, "the model")
        return cls(config, arguments | {"output_hidden_states": every_layer}, given, cache, every_layer)

    def option(self, name: str) -> Any:
        return _option(self.config, self.arguments, name)

    def output(self, body: Any, states: list[torch.Tensor], **more: Any) -> Any:
        """Returns the forward's result. `states` ends with the last norm's output."""
        fields = {"last_hidden_state": states[-1], "hidden_states": tuple(states) if self.every_layer else None}
        routers = more.pop("router_logits", None)
        output = output_class(type(body).forward)(**fields | more)
        if routers is not None:  # Some families record them without having such a field.
            output["router_logits"] = routers
        return output.to_tuple() if self.option("return_dict") is False else output


def _option(config: Any, arguments: dict[str, Any], name: str) -> Any:
    return getattr(config, name, None) if arguments.get(name) is None else arguments[name]


def forward(body: Any, arguments: dict[str, Any]) -> Any:
    """Returns the body's output. If it raises `Unsupported`, at most the embedding has been called."""
    asked = BodyCall.read(body, arguments)
    cache, (rows, columns) = asked.cache, asked.given.shape[:2]
    if cache is None and asked.option("use_cache"):
        cache = DynamicCache(config=body.config)
    elif cache is not None and not asked.option("use_cache"):
        raise Unsupported("a cache was given with use_cache=False")

    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    call = Call(body, cache, rows, columns, mask, positions)
    call.cache.require_room(call.length)
    padding = mask.mask if isinstance(mask, Padding) else mask
    if padding is None and asked.cache is None:  # Training may turn the default cache off.
        call.require_unpacked()
    embedded = call.embed(body, asked.arguments)

    with call.runner(rows * columns) as runner:
        states, history = call.run(
            runner, call.cache.read(), embedded, every_layer=asked.every_layer, keeps=cache is not None
        )
    call.cache.write(history)
    states[-1] = states[-1].to(call.decoder.norm_kernels.device)
    return asked.output(body, states, **{CACHE: cache})
