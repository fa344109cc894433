"""The model families that the engine runs. Each file's `FAMILIES` lists related ones, by their transformers folder."""

import importlib
import pkgutil
from typing import Any

from transformers import CONFIG_MAPPING

from hf_exq.engine.model.family import Family
from hf_exq.nn.stock import Unsupported

_modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
# An older transformers lacks the newest families.
FAMILIES: dict[str, Family] = {
    name: family for module in _modules for name, family in module.FAMILIES.items() if name in CONFIG_MAPPING
}


def find_family(text_config: Any) -> Family | None:
    return FAMILIES.get(text_config.model_type.removesuffix("_text"))


def family_of(text_config: Any) -> Family:
    if (family := find_family(text_config)) is None:
        raise Unsupported(f"the engine has no description of {text_config.model_type}")
    return family
