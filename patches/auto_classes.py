"""The classes whose `from_pretrained` a user may call."""

from typing import Any

import peft
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto


def classes_that_load() -> list[Any]:
    """Each Auto class has its own copy of the method, and reads files before the model's class is asked."""
    names = vars(modeling_auto) | vars(peft)
    return [PreTrainedModel, *{each for name, each in names.items() if name.startswith(("AutoModel", "AutoPeftModel"))}]
