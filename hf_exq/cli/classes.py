"""Which class loads a checkpoint. A class that has less, such as a language model alone, would drop weights."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from hf_exq.log import warn_once

_GENERATORS = {
    transformers.AutoModelForMultimodalLM: modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}


def choose_class(name: str, config: Any, generating: bool) -> tuple[Any, Any]:
    """The model's class, and the class to call `from_pretrained` on. Only an Auto class takes a part of a config."""
    # The classes that generate text from this config, the fullest first, each with the Auto class that gives it.
    generators = {classes[type(config)]: auto for auto, classes in _GENERATORS.items() if type(config) in classes}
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
    else:
        problem = (
            f"{name}: transformers {transformers.__version__} has no {config.model_type} class among the "
            f"`architectures` of config.json, {config.architectures}"
        )
        if not generators:
            raise ValueError(f"{problem}. Correct them, or update transformers.")
        if config.architectures:
            warn_once(f"{problem}. It loads as {next(iter(generators)).__name__}, without any weights that this lacks.")
    return next(iter(generators.items()))
