"""Merges an adapter into its dense base for `hf-exq quantize ADAPTER`, so that the weights are rounded only once."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hf_exq.cli.inputs import Inputs
from hf_exq.cli.loading import add_adapter, load_weights
from hf_exq.cli.side_files import save_model
from hf_exq.cli.sources import read_adapter_config
from hf_exq.disk.scratch import scratch_folder


def _merge(adapted: Any) -> Any:
    """Merges the adapter. It may change only one of a tied embedding and head, which then become untied."""
    embedding, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    was_tied = head is not None and getattr(adapted.config, "tie_word_embeddings", False)
    for module in head.modules() if was_tied else ():
        if dict(module.named_parameters(recurse=False)).get("weight") in set(embedding.parameters()):
            module.weight = torch.nn.Parameter(module.weight.detach().clone())
    model = adapted.merge_and_unload(progressbar=True)
    if was_tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if is_equal := torch.equal(embedding.weight, head.weight):
            head.weight = embedding.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_equal
    return model


def _save_merged(inputs: Inputs, adapter: str, folder: Path) -> None:
    settings = read_adapter_config(adapter)
    if settings.peft_type != "LORA" or settings.layer_replication:
        raise ValueError(f"{adapter} cannot be merged, as only a LoRA that adds no layers can. Quantize {inputs.name}.")
    if inputs.repository.settings(None):
        raise ValueError(f"{inputs.name}, the base of {adapter}, is already quantized. Use `hf-exq merge`.")
    model = load_weights(inputs, device_map="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Found missing adapter keys")  # PEFT would go on without those tensors.
        try:
            adapted = add_adapter(model, adapter)
        except UserWarning:
            raise ValueError(f"PEFT cannot put {adapter} on the dense {inputs.name}. Use `hf-exq merge`.") from None
    save_model(_merge(adapted), inputs, {}, folder)


@contextlib.contextmanager
def with_adapter_merged(inputs: Inputs, parent: Path) -> Iterator[Inputs]:
    """Yields inputs with no adapter. The merged model lies in a hidden folder in `parent` until the block ends."""
    if inputs.adapter is None:
        yield inputs
        return
    with scratch_folder(parent) as folder:
        _save_merged(inputs, inputs.adapter, folder)
        yield dataclasses.replace(inputs, name=str(folder), adapter=None, revision=None, gguf=None)
