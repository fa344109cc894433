"""Refuse a LoRA on the experts of a mixture that we loaded.

PEFT decides from the model type that experts are stacked in 3-D parameters, and rewrites an adapter's targets and
tensors to fit. Ours are separate layers, so it would load the adapter without its expert weights and only warn.
`convert_peft_config_for_transformers` runs before PEFT changes the model, so it is wrapped.
"""

import copy
import functools
from typing import Any

from peft import PeftType
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import transformers_weight_conversion

from hf_exq.loading.experts import STACKS
from hf_exq.nn.experts import Expert
from hf_exq.patches.groups import Patcher


def _targets_experts(config: Any, model: Any) -> bool:
    experts = {name: module for name, module in model.named_modules() if isinstance(module, Expert)}
    if not experts:
        return False
    if any(name.endswith(STACKS) for name in config.target_parameters or ()):
        return True
    config = copy.copy(config)
    if config.target_modules == "all-linear":
        config.target_modules = ".*"
    layers = (f"{name}.{projection}" for name, expert in experts.items() for projection in expert.names)
    return bool(config.target_modules) and any(check_target_module_exists(config, layer) for layer in layers)


def install(patch: Patcher) -> None:
    stock = transformers_weight_conversion.convert_peft_config_for_transformers

    @functools.wraps(stock)
    def convert(peft_config: Any, model: Any, **kwargs: Any) -> None:
        if peft_config.peft_type == PeftType.LORA and _targets_experts(peft_config, model):
            raise ValueError(
                "hf-exq does not support LoRA adapters on the experts of a mixture. Target the attention layers only, "
                "or merge the adapter into the unquantized model and load the result with ExqConfig()."
            )
        stock(peft_config, model, **kwargs)

    patch(transformers_weight_conversion, "convert_peft_config_for_transformers", convert)
