"""The scheduler's view of a model on the engine."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_exq.engine.model.adapters import LoraLayers
from hf_exq.engine.model.outer import OuterLayers
from hf_exq.engine.runtime.binding import BoundModel
from hf_exq.engine.runtime.runner import StepModel
from hf_exq.engine.runtime.state import speculates, uses_engine
from hf_exq.nn.adapter_fit import unwrapped
from hf_exq.nn.lora import in_use, is_lora_layer
from hf_exq.nn.stock import Unsupported, is_only_placed
from hf_exq.scheduler.adapters.slots import AdapterSlots, Linear
from hf_exq.scheduler.jobs import Adapter


class EngineModel(BoundModel):
    """Binds a generating model. Creating one raises `Unsupported` if the engine cannot run it."""

    def __init__(self, model: Any, kv_bits: int = 16, adapters: Sequence[str] = (), has_stored: bool = False) -> None:
        """With `adapters` or `has_stored`, none may be active, and each job chooses one or none.

        Otherwise every job gets the model's active ones.
        """
        if not uses_engine(model):
            raise Unsupported("fast_decode is off")
        self.module, self.outer = model, OuterLayers(model)
        body = self.outer.body
        self.speculates = speculates(model) and not self.outer.are_watched
        super().__init__(body, kv_bits, lambda layers: layers.choose(1))
        self.confirm()
        layers = self.decoder.lora_layers
        # These are the adapters that rows cannot choose, each with the reason.
        self.left_out = {name: why for name in adapters if (why := self._why_left_out(name, layers))}
        chosen = [name for name in adapters if name not in self.left_out]
        self.changing_tower = self._with_other_parameters(chosen)
        self.linears = self._linears()
        self.slots = (
            AdapterSlots(self.step_model, self.linears, len(chosen), has_stored) if chosen or has_stored else None
        )
        if self.slots and chosen:
            self._chosen = table, ids, *_ = layers.by_name(chosen)  # It keeps the tensors alive.
            for name, own in zip(chosen, ids, strict=True):
                self.slots.fill(name, [each.terms[own[0]] if own and each.terms else None for each in table.linears])
        # Beyond this length, RoPE's frequencies depend on a sequence's length, so sequences cannot share a step.
        self.longest = min(self.decoder.rotary.steady_length(), self.outer.family.restart_length(body.config))
        if self.outer.embedding.weight.device != self.kernels.device and not is_only_placed(self.outer.embedding):
            raise Unsupported("the embeddings are on another device than the layers")
        with torch.no_grad():
            embedded = self.embed(torch.zeros(1, dtype=torch.long, device=self.kernels.device))
            if embedded.dtype != self.decoder.dtype:
                raise Unsupported("the embeddings have another dtype than the layers")
            self.vocabulary = self.logits(embedded[:, : self.decoder.hidden_size]).shape[1]

    def _why_left_out(self, name: str, lora_layers: LoraLayers) -> str | None:
        """Returns why rows cannot choose this adapter, or None. They can choose only for the layers' linears."""
        body = self.outer.body
        layers: list[Any] = [layer for each in self.decoder.linears if is_lora_layer(layer := each())]
        chosen = {id(each) for layer in layers for part in (layer.lora_A, layer.lora_B) for each in part.parameters()}
        try:
            lora_layers.by_name([name])
        except Unsupported as reason:
            return str(reason)
        for path, parameter in (*body.named_parameters(), *self.outer.head.named_parameters("lm_head")):
            if name in path.split(".") and id(parameter) not in chosen:
                return f"it changes {path.split(f'.{name}')[0]}"
        return None

    def _with_other_parameters(self, names: list[str]) -> set[str]:
        """Returns those adapters that also change something beside the language model, such as a vision tower."""
        own = set(map(id, self.outer.body.parameters()))
        paths = [path for path, each in self.module.named_parameters() if id(each) not in own]
        return {part for path in paths for part in path.split(".")}.intersection(names)

    def _linears(self) -> list[Linear]:
        names, linears = {module: name for name, module in self.module.named_modules()}, []
        for reference in self.decoder.linears:
            module: Any = reference()
            layer = module.base_layer if is_lora_layer(module) else in_use(module)
            device = next(layer.parameters()).device
            linears.append(Linear(unwrapped(names[module]), layer.in_features, layer.out_features, device))
        return linears

    def ids_of(self, adapter: Adapter) -> tuple[int, ...]:
        """Returns what the segments of a job with that adapter name in the step's table."""
        if adapter is None:
            return self.adapters.ids[0]
        assert self.slots
        return self.slots.ids[adapter]

    def for_step(self, last_ids: tuple[int, ...]) -> StepModel:
        """Returns the model for a step whose rows are sorted by their adapters. Without any, it costs nothing more."""
        return self.slots.step_model if last_ids and self.slots else self.step_model

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.outer.embed(tokens[None])[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Returns fp32 logits, which the caller may overwrite."""
        logits = self.outer.logits(hidden[None])[0]
        with self.kernels.between_steps():
            return logits.float().contiguous()
