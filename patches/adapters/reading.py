"""Let PEFT read the adapters that transformers' `load_adapter` loads.

transformers' own reader cannot open a local .bin adapter, drops DoRA's magnitudes and, in 5.17, `modules_to_save`,
and keeps the old alpha on a hot-swap. So `_load_pretrained_model` is replaced for as long as an adapter loads.
"""

import functools
from pathlib import Path
from typing import Any

from peft import PeftConfig, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from peft.utils.hotswap import check_hotswap_configs_compatible
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel
from transformers.utils.loading_report import LoadStateDictInfo

from hf_exq.patches.adapters.loading import Load, current_load
from hf_exq.patches.groups import Patcher


def _read(folder: Path) -> dict[str, Any]:
    if not any((folder / name).is_file() for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME)):
        raise FileNotFoundError(f"{folder} has no {SAFETENSORS_WEIGHTS_NAME} or {WEIGHTS_NAME}.")
    return load_peft_weights(str(folder), "cpu")


def _take_scaling(model: Any, adapter: str, config: Any) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.scaling:
            pattern = get_pattern_key(config.alpha_pattern.keys(), name)
            layer.lora_alpha[adapter] = config.alpha_pattern.get(pattern, config.lora_alpha)
            layer.set_scale(adapter, 1)
    kept = model.peft_config[adapter]
    kept.lora_alpha, kept.alpha_pattern = config.lora_alpha, config.alpha_pattern


def _fill(model: Any, load: Load, state: Any, files: list[str], ignore_mismatched_sizes: bool) -> None:
    config = load.config
    if state is None:
        folder = Path(files[0]).parent
        state, config = _read(folder), config or PeftConfig.from_pretrained(folder)
    if load.replaces and config:
        check_hotswap_configs_compatible(model.peft_config[load.name], config)
    # In a model that is no PeftModel, PEFT finds the factors by their saved names, and other tensors by the model's.
    state = {key if ".lora_" in key else key.removeprefix("base_model.model."): each for key, each in state.items()}
    set_peft_model_state_dict(model, state, load.name, ignore_mismatched_sizes)
    if load.replaces and config:
        _take_scaling(model, load.name, config)


def install(patch: Patcher) -> None:
    stock = PreTrainedModel._load_pretrained_model

    @functools.wraps(stock)
    def load_weights(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any) -> Any:
        load = current_load.get()
        if load is None:
            return stock(model, state_dict, checkpoint_files, load_config, **kwargs)
        _fill(model, load, state_dict, checkpoint_files, load_config.ignore_mismatched_sizes)
        return LoadStateDictInfo(set(), set(), set(), [], {}, set()), None

    patch(PreTrainedModel, "_load_pretrained_model", staticmethod(load_weights))
