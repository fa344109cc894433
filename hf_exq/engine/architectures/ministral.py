"""Ministral: as in Qwen2, each layer may have a window."""

from hf_exq.engine.architectures import qwen2
from hf_exq.engine.family import Family

FAMILY = Family("Ministral", qwen2.describe)
