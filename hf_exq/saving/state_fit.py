"""Refuse a state dict from a model that was quantized in other places. Half of it would be taken, and be wrong."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from hf_exq.loading.selection import is_plain_linear
from hf_exq.nn.activation import scaled_inputs
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.linear import PackedLayer
from hf_exq.nn.mapped import mapped_embeddings


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"state_dict is of a model that was quantized in another way: {problem}. "
        "Call save_pretrained on that model, and from_pretrained on its folder."
    )


def check_same_layers(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Raises unless the model and `state` agree on packed layers, stacked experts and activation scales."""
    for name, module in model.named_modules():
        if is_plain_linear(module) and f"{prefix}{name}.qweight" in state:
            raise _refusal(f"it has {name} packed, and this model has it dense")
        if f"{prefix}{name}.scales" in state and not hasattr(module, "scales"):
            raise _refusal(f"it has scales for {name}, and this model has none")
        if f"{prefix}{name}.down_stack.qweight" in state and not isinstance(module, QuantExperts):
            raise _refusal(f"it has the experts of {name} packed together, and this model has not")
        if isinstance(module, QuantExperts):
            others = ("down_proj", *(f"0.{module.saved_names['down']}.{end}" for end in ("qweight", "weight")))
            if any(f"{prefix}{name}.{other}" in state for other in others):
                raise _refusal(
                    f"it has the experts of {name} dense or one by one, and this model has them packed together"
                )
    for reader, activation in scaled_inputs(model).items():
        if f"{prefix}{reader}.qweight" in state and f"{prefix}{activation}.scales" not in state:
            raise _refusal(f"it has no scales for {activation}, and this model has")


def check_loadable(model: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> None:
    """Raises if `state` does not fit. One with nothing packed is left to torch: it may be for the dense parts alone."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, PackedLayer)}
    for name, layer in layers.items():
        layer.weight_to_load(state, f"{prefix}{name}.", metadata)
    for name, embedding in mapped_embeddings(model).items():
        embedding.check_state(state, f"{prefix}{name}.")
    if layers and any(key.endswith(".qweight") for key in state):
        check_same_layers(model, state, prefix)
        if dense := next((name for name in layers if f"{prefix}{name}.weight" in state), None):
            raise _refusal(f"it has {dense} dense, and this model has it packed")
