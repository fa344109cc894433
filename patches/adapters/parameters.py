"""Let `target_parameters` name the weight of a quantized layer.

PEFT looks among a module's parameters, and a quantized weight is not one. A LoRA on a linear layer's weight is the
usual LoRA on that layer, with the same tensors under the same names. So `_inject_parameters` is wrapped to add those.
"""

import functools
from typing import Any

from peft.tuners.tuners_utils import BaseTuner

from hf_exq.nn.adapter_fit import is_conv1d, targets_weight
from hf_exq.nn.embedding import QuantEmbedding
from hf_exq.nn.linear import PackedMatrix
from hf_exq.nn.lora import innermost
from hf_exq.patching import Patcher


def install(patch: Patcher) -> None:
    stock = BaseTuner._inject_parameters

    @functools.wraps(stock)
    def inject_parameters(self: Any, peft_config: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        quantized = (name for name, each in model.named_modules() if isinstance(each, PackedMatrix))
        names = (name.replace(".base_layer", "") for name in quantized)
        layers = [name for name in names if targets_weight(peft_config, name)]
        for name in layers:
            if isinstance(innermost(model.get_submodule(name)), QuantEmbedding):
                raise ValueError(
                    f"target_parameters names the weight of {name}, a packed embedding. Use target_modules."
                )
            if is_conv1d(model, name):
                raise ValueError(
                    f"target_parameters names the weight of {name}, a Conv1D, whose quantized weight is transposed. "
                    "Train with target_modules, or merge the adapter into the unquantized model."
                )
        targeted = stock(self, peft_config, model, adapter_name, *args, **kwargs)
        for name in layers:
            parent, _, child = name.rpartition(".")
            place = model.get_submodule(name), child, model.get_submodule(parent)
            self._create_and_replace(peft_config, adapter_name, *place, current_key=f"{name}.weight")
        return [*targeted, *(f"{name}.weight" for name in layers)] if layers else targeted

    patch.needs(BaseTuner, "_create_and_replace")
    patch(BaseTuner, "_inject_parameters", inject_parameters)
