"""Which class loads a checkpoint. A class that has less, such as a language model alone, would drop weights."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

_AUTO_CLASSES = (
    "AutoModelForMultimodalLM",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)


def _generators(config: Any) -> dict[type, type]:
    """The classes that generate text from this config, the fullest first, each with the Auto class that gives it."""
    mappings = ((auto, auto._model_mapping) for auto in (getattr(transformers, name) for name in _AUTO_CLASSES))
    return {mapping[type(config)]: auto for auto, mapping in mappings if type(config) in mapping}


def choose_class(name: str, config: Any, generating: bool) -> tuple[Any, Any]:
    """The model's class, and the class to call `from_pretrained` on. Only an Auto class takes a part of a config."""
    generators = _generators(config)
    for architecture in config.architectures or ():
        declared = getattr(transformers, str(architecture), None)
        if declared in generators:
            return declared, generators[declared]
        if not (isinstance(declared, type) and type(config) is getattr(declared, "config_class", None)):
            continue  # misspelt, as LLaMAForCausalLM was, or from the repository's own code
        is_headless = architecture == modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)
        if generating and generators and is_headless and getattr(config, "tie_word_embeddings", False):
            break  # its embedding is its head
        return declared, declared
    if not generators:
        raise ValueError(
            f"{name}: transformers {transformers.__version__} has no {config.model_type} class among the "
            f"`architectures` of config.json, {config.architectures}. Correct them, or update transformers."
        )
    return next(iter(generators.items()))
