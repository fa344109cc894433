"""Run greedy search and sampling through the fused step.

`generate()` looks its loop up on the model's class, and its public `custom_generate` hook drops the streamer and
captures beam search too. So `GenerationMixin._sample` is wrapped, and the other loops only to say that they are slow.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from hf_exq.engine import loop
from hf_exq.engine.decoder import Decoder
from hf_exq.engine.request import Request
from hf_exq.engine.switch import is_fusing
from hf_exq.nn.stock import Unsupported
from hf_exq.ops import library
from hf_exq.patches.groups import Patcher

CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
_STOCK_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted generation"}


def _is_ours(model: Any) -> bool:
    return is_fusing(model) and library.find(model.device) is not None


def _require_stock_inputs(model: Any) -> None:
    for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
        method = getattr(model, name)
        adapter = getattr(getattr(method, "__self__", None), "active_peft_config", None)
        if getattr(method, "__func__", None) is not getattr(GenerationMixin, name) and (
            adapter is None or adapter.is_prompt_learning
        ):
            raise Unsupported(f"{name} was replaced, as by prompt tuning")


def _wrap_sample(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        arguments = (input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
        if not _is_ours(self):
            return stock(self, *arguments, **model_kwargs)

        cache, returns_dict = model_kwargs.get(CACHE), generation_config.return_dict_in_generate
        request = Request(
            input_ids=input_ids,
            inputs={name: value for name, value in model_kwargs.items() if name != CACHE},
            cache=cache,
            cache_is_returned=bool(returns_dict) or getattr(cache, "_is_user_defined", False),
            prefill=lambda: self._prefill(input_ids, generation_config, model_kwargs).logits,
            config=generation_config,
            pad_token=generation_config._pad_token_tensor,
            processors=logits_processor,
            criteria=stopping_criteria,
            streamer=streamer,
        )
        try:
            if synced_gpus or generation_config.is_assistant:
                raise Unsupported("synced_gpus is set" if synced_gpus else "the model is another's assistant")
            _require_stock_inputs(self)
            decoder = Decoder.of(self, len(input_ids))
            request.require_supported(decoder)
        except Unsupported as reason:
            reason.report()
        else:
            generated = loop.generate(decoder, request)
            if not returns_dict:
                return generated.sequences
            return GenerateDecoderOnlyOutput(**generated._asdict(), **{CACHE: cache})
        return stock(self, *arguments, **model_kwargs)

    return _sample


def _wrap_other(stock: Callable[..., Any], method: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def other_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self):
            Unsupported(f"{method} has no fused loop").report()
        return stock(self, *args, **kwargs)

    return other_loop


def install(patch: Patcher) -> None:
    patch(GenerationMixin, "_sample", _wrap_sample(GenerationMixin._sample))
    for name, method in _STOCK_LOOPS.items():
        patch(GenerationMixin, name, _wrap_other(getattr(GenerationMixin, name), method))
