"""The layers around a generating model's body: the embedding before it, and the head after it."""

from typing import Any

import torch

from hf_exq.engine.model.architectures import family_of
from hf_exq.nn.provenance import is_own_method
from hf_exq.nn.stock import Replaced, is_hooked, is_only_placed, require_stock
from hf_exq.ops.linear.op import dense_linear
from hf_exq.ops.training.loss import LogitRule

# These vision models do nothing to a new text token or its logits, and may hold a text model of any family.
VISION_MODELS = {"idefics3": "Idefics3", "llava": "Llava", "mistral3": "Mistral3"}


def body_of(model: Any) -> Any:
    children = model.base_model._modules
    return children.get("language_model") or children.get("text_model") or model.base_model


def _apply_head(head: Any, hidden: torch.Tensor) -> torch.Tensor:
    """On the CPU, a plain dense head runs on our own matmul, which is faster than torch's for a few 16-bit rows."""
    if hidden.is_cpu and type(head) is torch.nn.Linear and is_own_method(torch.nn.Linear, "forward"):
        is_seen = "forward" in vars(head) or is_hooked(head) or torch.nn.modules.module._has_any_global_hook()
        return head(hidden) if is_seen else dense_linear(hidden, head.weight, head.bias)
    return head(hidden)


class OuterLayers:
    def __init__(self, model: Any, may_call_model: bool = False) -> None:
        """Raises `Unsupported` if the model may do more around its body than this class does.

        If the caller `may_call_model` at every step, the model's top forward may be replaced or hooked.
        """
        self.body, self._model = body_of(model), model
        self.family = family = family_of(getattr(self.body, "config", model.config))
        self.is_wrapped = self.body is not model.base_model
        self._is_own = not self.is_wrapped or type(model).__name__.startswith(f"{family.name}For")
        self._hidden_size = self.body.config.hidden_size
        self._placeholders: list[int] = []
        self._embedded_ids: torch.Tensor | None = None
        self.must_call_model, names = False, (family.name, *VISION_MODELS.values())
        try:
            if self.is_wrapped:
                require_stock(model, *(f"{name}ForConditionalGeneration" for name in names))
            else:
                require_stock(model, f"{family.name}ForCausalLM", liger="lce_forward")
        except Replaced:
            if not may_call_model:
                raise
            self.must_call_model = True
        if not self.is_wrapped:
            return
        require_stock(model.base_model, *(f"{name}Model" for name in names))
        ids = [getattr(model.config, name, None) for name in family.placeholders]
        self._placeholders = [each for each in ids if each is not None and self._is_own]

    @property
    def embedding(self) -> Any:
        return self.family.member(self.body, "embed_tokens")

    @property
    def head(self) -> Any:
        return self._model.lm_head

    @property
    def logit_rule(self) -> LogitRule:
        return self.family.logit_rule(self._model.config) if self._is_own else LogitRule()

    @property
    def are_watched(self) -> bool:
        """Whether a hook or a replaced forward would see draft tokens, which may turn out wrong."""
        modules = (*self.embedding.modules(), *self.head.modules())
        is_replaced = any("forward" in vars(each) and not is_only_placed(each) for each in modules)
        return self.must_call_model or is_replaced or any(map(is_hooked, modules))

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Embeds text tokens of shape [rows, columns], which are on the body's device."""
        if self._placeholders:
            tokens = self._without_placeholders(tokens)
        embedded = self.embedding(tokens).to(tokens.device)
        return self.family.first_input(self.body, embedded, {"input_ids": tokens})

    def _without_placeholders(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._embedded_ids is None:
            ids = torch.arange(self.body.config.vocab_size, device=tokens.device)
            is_placeholder = torch.isin(ids, ids.new_tensor(self._placeholders))
            self._embedded_ids = ids.masked_fill_(is_placeholder, self.family.padding_token(self.body.config))
        return self._embedded_ids[tokens]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """`hidden` is a step's result, which may end in residual streams."""
        if hidden.shape[-1] > self._hidden_size:
            hidden = hidden[..., : self._hidden_size]
        return self.logit_rule.apply(_apply_head(self.head, hidden).to(hidden.device))
