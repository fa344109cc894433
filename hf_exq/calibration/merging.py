"""Merge a LoRA with calibration texts: the codes move as they do without data, and are then refined on the texts."""

import functools
from typing import Any

import torch

from hf_exq.calibration.on_text import calibrate_on_text
from hf_exq.calibration.texts import tokenize_texts
from hf_exq.corpus.documents import Document
from hf_exq.nn.merging import check_mergeable, dense_merge, log_survival, move_to, wraps_quantized
from hf_exq.quantize.merge import Survival


def merge_on_text(adapted: Any, texts: list[Document], tokenizer: Any) -> Any:
    """Like `adapted.merge_and_unload()`, for a PeftModel with nothing merged yet."""
    model = adapted.get_base_model()
    batches = tokenize_texts(texts, tokenizer, model.config)
    layers = {name: layer for name, layer in model.named_modules() if wraps_quantized(layer)}
    for name, layer in layers.items():
        check_mergeable(name, layer, layer.active_adapters)
        if layer.base_layer.layout.encoding:
            raise ValueError(
                f"Only integer weights are refined on texts, and {name} has floats. Leave out --calibration."
            )
    survivals: list[Survival] = []

    def merge_and_give_target(layer: Any) -> torch.Tensor:
        dense = dense_merge(layer, layer.active_adapters)
        survivals.append(move_to(layer.base_layer, dense))
        return dense.weight

    # Out of PEFT's sight, each layer is merged when calibration reaches it. PEFT merges the dense ones.
    for name, layer in layers.items():
        model.set_submodule(name, layer.base_layer)
    adapted.merge_and_unload()
    if layers:
        targets = {name: functools.partial(merge_and_give_target, layer) for name, layer in layers.items()}
        calibrate_on_text(model, batches, targets, merging=True)
    log_survival(survivals, "Codes and scales were then refined on the text, to cancel much of that noise.")
    return model
