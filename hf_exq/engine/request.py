"""One greedy or sampling call of `generate()`, and whether the engine's own loop can honour it."""

from typing import Any, NamedTuple

import torch

from hf_exq.engine.architectures import family_of
from hf_exq.engine.call import PADDING_AFTER_A_TOKEN, Call
from hf_exq.engine.forward import IDLE_ARGUMENTS, require_no_others
from hf_exq.nn.stock import Unsupported, require_stock

_UNDERSTOOD_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", *IDLE_ARGUMENTS}


class Request(NamedTuple):
    model: Any
    input_ids: torch.Tensor
    inputs: dict[str, Any]  # the model's other arguments, less the cache
    cache: Any
    cache_is_returned: bool
    config: Any  # the GenerationConfig
    pad_token: torch.Tensor | None
    mask_length: int | None  # of a mask of all ones, which generate() may have dropped
    processors: Any
    criteria: Any
    streamer: Any

    def prepare(self) -> tuple[Call, list[torch.Tensor]]:
        """The call, and the embeddings of the tokens that the cache lacks, in a list that prefill empties."""
        model, config, inputs = self.model, self.config, self.inputs
        require_stock(model, f"{family_of(model.config).NAME}ForCausalLM", liger="lce_forward")
        if config.output_attentions:
            raise Unsupported("attention weights were asked for")
        if config.output_hidden_states:
            raise Unsupported("hidden states were asked for")
        require_no_others(inputs, _UNDERSTOOD_INPUTS, "generate()")
        if not inputs.get("use_cache") or self.cache is None:
            raise Unsupported("use_cache is False")

        mask, embedded, positions = (inputs.get(name) for name in ("attention_mask", "inputs_embeds", "position_ids"))
        prompt, past = self.input_ids if embedded is None else embedded, int(self.cache.get_seq_length())
        mask_length = self.mask_length if mask is None else mask.shape[-1]
        if embedded is not None or mask_length == prompt.shape[1]:  # otherwise only the new tokens were given
            prompt = prompt[:, past:]
        rows, columns = prompt.shape[:2]
        if not columns:
            raise Unsupported("the cache already holds the whole prompt")
        call = Call(
            model.model, self.cache, rows, columns, mask, None if positions is None else positions[..., -columns:]
        )
        if any(not first < end == call.length for first, end in zip(call.firsts, call.ends, strict=True)):
            raise Unsupported(PADDING_AFTER_A_TOKEN)
        call.cache.require_room(call.length + (self.criteria.max_length or torch.inf) - self.input_ids.shape[1] - 1)
        prompt = prompt.to(call.decoder.kernels.device)
        embedded = model.model.embed_tokens(prompt) if embedded is None else prompt
        call.require_embedded(embedded)
        return call, [embedded]
