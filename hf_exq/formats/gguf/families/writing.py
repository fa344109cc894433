"""Turns a config into a GGUF file's keys. They are read back, and a setting that did not survive is refused."""

import dataclasses
import math
from typing import Any

import torch
from gguf import GGUFValue
from transformers import PreTrainedConfig

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.gguf.families.family import Family
from hf_exq.formats.gguf.families.header import Sink, Source
from hf_exq.formats.gguf.families.reading import config_from
from hf_exq.formats.gguf.families.registry import family_of
from hf_exq.formats.gguf.families.settings import FULL, SLIDING

_WITHOUT_EFFECT = {
    "attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp", "use_cache",
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "num_nextn_predict_layers",
    "num_mtp_layers", "mtp_layer_types",
    "bos_token_id", "eos_token_id", "pad_token_id",
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
}  # fmt: skip
_WINDOWS = ("sliding_window", "layer_types")
# These are compared by what follows from them, or refused as they are written.
_COMPARED_OTHERWISE = {
    "rope_parameters", "head_dim", "use_sliding_window", "max_window_layers", *_WINDOWS,
    "no_rope_layer_interval", "use_double_wide_mlp", "vocab_size_per_layer_input", "use_bidirectional_attention",
}  # fmt: skip
_ONLY_WITH_EXPERTS = ("num_experts", "top_k_experts", "moe_intermediate_size")


def write_settings(config: Any) -> tuple[str, dict[str, GGUFValue], dict[str, torch.Tensor]]:
    """Returns the architecture, the keys under its name, and the fp32 tensors that hold settings."""
    family = family_of(config)
    sink = Sink(family.architecture)
    if family.tied not in (None, config.tie_word_embeddings):
        raise sink.refuse("tie_word_embeddings", config.tie_word_embeddings, f"it is {family.tied}")
    for setting in family.settings:
        setting.write(config, sink)
    shapes = {name: shape for entry in family.table(config) for name, shape in entry.parts.items()}
    shapes |= {name: tuple(tensor.shape) for name, tensor in sink.tensors.items()}
    metadata = {key: typed.value for key, typed in sink.metadata.items()}
    try:
        _, again = config_from(Source("The file", sink.architecture, metadata, shapes, sink.tensors.__getitem__), {})
    except CheckpointError as error:
        raise ValueError(f"GGUF cannot express this config, so save in another format. {error}") from error
    found = _effective(again, family)
    for name, value in _effective(config, family).items():
        if name in found and not _same(value, found[name]):
            raise sink.refuse(name, value, f"it would be {found[name]!r:.200}")
    return family.architecture, sink.metadata, sink.tensors


def _effective(config: Any, family: Family) -> dict[str, Any]:
    """Returns the settings that decide the model's answers to text, by name."""
    skipped = _WITHOUT_EFFECT | _COMPARED_OTHERWISE
    if not getattr(config, "enable_moe_block", True):
        skipped = skipped.union(_ONLY_WITH_EXPERTS)
    names = [field.name for field in dataclasses.fields(config) if field.name not in skipped]
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    values = {name: _once([getattr(layer, name) for layer in layers]) for name in names}
    if values.get("no_rope_layers"):
        values["no_rope_layers"] = values["no_rope_layers"][: len(layers)]
    if getattr(config, "hidden_size_per_layer_input", 0):
        values["vocab_size_per_layer_input"] = config.vocab_size_per_layer_input
    for setting in family.settings:
        values |= setting.effective(config)
    return values | {
        **_windows(config),
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
        "is_causal": getattr(config, "is_causal", True),
    }


def _windows(config: Any) -> dict[str, Any]:
    """Returns the window and the layers that have it. One that spans the whole context is none."""
    declared = {
        field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.name in _WINDOWS
    }
    window = declared.get("sliding_window") or math.inf
    kinds = declared.get("layer_types", [SLIDING] * config.num_hidden_layers)
    if window >= config.max_position_embeddings and SLIDING not in (getattr(config, "rope_parameters", None) or ()):
        kinds = [FULL if kind == SLIDING else kind for kind in kinds]
    return {
        "sliding_window": min(window, config.max_position_embeddings) if SLIDING in kinds else None,
        "layer_types": kinds,
    }


def _once(values: list[Any]) -> Any:
    return values[0] if all(each == values[0] for each in values) else values


def _same(own: Any, again: Any) -> bool:
    if isinstance(own, float) and isinstance(again, int | float):
        return math.isclose(own, again, rel_tol=1e-6)
    return own == again or not (own or again)
