"""Relate PEFT's names and shapes of a LoRA's factors to those of a GGUF file."""

import re
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.formats.gguf.adapters import Factors
from hf_exq.formats.gguf.families import Entry, Kind
from hf_exq.nn.adapter_fit import unwrapped


def naming_in(base: Any) -> Callable[[Entry], str]:
    """Returns what gives a parameter's name in a model, which may have a tower beside its text, or no head."""
    embedding = base.get_input_embeddings()
    body, dot, _ = unwrapped(next(name for name, each in base.named_modules() if each is embedding)).rpartition(".")
    return lambda entry: re.sub(r"^model\.", body + dot, entry.parameter)


def factor_keys(entry: Entry) -> tuple[str, str]:
    is_embedding = entry.kind is Kind.EMBEDDING
    return ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")


def to_peft(entry: Entry, update: Factors) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns A and B. Those of experts are [experts * rank, in] and [out, rank * experts]."""
    a, b, _ = update
    if entry.kind is Kind.EMBEDDING:
        return b.T, a.T
    return (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)) if entry.kind is Kind.EXPERTS else (a, b)


def from_peft(entry: Entry, a: torch.Tensor, b: torch.Tensor, scale: float) -> Factors:
    if entry.kind is Kind.EMBEDDING:
        return Factors(b.T, a.T, scale)
    if entry.kind is Kind.EXPERTS:
        experts = next(iter(entry.parts.values()))[0]
        return Factors(a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), scale)
    return Factors(a, b, scale)
