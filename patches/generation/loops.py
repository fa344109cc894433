"""Run greedy search and sampling in the engine's own loop, which keeps the device busy between steps.

`generate()` looks its loop up on the model's class, and its public `custom_generate` hook drops the streamer and
captures beam search too. So `GenerationMixin._sample` is wrapped. The other loops reach the engine through bodies.py.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, StaticCache
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from hf_exq.engine import loop
from hf_exq.engine.architectures import find_family
from hf_exq.engine.capture import replaying
from hf_exq.engine.ends import body_of
from hf_exq.engine.forward import CACHE
from hf_exq.engine.request import Request
from hf_exq.engine.switch import is_fusing, on_engine
from hf_exq.engine.watch import confirming_once
from hf_exq.nn.stock import Unsupported
from hf_exq.ops import library
from hf_exq.patches.groups import Patcher


def _is_ours(model: Any) -> bool:
    return is_fusing(model) and library.find(model.device) is not None


def _has_description(model: Any) -> bool:
    return find_family(model.config.get_text_config()) is not None


def _is_returned(cache: Any, generation_config: Any) -> bool:
    return bool(generation_config.return_dict_in_generate) or getattr(cache, "_is_user_defined", False)


def _dynamic_unless_returned(model: Any, cache: Any, generation_config: Any) -> Any:
    """For a static cache transformers builds masks of four dimensions, which the engine does not read."""
    if type(cache) is StaticCache and not cache.offloading and not _is_returned(cache, generation_config):
        return DynamicCache(config=model.config)
    return cache


def _require_stock_inputs(model: Any) -> None:
    for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
        method = getattr(model, name)
        adapter = getattr(getattr(method, "__self__", None), "active_peft_config", None)
        function, own = getattr(method, "__func__", None), getattr(type(model), name)
        is_stock = function is getattr(GenerationMixin, name) or (
            function is own and own.__module__.startswith("transformers.models.")
        )
        if not is_stock and (adapter is None or adapter.is_prompt_learning):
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
        if not _is_ours(self) or generation_config.is_assistant:
            return stock(self, *arguments, **model_kwargs)
        if not _has_description(self):
            with replaying(self, input_ids, generation_config) as replayed:
                return stock(replayed, *arguments, **model_kwargs)

        cache = _dynamic_unless_returned(self, model_kwargs.get(CACHE), generation_config)
        request = Request(
            model=self,
            input_ids=input_ids,
            inputs={name: value for name, value in model_kwargs.items() if name != CACHE},
            cache=cache,
            cache_is_returned=_is_returned(cache, generation_config),
            config=generation_config,
            pad_token=generation_config._pad_token_tensor,
            mask_length=getattr(generation_config, "_mask_length", None),
            processors=logits_processor,
            criteria=stopping_criteria,
            streamer=streamer,
            stock_prefill=lambda: self._prefill(input_ids, generation_config, model_kwargs | {CACHE: cache}).logits,
        )

        def fused() -> loop.Generated:
            if synced_gpus:
                raise Unsupported("synced_gpus is set")
            _require_stock_inputs(self)
            return loop.generate(request, *request.prepare())

        generated = on_engine(body_of(self), fused)
        if generated is None:
            return stock(self, *arguments, **model_kwargs)
        if not generation_config.return_dict_in_generate:
            return generated.sequences
        return GenerateDecoderOnlyOutput(**generated._asdict(), **{CACHE: cache})

    return _sample


def _wrap_other(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def other_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self):
            return stock(self, *args, **kwargs)
        if not _has_description(self):
            if stock.__name__ != "_beam_search":
                Unsupported(f"the engine has no description of {self.config.model_type}").report()
                return stock(self, *args, **kwargs)
            with replaying(self, args[0], kwargs["generation_config"]) as replayed:
                return stock(replayed, *args, **kwargs)
        if CACHE in kwargs:
            kwargs[CACHE] = _dynamic_unless_returned(self, kwargs[CACHE], kwargs["generation_config"])
        # Assisted generation may draft with fewer of the model's own layers, so it has to look at each step.
        with confirming_once() if stock.__name__ == "_beam_search" else contextlib.nullcontext():
            return stock(self, *args, **kwargs)

    return other_loop


def install(patch: Patcher) -> None:
    patch(GenerationMixin, "_sample", _wrap_sample(GenerationMixin._sample))
    for name in ("_beam_search", "_assisted_decoding"):
        patch(GenerationMixin, name, _wrap_other(getattr(GenerationMixin, name)), reads=["generation_config"])
