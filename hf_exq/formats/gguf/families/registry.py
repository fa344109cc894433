"""Lists the families, and finds a config's."""

from typing import Any

from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.makers import (
    deepseek,
    gemma,
    glm,
    gpt_oss,
    lfm,
    llama,
    mamba,
    muse,
    olmo,
    phi,
    qwen,
    qwen4,
)

_MAKERS = (llama, qwen, qwen4, gemma, phi, olmo, glm, deepseek, gpt_oss, lfm, mamba, muse)
FAMILIES = tuple(family for module in _MAKERS for family in module.FAMILIES)
ARCHITECTURES = tuple(sorted({family.architecture for family in FAMILIES}))


def usual_family(config: Any) -> Family | None:
    """Returns the family that llama.cpp's converter would write the model as."""
    of_type = (family for family in FAMILIES if config.model_type in (family.model_type, *family.also_writes))
    return next((family for family in of_type if family.suits(config)), None)


def family_of(config: Any) -> Family:
    """A config that was read under an unusual architecture keeps it, so that its adapters and mmproj file still fit."""
    own = (getattr(config, "gguf_architecture", None), config.model_type)
    family = next((each for each in FAMILIES if own == (each.architecture, each.model_type)), None)
    if family := family or usual_family(config):
        return family
    if getattr(config, "vision_config", None) is not None:
        raise ValueError(
            f"hf-exq does not write vision towers to GGUF, and this {config.model_type} model has one. "
            "Save in another format, or load its language model alone."
        )
    types = sorted({name for each in FAMILIES for name in (each.model_type, *each.also_writes)})
    raise ValueError(
        f"hf-exq has no GGUF names for the model type {config.model_type}, only for {', '.join(types)}. "
        "Save in another format."
    )
